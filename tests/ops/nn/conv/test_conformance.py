"""conv2d through a server, on every backend."""

import ml_dtypes
import numpy as np
import pytest

from tensorpier import OdlaError
from tensorpier.protocol.errors import Cause
from tests.ops.nn.conv.reference import assert_convolves, operands

FITTING = {
    (1, 1): ["direct", "ft8x8", "ft16x16"],
    (3, 3): ["wt8x8", "wt8x8_fp16", "ft8x8", "ft16x16"],
    (5, 2): ["ft8x8", "ft16x16"],
    (8, 8): ["ft8x8", "ft16x16"],
    (9, 16): ["ft16x16"],
    (17, 1): [],
}


@pytest.mark.parametrize("kernel", FITTING, ids=str)
def test_each_algorithm_convolves_or_says_why_it_cannot(on_device, kernel):
    inputs = operands((2, 19, 21, 37), (35, 19, *kernel))
    params = {"padding": [kernel[0] // 2, kernel[1] - 1, 0, kernel[1] // 3], "activation": "relu"}
    for algorithm in ["auto", "implicit_gemm", *FITTING[kernel]]:
        (y,) = on_device.run_op("conv2d", inputs, params | {"algorithm": algorithm})
        assert_convolves(y, inputs, **params)
    for algorithm in {"direct", "wt8x8", "ft8x8", "ft16x16"} - set(FITTING[kernel]):
        with pytest.raises(OdlaError, match=f"{algorithm} needs a kernel of .* but it is {kernel[0]}x{kernel[1]}"):
            on_device.run_op("conv2d", inputs, {"algorithm": algorithm})


@pytest.mark.parametrize(("padding", "stride"), [(0, 1), (2, 2), ([1, 2], [3, 1]), ([0, 1, 2, 3], [1, 4])])
def test_padding_and_stride_come_as_one_number_or_by_axis(on_device, padding, stride):
    inputs, params = operands((1, 3, 23, 50), (7, 3, 5, 4))[:2], {"padding": padding, "stride": stride}
    (y,) = on_device.run_op("conv2d", inputs, params)
    assert_convolves(y, inputs, **params)
    assert on_device.op_shapes("conv2d", [each.shape for each in inputs], params) == [y.shape]


def test_a_stride_beyond_the_image_gives_one_window(on_device):
    inputs = operands((2, 3, 9, 9), (4, 3, 3, 3))
    (y,) = on_device.run_op("conv2d", inputs, {"stride": 2**31 - 1, "padding": 1})
    assert_convolves(y, inputs, stride=20, padding=1)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, -2),
        ({"activation": None, "algorithm": None}, -2),
        ({"activation": "none", "algorithm": 5}, -2),
        ({"activation": "identity", "algorithm": "IMPLICIT_GEMM"}, -2),
        ({"activation": "ReLU", "algorithm": "nnp_convolution_algorithm_direct"}, 0),
        ({"activation": "nnp_activation_relu"}, 0),
    ],
)
def test_the_spellings_of_params(on_device, params, expected):
    assert on_device.run_op("conv2d", [[[[[3]]]], [[[[-1.0]]]], [1]], params)[0].tolist() == [[[[expected]]]]


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.int8])
def test_any_real_type_gives_float32(on_device, dtype):
    inputs = [(each * 4).astype(dtype) for each in operands((1, 4, 8, 8), (5, 4, 3, 3))]
    assert_convolves(on_device.run_op("conv2d", inputs)[0], inputs)


@pytest.mark.parametrize(
    ("x_shape", "filters", "y_shape"),
    [
        ((0, 2, 4, 4), 3, (0, 3, 6, 6)),
        ((1, 2, 4, 4), 0, (1, 0, 6, 6)),
        ((1, 0, 4, 4), 3, (1, 3, 6, 6)),
        ((1, 2, 0, 4), 3, (1, 3, 2, 6)),
    ],
)
def test_with_nothing_to_sum_only_the_bias_is_left(on_device, x_shape, filters, y_shape):
    bias = np.float32([-1, 2, 3][:filters])
    inputs = [np.ones(x_shape, np.float32), np.ones((filters, x_shape[1], 3, 3), np.float32), bias]
    (y,) = on_device.run_op("conv2d", inputs, {"padding": 2, "activation": "relu", "algorithm": "wt8x8"})
    np.testing.assert_array_equal(y, np.broadcast_to(bias.clip(0)[:, None, None], y_shape), strict=True)


def test_a_nan_reaches_only_the_windows_that_hold_it(on_device):
    inputs = operands((1, 64, 40, 40), (64, 64, 3, 3))
    inputs[0][0, 5, 20, 20] = np.nan
    (y,) = on_device.run_op("conv2d", inputs, {"activation": "relu"})
    assert np.isnan(y).sum() == 64 * 9
    assert_convolves(y, inputs, activation="relu")


@pytest.mark.parametrize("algorithm", ["auto", "wt8x8", "ft8x8", "ft16x16"])
def test_resident_weights_serve_inputs_of_any_size(on_device, algorithm):
    _, w, bias = operands((1,), (64, 32, 3, 3))
    resident = on_device.put(w)
    for side in (30, 5, 30):
        x = operands((2, 32, side, side), w.shape, side)[0]
        (y,) = on_device.run_op("conv2d", [x, resident, bias], {"algorithm": algorithm})
        assert_convolves(y, [x, w, bias])
    resident.free()


@pytest.mark.parametrize(
    ("shapes", "params", "cause", "text"),
    [
        ([(2, 5, 5), (3, 2, 3, 3)], {}, Cause.BAD_SHAPE, "input x must have shape"),
        ([(1, 2, 5, 5), (3, 4, 3, 3)], {}, Cause.BAD_SHAPE, "input w must have shape [filters, 2,"),
        ([(1, 2, 5, 5), (3, 2, 3, 3), (2,)], {}, Cause.BAD_SHAPE, "input bias must have shape [3]"),
        ([(1, 2, 5, 5), (3, 2, 0, 3)], {}, Cause.BAD_SHAPE, "at least 1x1"),
        ([(1, 2, 5, 2), (3, 2, 3, 3)], {}, Cause.BAD_SHAPE, "larger than the image"),
        ([(1, 2, 5, 5)], {}, Cause.BAD_REQUEST, "takes 2 to 3 inputs"),
        ([(1, 2, 5, 5), (3, 2, 3, 2)], {"padding": 2}, Cause.BAD_REQUEST, "below the kernel's size of 3x2"),
        ([(1, 2, 5, 5), (3, 2, 3, 3)], {"padding": -1}, Cause.BAD_REQUEST, "param padding"),
        ([(1, 2, 5, 5), (3, 2, 3, 3)], {"stride": 0}, Cause.BAD_REQUEST, "param stride"),
        ([(1, 2, 5, 5), (3, 2, 3, 3)], {"activation": "tanh"}, Cause.BAD_REQUEST, "param activation"),
        ([(1, 2, 5, 5), (3, 2, 3, 3)], {"algorithm": "im2col"}, Cause.BAD_REQUEST, "param algorithm"),
        ([(1, 2, 5, 5), (3, 2, 3, 3)], {"algorithm": "wt8x8", "stride": 2}, Cause.BAD_REQUEST, "a stride of 1"),
        ([(1, 2, 5, 5), (3, 2, 1, 1)], {"algorithm": "direct", "stride": [1, 2]}, Cause.BAD_REQUEST, "a stride of 1"),
        ([(1, 0, 2**16, 2**16), (1, 0, 1, 1)], {}, Cause.BAD_SHAPE, "the limit is 2147483647 elements"),
        ([(1, 1, 1024, 1024), (2000, 1, 1, 1)], {}, Cause.TOO_LARGE, "max_response"),
    ],
)
def test_refusals(on_device, shapes, params, cause, text):
    with pytest.raises(OdlaError) as refusal:
        on_device.run_op("conv2d", [np.zeros(shape, np.float32) for shape in shapes], params)
    assert text in str(refusal.value)
    assert (refusal.value.status, refusal.value.infini_status) == (cause.status, cause.infini_status)
