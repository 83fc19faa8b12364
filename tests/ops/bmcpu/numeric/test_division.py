import ml_dtypes
import numpy as np
import pytest
import torch

from tensorpier.protocol.errors import Cause
from tests.ops.calls import refused, reshape, run, zeros

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def assert_as_torch(a, b):
    dividends, divisors = (torch.tensor(operand).to(torch.int64) for operand in (a, b))
    quotients = torch.div(dividends, divisors, rounding_mode="trunc")
    for op, due in (("div", quotients), ("mod", torch.fmod(dividends, divisors))):
        np.testing.assert_array_equal(run("binary", [a, b], op=op)[0], due.numpy().astype(a.dtype), strict=True)


def operand(rng, shape, dtype, least_bits):
    shape = [1 if rng.random() < 0.3 else size for size in shape[rng.choice([0, rng.integers(len(shape) + 1)]) :]]
    return np.asarray(2 ** rng.uniform(least_bits, 30.99, shape) * rng.choice([-1, 1], shape)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.int64, np.float64])
def test_it_agrees_with_torch(dtype):
    for seed in range(100):
        rng = np.random.default_rng(seed)
        shape = rng.choice([0, 1, 2, 3, 7, 33], rng.integers(4))
        assert_as_torch(operand(rng, shape, dtype, -2), operand(rng, shape, dtype, 0))
    assert_as_torch(rng.integers(LOWEST, 2**30, (700, 1000)).astype(dtype), np.arange(1, 1001).astype(dtype))


def test_it_is_exact_at_the_ends_of_the_range():
    edges = [HIGHEST, HIGHEST - 1, 2**30, 2**30 - 1, 46341, 3, 2]
    edges = np.array([LOWEST, 1, *edges, *np.negative(edges)], np.int32)
    assert_as_torch(edges[:, None], edges)


def test_the_lowest_integer_and_minus_one_are_refused_only_as_a_pair():
    assert run("binary", [[LOWEST, 5], [1, -1]], op="div")[0].tolist() == [LOWEST, -5]


@pytest.mark.parametrize(
    ("a", "b", "due"),
    [
        ("i4", "i8", "i4"),
        ("i1", "i1", "i4"),
        ("f2", "f2", "f4"),
        (ml_dtypes.bfloat16, "f8", "f4"),
        ("f4", "i8", "f4"),
        ("i8", "f8", "f4"),
    ],
)
def test_the_type_of_the_result(a, b, due):
    [output] = run("binary", [np.array(-128, a), np.array(-1, b)], op="div")
    np.testing.assert_array_equal(output, np.array(128, due), strict=True)


@pytest.mark.parametrize(
    ("a", "b", "due"), [((), (), ()), ((0, 1), (1, 3), (0, 3)), ((1,), (2, 0), (2, 0)), ((4, 1, 2), (3, 1), (4, 3, 2))]
)
def test_reshape(a, b, due):
    assert reshape("binary", [a, b], op=0) == [due]


@pytest.mark.parametrize(
    ("a", "b", "params", "cause", "text"),
    [
        (zeros(2), zeros(3), {}, Cause.BAD_SHAPE, "must broadcast together"),
        (zeros(0), zeros(3), {}, Cause.BAD_SHAPE, "must broadcast together"),
        ([1, 2], [1, 0], {}, Cause.BAD_REQUEST, "input b must not hold 0"),
        (1.0, -0.99, {}, Cause.BAD_REQUEST, "input b must not hold 0"),
        (zeros(0), 0.0, {}, Cause.BAD_REQUEST, "input b must not hold 0"),
        (LOWEST, -1, {}, Cause.BAD_REQUEST, "pair -2147483648 with -1"),
        (np.full(99, LOWEST, np.float32), -1.5, {"op": 1}, Cause.BAD_REQUEST, "pair -2147483648 with -1"),
        (np.float32(2**31), 1, {}, Cause.BAD_REQUEST, "input a must hold numbers from"),
        (LOWEST - 1, 1, {}, Cause.BAD_REQUEST, "but -2147483649 came"),
        (1, np.uint32(2**32 - 1), {}, Cause.BAD_REQUEST, "input b must hold numbers from"),
        ([1, np.nan, 2], 1, {}, Cause.BAD_REQUEST, "but nan came"),
        (np.array([1, np.nan, 2], ml_dtypes.bfloat16), 1, {}, Cause.BAD_REQUEST, "but nan came"),
        (1, np.float16(np.inf), {}, Cause.BAD_REQUEST, "but inf came"),
        (1, 1, {"dtype": 0}, Cause.BAD_DTYPE, "input a holds floats, but INT64 came"),
        (1, 1.0, {"dtype": 6}, Cause.BAD_DTYPE, "input b holds integers, but FP64 came"),
        (1, 1, {"dtype": 7}, Cause.BAD_REQUEST, "param dtype must be"),
        (1, 1, {"op": 2}, Cause.BAD_REQUEST, "param op must be"),
    ],
)
def test_refusals(a, b, params, cause, text):
    with refused(cause, text):
        run("binary", [a, b], **{"op": 0} | params)
