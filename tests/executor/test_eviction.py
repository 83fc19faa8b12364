"""Models under `device_memory`, and memory that comes back, on real servers."""

import signal
import time

import numpy as np
import onnx
import psutil
import pytest

from tensorpier import OdlaError, OdlaStatus
from tests.support import onnx_models
from tests.support.arrays import floats
from tests.support.server import Server, wait_until
from tests.support.stock_client import StockClient

MEGABYTES = 40
ANSWERS = {"a": 1, "b": 2, "c": 3}
IDS = {"ids": np.array([0, 77])}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("weighty")
    for name, answer in ANSWERS.items():
        onnx_models.save(onnx_models.weighty(MEGABYTES, answer), path / f"{name}.onnx")
    small = {"spin": onnx_models.spin(), "fill": onnx_models.fill(), "shapes": onnx_models.slow_rows(30, width=8)}
    for name, built in small.items():
        onnx_models.save(built, path / f"{name}.onnx")
    (path / "server.toml").write_text('device_memory = "100MiB"')
    return path


@pytest.fixture(scope="module")
def server(folder):
    flags = "--no-short-lane", "--max-queue=20"
    with Server("--models", folder, "--config", folder / "server.toml", *flags) as running:
        yield running


def loaded(server):
    index = server.http("POST", "/v2/repository/index").json()
    return {row["name"] for row in index if row["name"] in ANSWERS and not row["reason"]}


def test_a_start_loads_what_fits_and_the_rest_is_ready_on_first_use(server):
    assert len(loaded(server)) == 2
    (waiting,) = ANSWERS.keys() - loaded(server)
    assert server.http("GET", f"/v2/models/{waiting}/ready").code == 200
    assert server.http("GET", f"/v2/models/{waiting}").json()["inputs"][0]["name"] == "ids"
    assert waiting in loaded(server)
    assert len(loaded(server)) == 2


def test_three_models_with_room_for_two_serve_two_clients_in_rotation(server, threads):
    def rotate(door, names):
        for name in names * 4:
            assert StockClient(server, door).infer(name, IDS)["y"].tolist() == [ANSWERS[name]] * 2
            assert len(loaded(server)) <= 2

    before = server.worker_megabytes()
    for call in [threads.submit(rotate, "http", "abc"), threads.submit(rotate, "grpc", "cba")]:
        call.result()
    wait_until(lambda: server.worker_megabytes() < before + MEGABYTES / 2, seconds=10)


def test_the_least_recently_used_goes_but_never_a_busy_one(server, stock, threads):
    for name in "abac":
        stock.infer(name, IDS)
    assert loaded(server) == {"a", "c"}
    with server.device_held():
        calls = [threads.submit(stock.infer, name, IDS) for name in "ac"]
        server.wait_for_queue(2)
        calls.append(threads.submit(stock.infer, "b", IDS))
        with stock.refused(504, "300000 microseconds"):
            stock.infer("b", IDS, timeout=300_000)
        assert loaded(server) == {"a", "c"}
    assert [call.result()["y"][0] for call in calls] == [1, 3, 2]


def test_models_that_are_never_idle_do_not_keep_another_out(server, threads):
    def call_until(name, done):
        with server.client("http") as pier:
            while not done():
                assert pier.infer(name, {"ids": np.zeros(500_000, np.int64)})["y"][-1] == ANSWERS[name]

    newcomer = []
    busy = [threads.submit(call_until, name, lambda: newcomer) for name in "ab" * 6]
    try:
        wait_until(lambda: loaded(server) == {"a", "b"})
        assert server.client("grpc").infer("c", IDS, timeout=30)["y"][0] == 3
    finally:
        newcomer.append("served")
    assert [call.result() for call in busy] == [None] * 12


def test_a_put_waits_for_busy_models_and_then_displaces_them(server, pier, threads):
    for name in "ab":
        pier.infer(name, IDS)
    with server.device_held():
        calls = [threads.submit(pier.infer, name, IDS) for name in "ab"]
        server.wait_for_queue(2)
        putting = threads.submit(pier.put, np.zeros(70 * 2**20, np.uint8))
        wait_until(lambda: pier.usage()[0]["memory_bytes"])
    with putting.result():
        assert [call.result()["y"][0] for call in calls] == [1, 2]
        with pytest.raises(OdlaError, match=r"no room now .*104857600 \(device_memory\)") as caught:
            pier.infer("a", IDS)
        assert caught.value.status is OdlaStatus.MEM_ERROR
    assert pier.infer("a", IDS)["y"][0] == 1


def test_a_load_that_nobody_waits_for_any_more_is_dropped_and_its_waiters_are_bounded(server, threads):
    stock = StockClient(server, "http")
    for name in "ab":
        stock.infer(name, IDS)
    with server.device_held():
        calls = [threads.submit(stock.infer, name, IDS, client=name) for name in "ab"]
        server.wait_for_queue(2)
        waiters = [threads.submit(stock.infer, "c", IDS, timeout=1_500_000) for _ in range(22)]
        assert sorted(waiter.exception().status() for waiter in waiters) == ["429"] * 2 + ["504"] * 20
        calls += [threads.submit(stock.infer, name, IDS, client=name) for name in "ab"]
        server.wait_for_queue(4)
    assert [call.result()["y"][0] for call in calls] == [1, 2, 1, 2]
    assert loaded(server) == {"a", "b"}


def test_a_failed_reload_leaves_the_old_model_though_there_is_no_room_for_both(server, folder, threads):
    with server.client("http") as pier, pier.put(np.zeros(50 * 2**20, np.uint8)):
        pier.infer("a", IDS)
        original, broken = (folder / "a.onnx").read_bytes(), onnx_models.weighty(MEGABYTES, 9)
        broken.graph.node[0].op_type = "NoSuchOp"
        onnx_models.save(broken, folder / "a.onnx")
        with pytest.raises(OdlaError, match="NoSuchOp"):
            pier.load("a")
        assert pier.infer("a", IDS)["y"][0] == 1
        (folder / "a.onnx").write_bytes(original)
        pier.load("a")
        assert pier.infer("b", IDS)["y"][0] == 2
        assert loaded(server) == {"b"}


@pytest.mark.slow
def test_a_long_queue_for_one_model_does_not_keep_another_from_loading(tmp_path, threads):
    hot = onnx_models.spin()
    hot.graph.initializer.extend(onnx_models.weighty(4, 0).graph.initializer)
    onnx_models.save(hot, tmp_path / "hot.onnx")
    onnx_models.save(onnx_models.weighty(4, 7), tmp_path / "cold.onnx")
    with Server("--models", tmp_path, "--device-memory=6MiB") as server, server.client("grpc", retries=0) as pier:
        steps, seconds = 1000, 0
        while seconds < 0.1:
            steps *= 2
            (expected,) = (outputs := pier.infer("hot", {"steps": np.array(steps)})).values()
            seconds = outputs.device_seconds
        queued = [threads.submit(pier.infer, "hot", {"steps": np.array(steps)}) for _ in range(40)]
        wait_until(lambda: server.status()["queued"] > 30)
        assert server.client("http").infer("cold", IDS)["y"][0] == 7
        assert not all(call.done() for call in queued)
        assert all(list(call.result().values()) == [expected] for call in queued)


@pytest.mark.slow
def test_a_model_counts_at_what_it_takes_once_loaded_and_so_does_the_version_that_it_replaces(tmp_path):
    def product(dtype):
        kind, node, value = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), onnx_models.node, onnx_models.value
        weights = np.random.default_rng(0).random((4096, 4096)).astype(dtype)
        rows = ["batch", 4096]
        return onnx_models.model(
            [node("MatMul", "xw", "y")], [value("x", kind, rows)], [value("y", kind, rows)], w=weights
        )

    def counted():
        return server.client("http").devices()["in_use"][0]["memory_used"] / 2**20

    spin = onnx_models.spin()
    spin.graph.initializer.extend(onnx_models.weighty(8, 0).graph.initializer)
    with Server("--models", tmp_path, "--no-short-lane") as server, server.client("http") as pier:
        onnx_models.save(product(np.float16), tmp_path / "half.onnx")
        before = server.worker_megabytes()
        pier.load("half")
        assert counted() == pytest.approx(server.worker_megabytes() - before, abs=12)
        pier.unload("half")

        onnx_models.save(spin, tmp_path / "spin.onnx")
        pier.load("spin")
        with server.device_held():
            pier.load("spin")
            assert counted() == pytest.approx(16, abs=0.1)
        wait_until(lambda: counted() == pytest.approx(8, abs=0.1))


def test_a_smaller_budget_gives_the_memory_back_and_refuses_what_can_never_fit(server, folder):
    def reload(size):
        reloads = server.log().count("is reloaded")
        (folder / "server.toml").write_text(f'device_memory = "{size}"')
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.log().count("is reloaded") > reloads)

    for name in "ab":
        server.client("http").infer(name, IDS)
    before = server.worker_megabytes()
    reload("1MiB")
    wait_until(lambda: server.worker_megabytes() < before - 1.8 * MEGABYTES)
    for stock in (StockClient(server, "http"), StockClient(server, "grpc")):
        with stock.refused(413, "takes 41943", "has 1048576"):
            stock.infer("a", IDS)
    reload("100MiB")
    assert server.client("http").infer("a", IDS)["y"][0] == 1


def test_the_memory_of_a_huge_result_comes_back(server):
    before = server.worker().memory_info().rss
    assert server.client("http").infer("fill", {"shape": [75_000_000]})["y"].size == 75_000_000
    wait_until(lambda: server.worker().memory_info().rss < before + 50 * 2**20)


@pytest.mark.parametrize("activity", ["loads", "shapes"])
@pytest.mark.slow
def test_memory_levels_off(server, activity):
    def act(numbers):
        for number in numbers:
            if activity == "shapes":
                # The largest come first, as a larger run rightly takes more memory.
                pier.infer("shapes", {"m0": floats(1 + number % 40, 25 - number // 40, 8)})
            elif number % 5 == 0:
                pier.unload("shapes")
                pier.load("shapes")
        time.sleep(0.1)  # an unload is not waited for
        processes = psutil.Process(server.process.pid), server.worker()
        held = [process.memory_info().rss - process.memory_info().shared for process in processes]
        return sum(held) / 2**20, sum(process.num_fds() + process.num_threads() for process in processes)

    with server.client("http") as pier:
        (early, early_handles), (late, late_handles) = act(range(250)), act(range(250, 1000))
    assert late < early + 5
    assert late_handles <= early_handles + 8  # pools of threads fill up
