import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.run_context import RunContext
from tests.ops.calls import loaded, memory_under, process, refused, run, zeros
from tests.ops.nn.references import (
    FLOAT_TYPES,
    assert_rounded_once,
    check_hostile_calls,
    double,
    normal,
    run_on_torch,
)
from tests.support.arrays import assert_same_bits

in_each_type = pytest.mark.parametrize("dtype", FLOAT_TYPES)


def visible(rows, columns):
    return torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)


def attended(q, keys, values):
    mask = visible(q.shape[1], keys.shape[1])
    y = functional.scaled_dot_product_attention(double(q), double(keys), double(values), mask, enable_gqa=True)
    return y.transpose(0, 1)


def assert_attends(y, due, dtype, device):
    """A GPU rounds 16-bit softmax weights too, which moves a result by up to half a unit of the largest value."""
    on_tensor_cores = device.startswith("nvidia") and np.dtype(dtype).itemsize == 2
    assert_rounded_once(y, due, dtype, slack=2 * float(ml_dtypes.finfo(dtype).eps) if on_tensor_cores else 1e-5)


def call(heads, cache_heads, count, width, pos, dtype=np.float32):
    """The inputs, whose caches hold NaN from pos on, and all the keys and values."""
    q = normal(heads, count, width, dtype=dtype)
    keys, values = (normal(cache_heads, pos + count, width, dtype=dtype, seed=seed) for seed in (1, 2))
    caches = [np.full((cache_heads, pos + count + spare, width), np.nan, dtype) for spare in (2, 3)]
    caches[0][:, :pos], caches[1][:, :pos] = keys[:, :pos], values[:, :pos]
    return [q, keys[:, pos:], values[:, pos:], *caches], keys, values


@in_each_type
@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (3, 5, 40), (5, 77, 300)])
def test_causal_softmax(on_device, dtype, shape):
    x, seen = normal(*shape, dtype=dtype), visible(*shape[-2:])
    due = double(x).masked_fill(~seen, -math.inf).softmax(-1)
    x[..., ~seen.numpy()] = np.nan
    (y,) = on_device.run_op("causal_softmax", [x])
    assert_rounded_once(y, due, dtype, slack=1e-7)
    assert not y[..., ~seen.numpy()].any()


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, np.float64])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1, 0), (4, 4, 1, 16, 6), (6, 2, 2, 10, 3), (8, 2, 19, 32, 5), (3, 1, 0, 4, 2), (2, 1, 1024, 64, 0)],
)
def test_attention_on_plain_arrays(on_device, device, dtype, sizes):
    inputs, keys, values = call(*sizes, dtype)
    (y,) = on_device.run_op("attention", inputs, {"pos": sizes[-1]})
    assert_attends(y, attended(inputs[0], keys, values), dtype if dtype in FLOAT_TYPES else np.float32, device)


@in_each_type
def test_resident_caches_carry_a_sequence_from_call_to_call(on_device, device, dtype):
    (q, keys, values, *empty), _, _ = call(4, 2, 9, 8, 0, dtype)
    due = attended(q, keys, values)
    with on_device.put(empty[0]) as k_cache, on_device.put(empty[1]) as v_cache:
        for step in (slice(0, 5), slice(5, 6), slice(6, 9)):
            inputs = [q[:, step], keys[:, step], values[:, step], k_cache, v_cache]
            assert_attends(*on_device.run_op("attention", inputs, {"pos": step.start}), due[step], dtype, device)
        for cache, written, before in zip((k_cache, v_cache), (keys, values), empty, strict=True):
            assert_same_bits(cache.numpy(), np.concatenate([written, before[:, 9:]], axis=1))


@pytest.mark.parametrize(
    ("name", "params"), [("rearrange", {}), ("cast", {"to": "FP32"}), ("max_pool2d", {"kernel_size": 1})]
)
def test_a_kept_result_that_equals_a_cache_does_not_change_with_it(on_device, name, params):
    token, empty = normal(1, 1, 8), zeros(1, 2, 8)
    with on_device.put(empty) as k_cache, on_device.run_op(name, [k_cache], params, keep=True)[0] as kept:
        on_device.run_op("attention", [token, token, token, k_cache, empty])
        assert k_cache.numpy().any()
        assert not kept.numpy().any()


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2])
@pytest.mark.parametrize(
    "sizes", [(6, 2, 901, 8, 30), (4, 2, 1, 128, 8300), (4, 2, 7, 128, 2100), (40, 20, 1, 32, 900)]
)
def test_attention_in_many_blocks(dtype, sizes):
    inputs, keys, values = call(*sizes, dtype)
    due = attended(inputs[0], keys, values)
    for backend in (run, run_on_torch):
        assert_rounded_once(*backend("attention", inputs, pos=sizes[-1]), due, dtype)


@pytest.mark.parametrize("backend", [run, run_on_torch])
def test_a_long_prompt_needs_no_square_of_scores(backend):
    inputs, _, values = call(1, 1, 6000, 2, 0)
    inputs[0][:] = 0
    loaded("attention")
    with memory_under(16):
        (y,) = backend("attention", inputs, context=RunContext(threads=2, run_memory=40 << 20))
    np.testing.assert_allclose(y[:, 0], values[0].cumsum(0) / np.arange(1, 6001)[:, None], atol=1e-5)
    with refused(Cause.TOO_LARGE, "bytes of workspace"):
        backend("attention", inputs, context=RunContext(run_memory=1 << 20))


@in_each_type
def test_a_decode_step_makes_no_copy_of_the_cache(dtype):
    step, caches = np.zeros((2, 1, 128), dtype), np.zeros((2, 2, 8192, 128), dtype)
    loaded("attention")
    with memory_under(1):
        process("attention", [step, step, step, *caches], pos=8000)


@pytest.mark.parametrize(
    ("position", "replacement", "cause", "text"),
    [
        (0, zeros(4, 3), Cause.BAD_SHAPE, "q must have shape [heads, positions, D]"),
        (0, zeros(3, 3, 8), Cause.BAD_REQUEST, "the 3 heads of input q must be a multiple of the 2 of k"),
        (1, zeros(2, 2, 8), Cause.BAD_REQUEST, "k must have shape [2, 3, 8]"),
        (2, zeros(2, 3, 4), Cause.BAD_REQUEST, "v must have shape [2, 3, 8]"),
        (3, zeros(2, 7, 8), Cause.BAD_REQUEST, "k_cache must have shape [2, at least pos + S = 8, 8]"),
        (4, zeros(1, 9, 8), Cause.BAD_REQUEST, "v_cache must have shape [2,"),
        (4, np.zeros((2, 9, 8), np.float16), Cause.BAD_DTYPE, "v_cache must hold FP32"),
    ],
)
def test_attentions_refusals(on_device, position, replacement, cause, text):
    inputs, _, _ = call(4, 2, 3, 8, 5)
    inputs[position] = replacement
    with refused(cause, text):
        on_device.run_op("attention", inputs, {"pos": 5})


def test_causal_softmax_needs_a_column_for_each_row(on_device):
    with refused(Cause.BAD_SHAPE, "at least as many columns as rows"):
        on_device.run_op("causal_softmax", [zeros(3, 2)])


@pytest.mark.parametrize("dtype", FLOAT_TYPES[::2])
def test_hostile_calls(dtype):
    check_hostile_calls("causal_softmax", [normal(2, 3, 5, dtype=dtype)], {})
    shapes = [(4, 3, 5), (2, 3, 5), (2, 3, 5), (2, 9, 5), (2, 9, 5)]
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    check_hostile_calls("attention", inputs, {"pos": 2})
