import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorpier.protocol.errors import Cause
from tests.ops.calls import check, memory_under, process, refused, reshape, run, zeros

AVERAGE, VOLUME, MAX = "adaptive_average_pool", "adaptive_average_pool_3d", "adaptive_max_pool"


def drawn_calls(rank):
    """(x, its output lengths, the inputs after x, params). Small integers make ties."""
    for seed in range(150):
        rng = np.random.default_rng(seed)
        lengths = rng.choice([1, 2, 3, 7, 12, 33, 70][: 11 - 2 * rank], rank).tolist()
        out = [int(rng.choice([1, 2, 5, length, 2 * length, 2 * length + 1, 3 * length + 2])) for length in lengths]
        shape = (rng.integers(1, 3), rng.choice([1, 3, 9]), *lengths)
        x = (rng.integers(-3, 3, shape) if seed % 3 else rng.standard_normal(shape)).astype(np.float32)
        yield (x, out, [np.array(out)], {}) if seed % 2 else (x, out, [], {"output_shape": out})
    shape, out = ((3, 41, 67, 53), [9, 14]) if rank == 2 else ((3, 11, 13, 31, 29), [5, 9, 4])
    yield rng.standard_normal(shape, np.float32), out, [], {"output_shape": out}


@pytest.mark.parametrize(
    ("name", "rank", "oracle"),
    [(AVERAGE, 2, functional.adaptive_avg_pool2d), (VOLUME, 3, functional.adaptive_avg_pool3d)],
)
def test_means_match_torch(name, rank, oracle):
    for x, out, size, params in drawn_calls(rank):
        (means,) = run(name, [x, *size], **params)
        np.testing.assert_allclose(means, oracle(torch.tensor(x).double(), out), rtol=1e-6, atol=1e-6)


def test_maxima_and_their_indices_match_torch():
    for x, out, size, params in drawn_calls(2):
        x[x == -3] = -np.inf
        due_values, due_indices = functional.adaptive_max_pool2d(torch.tensor(x), out, return_indices=True)
        values, indices = run(MAX, [x, *size], return_indices=True, **params)
        np.testing.assert_array_equal(values, due_values)
        np.testing.assert_array_equal(indices, due_indices)
        np.testing.assert_array_equal(run(MAX, [x, *size], **params)[0], values)


@pytest.mark.parametrize("name", [AVERAGE, MAX])
def test_an_infinity_stays_in_its_own_window(name):
    x = np.ones((1, 1, 4, 4), np.float32)
    x[0, 0, 1, 2] = np.inf
    assert run(name, [x], output_shape=2)[0].ravel().tolist() == [1, np.inf, 1, 1]


@pytest.mark.parametrize("shape", [(1, 1, 2**20, 2), (1, 1, 2, 2**20)])
@pytest.mark.parametrize("out", [1, 2])
def test_long_sums_do_not_drift(shape, out):
    np.testing.assert_allclose(run(AVERAGE, [np.full(shape, 0.1, np.float32)], output_shape=out)[0], 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "lengths", "out", "params"),
    [
        (AVERAGE, (1, 500_000), (500_000, 1), {}),
        (AVERAGE, (500_000, 1), (1, 500_000), {}),
        (MAX, (1, 500_000), (500_000, 1), {"return_indices": True}),
        (MAX, (500_000, 1), (1, 500_000), {"return_indices": True}),
        (VOLUME, (1, 700, 700), (500_000, 1, 1), {}),
        (VOLUME, (500_000, 1, 1), (1, 700, 700), {}),
    ],
)
def test_many_huge_windows_are_not_pooled_one_by_one(name, lengths, out, params):
    x = np.ones((1, 1, *lengths), np.float32)
    process(name, [zeros(1, 1, *[1] * len(out))], output_shape=1)
    with memory_under(30):
        pooled = process(name, [x], output_shape=out, **params)[0]
    assert (pooled == 1).all()


@pytest.mark.parametrize("dtype", ["f2", "f8", "u1", "i8"])
def test_any_number_type_gives_fp32(dtype):
    outputs = run(MAX, [np.arange(4).reshape(1, 1, 2, 2).astype(dtype)], output_shape=1, return_indices=True)
    assert [(output.dtype, output.item()) for output in outputs] == [(np.float32, 3)] * 2


@pytest.mark.parametrize("name", [AVERAGE, MAX])
def test_an_empty_batch_gives_an_empty_output(name):
    assert run(name, [zeros(0, 2**40, 3, 3)], output_shape=2)[0].shape == (0, 2**40, 2, 2)


@pytest.mark.parametrize(
    ("name", "shapes", "params", "due"),
    [
        (AVERAGE, [(2, 3, 8, 9)], {"output_shape": [4, 5, -1]}, [(2, 3, 4, 5)]),
        (AVERAGE, [(2, 3, 8, 9), (2,)], {}, [(2, 3, 8, 9)]),
        (AVERAGE, [(2, 3, 8, 9), (2,)], {"output_shape": [20, 5]}, [(2, 3, 20, 9)]),
        (VOLUME, [(2, 3, 7, 8, 9)], {"output_shape": 4}, [(2, 3, 4, 4, 4)]),
        (VOLUME, [(2, 3, 7, 8, 9), (3,)], {"output_shape": [1, 1, 10]}, [(2, 3, 7, 8, 10)]),
        (MAX, [(2, 3, 8, 9)], {"output_shape": [4, 5], "return_indices": True}, [(2, 3, 4, 5)] * 2),
    ],
)
def test_reshape(name, shapes, params, due):
    assert reshape(name, shapes, **params) == due


@pytest.mark.parametrize(
    ("name", "inputs", "params", "cause", "text"),
    [
        (AVERAGE, [zeros(1, 1, 2, 2)], {}, Cause.BAD_REQUEST, "param output_shape must give output lengths"),
        (VOLUME, [zeros(1, 1, 2, 2, 2)], {"output_shape": [1, 1]}, Cause.BAD_REQUEST, "[1, 1, 0] came"),
        (AVERAGE, [zeros(1, 2, 2)], {"output_shape": 1}, Cause.BAD_SHAPE, "[N, C, H, W]"),
        (VOLUME, [zeros(1, 1, 2, 2)], {"output_shape": 1}, Cause.BAD_SHAPE, "[N, C, D, H, W]"),
        (MAX, [zeros(1, 1, 0, 2)], {"output_shape": 1}, Cause.BAD_SHAPE, "no empty spatial axis"),
        (MAX, [zeros(1, 1, 2, 2), [1, 1, 1]], {}, Cause.BAD_SHAPE, "input size must hold 2 entries"),
        (MAX, [zeros(1, 1, 2, 2), [1, 0]], {}, Cause.BAD_REQUEST, "input size must be from 1"),
        (MAX, [zeros(1, 1, 2, 2), [1.0, 1.0]], {}, Cause.BAD_DTYPE, "input size must hold integers"),
        (MAX, [zeros(1, 1, 2, 2) * 1j], {"output_shape": 1}, Cause.BAD_DTYPE, "COMPLEX64 came"),
        (MAX, [zeros(0, 1, 4097, 4096)], {"output_shape": 1, "return_indices": 1}, Cause.BAD_SHAPE, "not exact"),
    ],
)
def test_refusals(name, inputs, params, cause, text):
    with refused(cause, text):
        check(name, inputs, **params)
