import numpy as np
import pytest

from tensorpier_server.ops.kernels.arguments import Floats1, Out
from tensorpier_server.ops.kernels.cache import KernelCache
from tensorpier_server.ops.kernels.kernel import kernel, vector_routine


@vector_routine
def double_lanes(code, lanes, source, target):
    target.store(0, 0, source.load(0, 0, lanes) * 2, lanes)


def double_from(source: Floats1, start: int, lanes: int, target: Out[Floats1]) -> None:
    double_lanes(lanes, (source, start, 0), (target, 0, 0))


def test_a_vector_routine_touches_only_its_lanes_and_checks_them_in_tests(tmp_path):
    compiled, source, target = kernel(double_from), np.float32([1, 2, 3, 4]), np.full(5, 9, np.float32)
    KernelCache(tmp_path).load(compiled)
    compiled(source, 1, 3, target)
    assert target.tolist() == [4, 6, 8, 9, 9]
    for start in (-1, 2):
        with pytest.raises(IndexError):
            compiled(source, start, 3, target)
