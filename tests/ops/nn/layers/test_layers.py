import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tensorpier.protocol.errors import Cause
from tensorpier_server.ops.nn.layers import pooling
from tests.ops.calls import loaded, memory_under, process, refused, run, zeros
from tests.ops.nn.references import assert_rounded_once, check_hostile_calls, double, normal, run_on_torch
from tests.support.arrays import assert_same_bits


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize(("leading", "inner", "out"), [((), 5, 3), ((3,), 1030, 9), ((2, 9), 70, 33), ((2,), 0, 3)])
def test_fully_connected(on_device, dtype, leading, inner, out):
    x, w = normal(*leading, inner), normal(out, inner, dtype=dtype, seed=1)
    (y,) = on_device.run_op("fully_connected", [x, w])
    assert_rounded_once(y, functional.linear(double(x), double(w)), slack=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("fully_connected", [(2, 9, 72), (40, 72)]),
        ("relu", [(3, 41)]),
        ("relu_grad", [(3, 41), (3, 41)]),
        ("softmax", [(3, 41)]),
        ("max_pool2d", [(2, 9, 8)]),
    ],
)
def test_16_bit_inputs_give_what_their_fp32_values_give(on_device, dtype, name, shapes):
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    params = {"slope": 0.3} if name.startswith("relu") else {}
    (due,) = on_device.run_op(name, [each.astype(np.float32) for each in inputs], params)
    assert_rounded_once(*on_device.run_op(name, inputs, params), double(due), slack=2e-5)


@pytest.mark.parametrize("rows", [1, 9])
def test_fully_connected_on_large_resident_weights(on_device, rows):
    x, w = normal(rows, 2100), normal(1101, 2100, dtype=np.float16)
    with on_device.put(w) as resident:
        (y,) = on_device.run_op("fully_connected", [x, resident])
    assert_rounded_once(y, functional.linear(double(x), double(w)), slack=5e-4)


@pytest.mark.parametrize("rows", [1, 9])
def test_every_half_weight_is_read_as_arms_alternative(on_device, rows):
    bits = np.arange(1 << 16)
    sign, exponent, fraction = 1 - 2 * (bits >> 15), (bits >> 10) & 31, bits & 1023
    due = sign * np.where(exponent, 1024 + fraction, 2 * fraction) * 2.0 ** (exponent - 25)
    (y,) = on_device.run_op("fully_connected", [np.ones((rows, 1)), bits.astype(np.uint16).view(np.float16)[:, None]])
    assert (y == due).all()
    assert y.max() == 131008


@pytest.mark.parametrize("rows", [1, 16])
def test_half_weights_are_never_widened_whole(rows):
    x, w = zeros(rows, 4096), np.zeros((2048, 4096), np.float16)
    loaded("fully_connected")
    with memory_under(8):
        process("fully_connected", [x, w])


@pytest.mark.parametrize(("params", "slope"), [({}, 0), ({"negative_slope": 0.25}, 0.25), ({"slope": -2}, -2)])
def test_relu_and_its_gradient(on_device, params, slope):
    x, gradient = normal(3, 5, 41), normal(3, 5, 41, seed=1)
    leaf = double(x).requires_grad_()
    due = functional.leaky_relu(leaf, slope)
    due.backward(double(gradient))
    assert_rounded_once(*on_device.run_op("relu", [x], params), due.detach(), slack=0)
    assert_rounded_once(*on_device.run_op("relu_grad", [gradient, x], params), leaf.grad, slack=0)


def test_the_sign_bit_decides(on_device):
    x = np.array([0.0, -0.0, np.nan, -np.nan, -np.inf], np.float32)
    assert on_device.run_op("relu_grad", [np.ones(5), x], {"slope": 0.5})[0].tolist() == [1, 0.5, 1, 0.5, 0.5]
    assert_same_bits(*on_device.run_op("relu", [x[:2]], {"slope": -1}), np.array([0.0, 0.0], np.float32))
    assert_same_bits(*on_device.run_op("relu", [[0.0, -0.0, -1.0]]), np.array([0.0, -0.0, -0.0], np.float32))


@pytest.mark.parametrize("shape", [(7,), (5, 1), (4, 1000), (2, 3, 33), (1, 300_000)])
def test_softmax(on_device, shape):
    x = normal(*shape) * 3 - 1000
    (y,) = on_device.run_op("softmax", [x])
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, double(x).softmax(-1), rtol=2e-5)


@pytest.mark.parametrize(("shape", "axis"), [((3, 4, 5), 0), ((3, 4, 5), -2), ((3, 4), 1), ((3, 1), 0), ((0, 2), 0)])
def test_softmax_over_an_axis(on_device, shape, axis):
    x = normal(*shape)
    assert_rounded_once(*on_device.run_op("softmax", [x], {"axis": axis}), double(x).softmax(axis))


def test_softmax_of_numbers_that_are_not_finite(on_device):
    x = np.array([[1, -np.inf, 1], [1, np.inf, 1], [1, -np.nan, 1], [-np.inf] * 3, [3e38, -3e38, 0]], np.float32)
    np.testing.assert_array_equal(on_device.run_op("softmax", [x])[0], double(x).softmax(-1))


def pooled(x, kernel, stride, padding):
    top, right, bottom, left = padding
    sides = (x.shape[-2] + top + bottom, x.shape[-1] + left + right)
    height, width = (math.ceil(max(0, n - k) / s) + 1 for n, k, s in zip(sides, kernel, stride, strict=True))
    generous = functional.pad(double(x), (left, right + 30, top, bottom + 30), value=-math.inf)
    return functional.max_pool2d(generous, kernel, stride)[..., :height, :width].numpy()


@pytest.mark.parametrize(
    ("params", "spelt_out"),
    [
        ({}, ((2, 2), (2, 2), (0, 0, 0, 0))),
        ({"kernel_size": 3, "stride": 2, "padding": 1}, ((3, 3), (2, 2), (1, 1, 1, 1))),
        ({"kernel": [3, 2], "stride": [1, 2], "padding": [2, 0]}, ((3, 2), (1, 2), (2, 0, 2, 0))),
        ({"pooling_size": 5, "stride": 3, "padding": [1, 2, 3, 4]}, ((5, 5), (3, 3), (1, 2, 3, 4))),
        ({"window": 15}, ((15, 15), (15, 15), (0, 0, 0, 0))),
    ],
)
def test_max_pool2d(on_device, params, spelt_out):
    x = normal(2, 3, 11, 14) - 5
    x[0, 0, 4, 5] = np.nan
    (y,) = on_device.run_op("max_pool2d", [x], params)
    np.testing.assert_array_equal(y, pooled(x, *spelt_out).astype(np.float32), strict=True)


def test_windows_far_larger_than_the_image_cost_little(on_device):
    side, x = 2**30, np.float32([[[1, 4], [3, 2]]])
    (y,) = on_device.run_op("max_pool2d", [x], {"kernel": side, "padding": side - 1, "stride": side // 2})
    assert y.tolist() == [[[1, 4, 4], [3, 4, 4], [3, 3, 2]]]


def test_pooling_can_be_stopped_within_one_long_row():
    loaded("max_pool2d")
    x, y, down, across = zeros(1, 1, 5000), zeros(1, 1, 4999) + 1, np.array([1, 1, 0, 0]), np.array([2, 1, 0, 0])
    pooling._pool(x, down, across, 0, 1, np.ones(1, np.uint8), zeros(5000), y)
    assert y[0, 0, 1024:].all()


def test_pooling_is_torchs_ceil_mode_but_keeps_a_window_beyond_the_image(on_device):
    x = normal(1, 1, 5, 5)
    (y,) = on_device.run_op("max_pool2d", [x], {"kernel_size": 2, "padding": 1})
    assert (y[..., :3, :3] == functional.max_pool2d(torch.tensor(x), 2, padding=1, ceil_mode=True).numpy()).all()
    assert y[0, 0, 3].tolist() == y[0, 0, :, 3].tolist() == [-math.inf] * 4


@given(st.data())
def test_any_window_pools_alike_on_both_backends(data):
    x = normal(2, data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9)))
    kernel = [data.draw(st.integers(1, 14)) for _ in "hw"]
    stride = [data.draw(st.integers(1, side)) for side in kernel]
    padding = [data.draw(st.integers(0, side - 1)) for side in kernel * 2]
    for backend in (run, run_on_torch):
        (y,) = backend("max_pool2d", [x], kernel_size=kernel, stride=stride, padding=padding)
        np.testing.assert_array_equal(y, pooled(x, kernel, stride, padding))


@pytest.mark.parametrize(
    ("name", "inputs", "params", "cause", "text"),
    [
        ("fully_connected", [zeros(2, 3), zeros(3, 4)], {}, Cause.BAD_SHAPE, "w must have shape [out, 3]"),
        ("fully_connected", [zeros(), zeros(3, 1)], {}, Cause.BAD_SHAPE, "a scalar came"),
        ("relu", [np.zeros(2, bool)], {}, Cause.BAD_DTYPE, "BOOL came"),
        ("relu", [np.array([1e300])], {}, Cause.BAD_REQUEST, "beyond the range of FP32"),
        ("relu_grad", [zeros(2, 3), zeros(3)], {}, Cause.BAD_SHAPE, "grad_output must have shape [3]"),
        ("softmax", [zeros()], {}, Cause.BAD_SHAPE, "a scalar came"),
        ("softmax", [zeros(2, 3)], {"dim": 2}, Cause.BAD_REQUEST, "axis must be from -2 to 1"),
        ("max_pool2d", [zeros(4, 4)], {}, Cause.BAD_SHAPE, "[N, C, H, W]"),
        ("max_pool2d", [zeros(1, 1, 0, 4)], {}, Cause.BAD_SHAPE, "at least 1"),
        ("max_pool2d", [zeros(1, 1, 4, 4)], {"stride": 3}, Cause.BAD_REQUEST, "stride must be at most"),
        ("max_pool2d", [zeros(1, 1, 4, 4)], {"padding": [0, 0, 0, 2]}, Cause.BAD_REQUEST, "padding must be below"),
        ("max_pool2d", [zeros(1, 1, 4, 4)], {"padding": [0, 0, 0]}, Cause.BAD_REQUEST, "[top, right, bottom, left]"),
        ("max_pool2d", [zeros(1, 1, 4, 4)], {"kernel_size": [2, 0]}, Cause.BAD_REQUEST, "an integer from 1"),
    ],
)
def test_refusals(on_device, name, inputs, params, cause, text):
    with refused(cause, text):
        on_device.run_op(name, inputs, params)


@pytest.mark.parametrize(
    ("name", "inputs", "params"),
    [
        ("fully_connected", [normal(3, 5), normal(6, 5)], {}),
        ("fully_connected", [normal(4, 5), normal(6, 5, dtype=np.float16)], {}),
        ("relu", [normal(3, 5)], {"negative_slope": 0.1}),
        ("relu_grad", [normal(3, 5), normal(3, 5, seed=1)], {"negative_slope": 0.1}),
        ("softmax", [normal(3, 5)], {"axis": -1}),
        ("max_pool2d", [normal(2, 3, 5, 6)], {"kernel_size": [3, 3], "stride": [2, 2], "padding": [1, 0, 1, 2]}),
        ("max_pool2d", [normal(2, 12, 7)], {"kernel_size": [9, 9], "stride": [2, 2], "padding": [8, 0, 1, 5]}),
    ],
)
def test_hostile_calls(name, inputs, params):
    check_hostile_calls(name, inputs, params)
