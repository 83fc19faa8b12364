"""A server whose kernel cache is empty, damaged or out of reach."""

import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest

import tensorpier
from tests.ops.calls import OPS
from tests.ops.vector_cases import load_cases
from tests.support.server import COMMAND, Server, is_gone, wait_until

pytestmark = pytest.mark.slow

HEAD = np.zeros((1, 6, 2, 2), np.float32)


def run_yolo(pier, **options):
    [activated] = pier.run_op("yolo", [HEAD], {"classes": 1, "num": 1}, **options)
    assert activated[0, :, 0, 0].tolist() == [0.5, 0.5, 0, 0, 0.5, 0.5]


def cached(folder):
    return {entry.name.rpartition("-")[0] for entry in folder.glob("v1/[!.]*")}


def test_a_first_start_compiles_in_the_background_and_a_request_waits_only_for_its_own_kernel(tmp_path):
    with Server("--kernel-cache", tmp_path, "--example") as server, server.client("http") as pier:
        [background] = wait_until(lambda: server.children("ops.precompile"))
        wait_until(lambda: cached(tmp_path))
        background.suspend()
        before = cached(tmp_path)

        with pytest.raises(tensorpier.DeadlineError):
            run_yolo(pier, timeout=0.05)
        began = time.perf_counter()
        run_yolo(pier)
        waited = time.perf_counter() - began

        assert cached(tmp_path) - before == {kernel.name for kernel in OPS.find("yolo").kernels} != set()
        assert pier.usage()[0]["device_seconds"] < waited / 10
    wait_until(lambda: is_gone(background))


def test_the_device_ops_are_not_compiled_where_torch_runs_them(tmp_path):
    with Server("--kernel-cache", tmp_path, "--device", "torch-cpu") as server:
        [background] = wait_until(lambda: server.children("ops.precompile"))
        assert {"yolo", "conv2d", "gemm"} & set(background.cmdline()) == {"yolo"}


def test_one_clients_first_requests_do_not_use_up_the_compilers(tmp_path):
    with Server("--kernel-cache", tmp_path) as server, server.client("http", name="greedy") as greedy:
        wait_until(lambda: server.children("ops.precompile"))[0].kill()
        for case in {case.op: case for case in load_cases() if case.op.startswith(("gather", "adaptive"))}.values():
            with pytest.raises(tensorpier.DeadlineError):
                greedy.run_op(case.op, case.inputs, case.params, timeout=0.02)
        stuck = server.children("ops.precompile")
        for compiler in stuck:
            compiler.suspend()
        assert len(stuck) == 3
        with server.client("http", name="modest") as modest:
            run_yolo(modest)


def test_a_damaged_or_deleted_cache_mends_itself(tmp_path):
    with Server("--kernel-cache", tmp_path) as server, server.client("http") as pier:
        wait_until(lambda: server.children("ops.precompile"))[0].kill()
        run_yolo(pier)
        for file in tmp_path.glob("v1/*/*.nbc"):
            file.write_bytes(file.read_bytes()[:512] + bytes(1024) + file.read_bytes()[1536:])
        server.kill_worker()
        run_yolo(pier)
        assert pier.status()["worker_restarts"] == 1

        shutil.rmtree(tmp_path)
        server.kill_worker()
        run_yolo(pier)


def test_a_cache_that_cannot_be_written_is_replaced_for_the_servers_life(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    with Server("--kernel-cache", tmp_path / "file" / "kernels", env={"TMPDIR": str(tmp_path / "tmp")}) as server:
        with server.client("http") as pier:
            run_yolo(pier)
        assert "cannot be written" in server.log()
        assert list((tmp_path / "tmp").glob("tensorpier-kernels-*/v1/*"))
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("room", ["0", "8k"])  # full from the start, and full in the middle of a kernel
def test_a_full_disk_under_the_cache_and_the_temporary_files_fails_no_op(tmp_path, room):
    mount = f'mount -t tmpfs -o size=1m none "$0" && head -c 1M /dev/zero >"$0/fill" && truncate -s -{room} "$0/fill"'
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    command, env = [*on_a_small_disk, *COMMAND], {"TMPDIR": str(tmp_path)}
    with Server("--kernel-cache", tmp_path, command=command, env=env) as server, server.client("http") as pier:
        run_yolo(pier)
        server.kill_worker()
        run_yolo(pier)
        assert "No space left on device" in server.log()


def test_an_installed_server_compiles_nothing_and_loads_numba_only_in_its_worker():
    def has_numba(process):
        return any("llvmlite" in mapping.path for mapping in process.memory_maps())

    with Server() as server, server.client("http") as pier:
        assert not has_numba(server.worker())
        run_yolo(pier)
        assert has_numba(server.worker())
        assert not has_numba(psutil.Process(server.process.pid))
        assert "compil" not in server.log()
