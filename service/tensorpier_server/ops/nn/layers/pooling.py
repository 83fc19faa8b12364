"""Max pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Floats3, Longs1, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.window_params import HeightAndWidth, Padding, Sides, Size
from tensorpier_server.ops.operands import FP32, REALS, DType, Input, Output
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, stop_flag

# A row polls the stop flag after this many cells, and at every cell if its windows are wider than this.
_BETWEEN_POLLS = 1 << 10
_TWO_BY_TWO, _NO_PADDING = Size(2, 2), Sides(0, 0, 0, 0)


class Windows(NamedTuple):
    """Along one axis."""

    size: int
    stride: int
    before: int
    after: int

    def count_over(self, length: int) -> int:
        return -(-max(0, length + self.before + self.after - self.size) // self.stride) + 1


@dataclass(frozen=True, kw_only=True)
class MaxPoolParams:
    kernel_size: Annotated[
        Size,
        HeightAndWidth(
            "The window: one number or [h, w]. Also `kernel`, `pool_size` or `pooling_size`.",
            alias=("kernel", "pool_size", "pooling_size", "kernel_shape", "size", "window", "window_size"),
        ),
    ] = _TWO_BY_TWO
    stride: Annotated[
        Size | None,
        HeightAndWidth(
            "One number or [h, w]; at most the window, and by default that.", alias=("strides", "pooling_stride")
        ),
    ] = None
    padding: Annotated[
        Sides,
        Padding("One number, [h, w] or [top, right, bottom, left]; below the window.", alias=("pad", "input_padding")),
    ] = _NO_PADDING

    def __post_init__(self) -> None:
        window = list(self.kernel_size)
        if any(axis.stride > axis.size for axis in self.axes):
            strides = [axis.stride for axis in self.axes]
            raise Cause.BAD_REQUEST.error(f"param stride must be at most kernel_size {window}, but {strides} came")
        if any(max(axis.before, axis.after) >= axis.size for axis in self.axes):
            raise Cause.BAD_REQUEST.error(
                f"param padding must be below kernel_size {window}, but {list(self.padding)} came"
            )

    @property
    def axes(self) -> tuple[Windows, Windows]:
        size, stride, padding = self.kernel_size, self.stride or self.kernel_size, self.padding
        return (
            Windows(size.height, stride.height, padding.top, padding.bottom),
            Windows(size.width, stride.width, padding.left, padding.right),
        )


class MaxPool2d(DeviceOpDefinition[MaxPoolParams]):
    name = "max_pool2d"
    summary = "Takes the maximum of each window of each plane."
    inputs = (Input("x", REALS, "[N, C, H, W] or [C, H, W], with H and W at least 1."),)
    outputs = (Output("y", "FP32. Each side is `ceil(max(0, side + padding - kernel_size) / stride) + 1`."),)
    layout = ParamLayout(MaxPoolParams)
    notes = (
        "Padding never wins, and a window that holds NaN gives NaN.",
        "Sizes round up, so a last window may lie beyond the image. It gives -inf; torch's `ceil_mode` drops it.",
    )

    def reshape(self, shapes: Sequence[Shape], params: MaxPoolParams) -> list[Shape]:
        (x,) = shapes
        if len(x) not in (3, 4) or 0 in x[-2:]:
            raise Cause.BAD_SHAPE.error(
                f"input x must have shape [N, C, H, W] or [C, H, W], with H and W at least 1, but {list(x)} came"
            )
        return [(*x[:-2], *map(Windows.count_over, params.axes, x[-2:]))]

    def dtype(self, dtypes: Sequence[DType], params: MaxPoolParams) -> list[DType]:
        return [FP32]

    def cpu_kernel(self) -> str:
        return "a loop that folds rows, then columns"

    def compute(self, inputs: Sequence[Array], params: MaxPoolParams) -> list[Array]:
        y = new_output(self.exact_shapes(inputs, params)[0])
        planes, out = (array.reshape(-1, *array.shape[-2:]) for array in (inputs[0], y))
        (down, across), (height, width), flag = np.array(params.axes), planes.shape[1:], stop_flag()

        def pool(first: int, last: int) -> None:
            _pool(planes, down, across, first, last, flag, np.empty(width, FP32), out)

        each = 20 + 0.2 * min(down[0], height) * width + 0.7 * min(across[0], width) * out.shape[2]
        spread(len(out) * out.shape[1], each, pool)
        return [y]


@kernel
def _pool(
    x: Floats3, down: Longs1, across: Longs1, first: int, last: int, flag: Bytes1, fold: Out[Floats1], y: Out[Floats3]
) -> None:
    """Writes these of all planes' output rows. The input rows of a window fold into one, and that folds into cells."""
    size, stride, before = across[0], across[1], across[2]
    for position in range(first, last):
        plane, row = divmod(position, y.shape[1])
        top = row * down[1] - down[2]
        for i in range(len(fold)):
            fold[i] = -np.inf
        for source in range(max(top, 0), min(top + down[0], x.shape[1])):
            pixels = x[plane, source]
            for i in range(len(fold)):
                fold[i] = _larger(fold[i], pixels[i])
        cells = y[plane, row]
        for cell in range(len(cells)):
            if (size > _BETWEEN_POLLS or (cell + 1) % _BETWEEN_POLLS == 0) and stopped(flag):
                return
            left, largest = cell * stride - before, np.float32(-np.inf)
            for i in range(np.uint64(max(left, 0)), np.uint64(min(left + size, len(fold)))):
                largest = _larger(largest, fold[i])
            cells[cell] = largest


@routine
def _larger(a: Single, b: Single) -> Single:
    return b if (b > a) | (b != b) else a
