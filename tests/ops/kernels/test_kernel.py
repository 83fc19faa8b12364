import subprocess
import sys

import numpy as np
import pytest

from tensorpier_server.ops.bmcpu.maths import scalars
from tensorpier_server.ops.kernels.arguments import Floats1, Out
from tensorpier_server.ops.kernels.cache import KernelCache
from tensorpier_server.ops.kernels.kernel import Kernel, kernel
from tests.ops.calls import ALL_OPS, OPS, run
from tests.ops.vector_cases import load_cases


def copy_at(source: Floats1, position: int, target: Out[Floats1]) -> None:
    target[0] = source[position]


def test_a_spare_folder_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "file").touch()
    cache, compiled = KernelCache(tmp_path / "file"), kernel(copy_at)
    cache.load(compiled)
    assert cache.holds(compiled)
    with pytest.raises(NotADirectoryError):
        cache.add(compiled)
    [spare] = tmp_path.glob("tensorpier-kernels-*")
    spare.chmod(0o777)
    assert not cache.holds(compiled)


def test_the_tests_kernels_check_their_bounds_and_take_only_their_declared_types(tmp_path):
    compiled, floats = kernel(copy_at), np.zeros(3, np.float32)
    KernelCache(tmp_path).load(compiled)
    with pytest.raises(IndexError):
        compiled(floats, 3, floats)
    for target in (floats[::2], np.zeros(3), np.frombuffer(b"1234", np.float32)):
        with pytest.raises(TypeError):
            compiled(floats, 0, target)


def test_a_cached_kernel_is_read_and_not_written_again(tmp_path):
    cache, again, target = KernelCache(tmp_path), kernel(copy_at), np.zeros(1, np.float32)
    assert not cache.holds(again)
    cache.load(kernel(copy_at))
    moved = KernelCache(tmp_path.rename(tmp_path.with_name("moved")))
    assert moved.holds(again)
    moved.load(again)
    again(np.float32([1, 2]), 1, target)
    assert (target[0], sum(again.compiled.stats.cache_hits.values())) == (2, 1)


@pytest.mark.parametrize(("name", "value"), [("_LOG2_E", np.float32(1)), ("_power_of_two", scalars.round_away)])
def test_a_change_to_a_routine_or_constant_in_another_file_outdates_a_kernel(monkeypatch, name, value):
    def fingerprints():
        return [Kernel(each.function, (), each.reassociate).fingerprint for each in OPS.find("yolo").kernels]

    before = fingerprints()
    assert fingerprints() == before
    monkeypatch.setattr(scalars, name, value)
    assert fingerprints() != before


@pytest.mark.parametrize("op", list(OPS), ids=lambda op: op.name)
def test_an_op_calls_only_the_kernels_that_were_found_for_it(monkeypatch, op):
    for foreign in {each for other in OPS for each in other.kernels} - set(op.kernels):
        monkeypatch.setattr(foreign, "compiled", None)
    for case in load_cases():
        if case.op == op.name:
            case.check(run(op.name, case.inputs, **case.params))


def test_another_process_gives_each_kernel_the_same_fingerprint():
    script = "from tensorpier_server.ops.registry import builtin_ops\n"
    script += "print(*(kernel.fingerprint for op in builtin_ops() for kernel in op.kernels))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [each.fingerprint for op in ALL_OPS for each in op.kernels]
