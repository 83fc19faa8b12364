"""The op: its declaration, its checks, and which algorithm a call goes to."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.devices.cpu import cpu_info
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.nn.conv import choice, gemm, on_onnxruntime, tiled
from tensorpier_server.ops.nn.conv.microkernel import ROWS, widest_panel
from tensorpier_server.ops.nn.conv.params import EVERY_PIXEL, Activation, Algorithm, Layer, Params
from tensorpier_server.ops.nn.conv.transforms import SchemeName
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, require_output_size

# The shortest and the longest side of a kernel, for the algorithms that also need a stride of 1.
_KERNEL_SIDES = {
    Algorithm.FT8X8: (1, 8),
    Algorithm.FT16X16: (1, 16),
    Algorithm.WT8X8: (3, 3),
    Algorithm.WT8X8_FP16: (3, 3),
    Algorithm.DIRECT: (1, 1),
}
_SCHEMES = {
    Algorithm.FT8X8: SchemeName.FOURIER_8,
    Algorithm.FT16X16: SchemeName.FOURIER_16,
    Algorithm.WT8X8: SchemeName.WINOGRAD_6_3,
    Algorithm.WT8X8_FP16: SchemeName.WINOGRAD_6_3,
}


class Conv2d(DeviceOpDefinition[Params]):
    name = "conv2d"
    summary = "Cross-correlates a batch of images with filters, then adds a bias and applies an activation."
    inputs = (
        Input("x", REALS, "[batch, channels, height, width]."),
        Input("w", REALS, "[filters, channels, kernel height, kernel width]."),
        Input("bias", REALS, "[filters].", optional=True),
    )
    outputs = (Output("y", "FP32 [batch, filters, out height, out width]."),)
    layout = ParamLayout(Params)
    notes = (
        "An output side is `(side + its two paddings - kernel side) // stride + 1`. Each padding is below the kernel's "
        "side, and the padded image is at least as large as the kernel.",
        "`implicit_gemm` and `auto` take any shape. The others need a stride of 1, and a kernel of 3x3 (`wt8x8`, which "
        "is Winograd's F(6x6, 3x3)), of at most 8x8 (`ft8x8`), of at most 16x16 (`ft16x16`) or of 1x1 (`direct`). "
        "Both backends refuse an algorithm that does not fit.",
        "On the torch backend it is torch's convolution, whichever algorithm is named. It uses TF32 only where x and "
        "w are both FP16 or BF16, whose numbers TF32 holds exactly.",
        "On the CPU backend, `auto` estimates the time of each algorithm, of Winograd's F(2x2, 3x3), F(4x4, 3x3) and "
        "F(4x4, 5x5), and of ONNX Runtime's direct kernels. The choice follows from the shapes, the CPU, and whether "
        "the weights' transform can be kept; given those, a call gives the same bits each time and on any number of "
        "threads.",
        "The transform of resident weights is kept beside them while their owner's quota has room, and is otherwise "
        "worked out on each call. It takes 16, 36 or 64 floats (Winograd) or 94 or 382 floats (FFT) for each pair of a "
        "filter and a channel, or about the weights' size (ONNX Runtime). `implicit_gemm` and `direct` keep nothing.",
        "Winograd and FFT errors scale with the largest values in a tile, not with each result. On 1024 channels of "
        "normal random numbers, they reach about 3e-5 of the largest output with Winograd's 8x8 tiles, and 5e-6 with "
        "the rest. Where small results beside large ones matter, name `implicit_gemm`.",
        "With `wt8x8`, `ft8x8` or `ft16x16`, a NaN or an infinity spreads over its tile. `auto` notices one, and "
        "computes the call again without tiles. ReLU keeps NaN.",
    )
    differences = (
        "`wt8x8` refuses a stride of 2, and `wt8x8_fp16` is `wt8x8`, on ARM too.",
        "Any algorithm takes any batch, the bias is optional, and a batch, channels or filters may be empty.",
    )

    def reshape(self, shapes: Sequence[Shape], params: Params) -> list[Shape]:
        return [layer_of(tuple(shapes), params).out_shape]

    def dtype(self, dtypes: Sequence[DType], params: Params) -> list[DType]:
        return [FP32]

    def cpu_kernel(self) -> str:
        vectors = f"{cpu_info().simd_width}-lane vectors"
        return f"Winograd, FFT, implicit GEMM or direct, on a {ROWS}x{widest_panel()} micro-kernel of {vectors}"

    def compute(self, inputs: Sequence[Array], params: Params) -> list[Array]:
        x, w, *rest = inputs
        layer = layer_of(tuple(array.shape for array in inputs), params)
        bias = rest[0] if rest else np.zeros(layer.filters, FP32)
        floor = 0.0 if params.activation is Activation.RELU else -math.inf
        y = new_output(layer.out_shape)
        if not (y.size and x.size):
            y[:] = np.maximum(bias, floor)[:, None, None]
            return [y]
        flat = x.reshape(-1), w.reshape(-1), bias, y.reshape(-1)
        automatic = params.algorithm is Algorithm.AUTO
        on_library = automatic and choice.suits_onnxruntime(layer)
        scheme = choice.fastest_scheme(layer, on_library) if automatic else _SCHEMES.get(params.algorithm)
        if scheme is not None:
            finite = tiled.convolve(layer, scheme, *flat, floor)
            if finite or not automatic:
                return [y]
        if on_library:
            on_onnxruntime.convolve(layer, params, x, w, bias, y)
        else:
            direct = choice.suits_direct(layer) if automatic else params.algorithm is Algorithm.DIRECT
            gemm.convolve(layer, direct, *flat, floor)
        return [y]


@lru_cache(256)
def layer_of(shapes: tuple[Shape, ...], params: Params) -> Layer:
    """Refuses shapes and params that do not fit together."""
    require_shape("x", shapes[0], "batch", "channels", "height", "width")
    batch, channels, height, width = shapes[0]
    require_shape("w", shapes[1], "filters", channels, "kernel height", "kernel width")
    filters, _, rows, columns = shapes[1]
    if len(shapes) > 2:
        require_shape("bias", shapes[2], filters)
    if not (rows and columns):
        raise Cause.BAD_SHAPE.error(f"the kernel must be at least 1x1, but is {rows}x{columns}")
    top, right, bottom, left = params.padding
    if max(top, bottom) >= rows or max(left, right) >= columns:
        raise Cause.BAD_REQUEST.error(
            f"param padding must be below the kernel's size of {rows}x{columns}, but is {list(params.padding)} "
            "(top, right, bottom, left)"
        )
    padded_height, padded_width = top + height + bottom, left + width + right
    if padded_height < rows or padded_width < columns:
        raise Cause.BAD_SHAPE.error(
            f"the {rows}x{columns} kernel is larger than the image, {padded_height}x{padded_width} with its padding"
        )
    _require_fit(params, rows, columns)
    down, across = params.stride
    out_size = (padded_height - rows) // down + 1, (padded_width - columns) // across + 1
    require_output_size("the output", (batch, filters, *out_size))
    return Layer(batch, channels, height, width, filters, rows, columns, top, left, down, across, *out_size)


def _require_fit(params: Params, rows: int, columns: int) -> None:
    if params.algorithm not in _KERNEL_SIDES:
        return
    shortest, longest = _KERNEL_SIDES[params.algorithm]
    if params.stride != EVERY_PIXEL:
        reason = f"a stride of 1, but it is {list(params.stride)}"
    elif min(rows, columns) < shortest or max(rows, columns) > longest:
        reason = f"a kernel of {'at most ' * (shortest < longest)}{longest}x{longest}, but it is {rows}x{columns}"
    else:
        return
    raise Cause.BAD_REQUEST.error(
        f"algorithm {params.algorithm.name.lower()} needs {reason}; auto and implicit_gemm take any shape"
    )
