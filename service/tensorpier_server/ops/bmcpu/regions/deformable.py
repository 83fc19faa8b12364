"""Position-sensitive pooling in which each cell is moved by a learned offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.bilinear import clamped_taps
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.bmcpu.regions.pooling import PoolingOp, image_indices
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats2, Floats3, Floats4, Longs1, Longs2, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, REALS, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, stop_flag

_MOST_SAMPLES = 256


@dataclass(frozen=True, kw_only=True)
class DeformParams:
    spatial_scale: Annotated[float, Float32("Multiplies the coordinates of rois into pixels of data.", offset=0)]
    output_dim: Annotated[int, Int32("Channels of the output.", offset=4, minimum=1)]
    group_size: Annotated[int, Int32("The side of the grid of planes for each output channel.", offset=8, minimum=1)]
    pooled_size: Annotated[int, Int32("The side of the output grid.", offset=12, minimum=1)]
    part_size: Annotated[int, Int32("The side of the grid of offsets; 0 takes pooled_size.", offset=16, minimum=0)] = 0
    sample_per_part: Annotated[
        int, Int32("Samples along each side of a bin.", offset=20, minimum=1, maximum=_MOST_SAMPLES)
    ] = 1
    trans_std: Annotated[float, Float32("Multiplies trans into fractions of a region's size.", offset=24)] = 0.0
    no_trans: Annotated[bool, Bool("Move no cell, and ignore trans.", offset=28)] = False


class DeformPsRoiPooling(PoolingOp[DeformParams]):
    name = "deform_psroipooling"
    number = 48
    summary = "Averages shifted, position-sensitive bins of each region, as MXNet's DeformablePSROIPooling does."
    inputs = (
        Input("data", REALS, "Feature maps [N, output_dim * group_size * group_size, H, W]."),
        Input("rois", REALS, "[R, 5] rows of (image, x1, y1, x2, y2)."),
        Input("trans", REALS, "[R, 2K, part_size, part_size]: x, then y offsets for each of K classes.", optional=True),
    )
    outputs = (Output("output", "FP32 [R, output_dim, pooled_size, pooled_size]."),)
    layout = ParamLayout(DeformParams, struct_size=32)
    notes = (
        "trans is required unless no_trans is set, and K must divide output_dim.",
        "Corners are rounded to whole numbers before they are scaled, halves away from zero.",
        "A sample more than half a pixel beyond the outer pixel centres is left out; a cell with no samples is 0.",
        f"A sample_per_part above {_MOST_SAMPLES} is refused.",
    )
    differences = ("A part_size of 0 means pooled_size; the vendor's library then moves every cell by one offset.",)

    def inputs_for(self, count: int, params: DeformParams) -> Sequence[Input]:
        if count == 2 and not params.no_trans:
            raise Cause.BAD_REQUEST.error("takes 3 inputs (data, rois, trans) unless no_trans is set, but 2 came")
        return super().inputs_for(count, params)

    def reshape(self, shapes: Sequence[Shape], params: DeformParams) -> list[Shape]:
        data, rois = shapes[:2]
        require_shape("data", data, "N", params.output_dim * params.group_size**2, "H", "W")
        require_shape("rois", rois, "R", 5)
        if not params.no_trans:
            trans, parts = shapes[2], params.part_size or params.pooled_size
            require_shape("trans", trans, rois[0], "2K", parts, parts)
            classes, odd = divmod(trans[1], 2)
            if odd or classes == 0 or params.output_dim % classes:
                raise Cause.BAD_SHAPE.error(
                    f"input trans must have 2K channels for a K that divides output_dim, {params.output_dim}, "
                    f"but {trans[1]} came"
                )
        return [(rois[0], params.output_dim, params.pooled_size, params.pooled_size)]

    def compute(self, inputs: Sequence[Array], params: DeformParams) -> list[Array]:
        data, rois = inputs[:2]
        images = image_indices(rois[:, 0], data)
        side, samples = params.pooled_size, params.sample_per_part
        out = new_output((len(rois), params.output_dim, side, side))
        if out.size == 0 or data.size == 0:
            out.fill(0)
            return [out]

        corners, scale = round_away(rois[:, 1:]), np.float32(params.spatial_scale)
        low, high = corners[:, :2], corners[:, 2:]
        boxes = np.hstack([low * scale - np.float32(0.5), np.maximum((high + 1 - low) * scale, np.float32(0.1))])
        trans = np.zeros((len(rois), 2, 1, 1), FP32) if params.no_trans else inputs[2]
        trans_std = 0.0 if params.no_trans else params.trans_std
        part_count = trans.shape[2]
        parts = (np.arange(side, dtype=FP32) / np.float32(side) * np.float32(part_count)).astype(np.int64)
        grid = np.minimum(parts, part_count - 1), params.group_size, samples
        planes, flag = data.reshape(*data.shape[:2], -1), stop_flag()

        def pool_cells(first: int, last: int) -> None:
            columns = np.empty((_MOST_SAMPLES, 2), np.int64), np.empty((_MOST_SAMPLES, 2), FP32)
            _pool_cells(planes, data.shape[3], images, boxes, trans, trans_std, *grid, *columns, first, last, flag, out)

        spread(out[0].size, len(rois) * (15 + 2 * samples**2), pool_cells)
        return [out]


@kernel
def _pool_cells(
    data: Floats3,
    width: int,
    images: Longs1,
    boxes: Floats2,
    trans: Floats4,
    trans_std: Single,
    parts: Longs1,
    group_size: int,
    samples: int,
    columns: Out[Longs2],
    shares: Out[Floats2],
    first: int,
    last: int,
    flag: Bytes1,
    out: Out[Floats4],
) -> None:
    """Takes one cell of one channel through all the regions, since they read the same plane.

    `boxes` has rows of (left, top, width, height). `columns` and `shares` are room for one cell's taps along x.
    """
    regions, channels, side, _ = out.shape
    height, class_size = data.shape[2] // width, channels // (trans.shape[1] // 2)
    spacing = 1 / (side * samples)
    for item in range(first, last):
        channel, cell = divmod(item, side * side)
        row, column = divmod(cell, side)
        source = (channel * group_size + row * group_size // side) * group_size + column * group_size // side
        offsets = trans[:, channel // class_size * 2 :, parts[row], parts[column]]
        for region in range(regions):
            if stopped(flag):
                return
            box_width, box_height = boxes[region, 2], boxes[region, 3]
            left = boxes[region, 0] + offsets[region, 0] * trans_std * box_width
            top = boxes[region, 1] + offsets[region, 1] * trans_std * box_height
            across = down = 0
            for number in range(column * samples, (column + 1) * samples):
                x = _position(left, box_width * spacing, number)
                if -0.5 <= x <= width - 0.5:
                    columns[across, 0], columns[across, 1], shares[across, 0], shares[across, 1] = _taps(x, width)
                    across += 1
            plane, total = data[np.uint64(images[region]), np.uint64(source)], np.float32(0)
            for number in range(row * samples, (row + 1) * samples):
                y = _position(top, box_height * spacing, number)
                if -0.5 <= y <= height - 0.5:
                    low, high, low_share, high_share = _taps(y, height)
                    above, below = _sum_rows(plane, low * width, high * width, columns[:across], shares)
                    total += low_share * above + high_share * below
                    down += 1
            out[region, channel, row, column] = total / np.float32(max(down * across, 1))


@routine
def _position(start: Single, step: float, number: int) -> Single:
    """Rounded only once: whole corners often put a sample exactly on the border, and an error would drop it."""
    return np.float32(start + number * step)


@routine
def _taps(position: Single, length: int) -> tuple[int, int, Single, Single]:
    """A sample that lies on a pixel does not read the next one, where a NaN would survive a weight of zero."""
    low, high, low_share, high_share = clamped_taps(position, length)
    return low, high if high_share > 0 else low, low_share, high_share


@routine
def _sum_rows(plane: Array, upper: int, lower: int, columns: Array, shares: Array) -> tuple[Single, Single]:
    above = below = np.float32(0)
    for sample in range(len(columns)):
        for side in range(2):
            above += shares[sample, side] * plane[np.uint64(upper + columns[sample, side])]
            below += shares[sample, side] * plane[np.uint64(lower + columns[sample, side])]
    return above, below
