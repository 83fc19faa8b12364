"""Position-sensitive pooling in which each cell is moved by a learned offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.bmcpu.regions.planar import PLANES_AT_ONCE, Bin, pool_cell
from tensorpier_server.ops.bmcpu.regions.pooling import PoolingOp, image_indices
from tensorpier_server.ops.bmcpu.regions.taps import sample_evenly
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Floats2, Floats3, Floats4, Longs1, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FP32, REALS, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output, stop_flag


@dataclass(frozen=True, kw_only=True)
class DeformParams:
    spatial_scale: Annotated[float, Float32("Multiplies the coordinates of rois into pixels of data.", offset=0)]
    output_dim: Annotated[int, Int32("Channels of the output.", offset=4, minimum=1)]
    group_size: Annotated[int, Int32("The side of the grid of planes for each output channel.", offset=8, minimum=1)]
    pooled_size: Annotated[int, Int32("The side of the output grid.", offset=12, minimum=1)]
    part_size: Annotated[int, Int32("The side of the grid of offsets; 0 takes pooled_size.", offset=16, minimum=0)] = 0
    sample_per_part: Annotated[int, Int32("Samples along each side of a bin.", offset=20, minimum=1)] = 1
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
        "Time follows the pixels that a region covers, however large sample_per_part is.",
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
        part_count, classes = trans.shape[2], trans.shape[1] // 2
        parts = (np.arange(side, dtype=FP32) / np.float32(side) * np.float32(part_count)).astype(np.int64)
        groups = np.arange(side) * params.group_size // side
        planes, flag = data.reshape(*data.shape[:2], -1), stop_flag()

        def pool_classes(first: int, last: int) -> None:
            down, across = (_room_for_a_bin(samples, length) for length in data.shape[2:])
            grid = parts.clip(0, part_count - 1), groups, params.group_size, samples
            _pool(planes, data.shape[3], images, boxes, trans, trans_std, *grid, *down, *across, first, last, flag, out)

        spread(classes * len(rois), side**2 * (60 + 10 * params.output_dim / classes), pool_classes)
        return [out]


def _room_for_a_bin(samples: int, length: int) -> Bin:
    taps = min(2 * samples, length)
    return np.empty(taps, np.int64), np.empty(taps, FP32)


@kernel
def _pool(
    data: Floats3,
    width: int,
    images: Longs1,
    boxes: Floats2,
    trans: Floats4,
    trans_std: Single,
    parts: Longs1,
    groups: Longs1,
    group_size: int,
    samples: int,
    row_pixels: Out[Longs1],
    row_weights: Out[Floats1],
    column_pixels: Out[Longs1],
    column_weights: Out[Floats1],
    first: int,
    last: int,
    flag: Bytes1,
    out: Out[Floats4],
) -> None:
    """Goes through the regions for one class after another, so that the class's planes stay in the cache."""
    regions, channels, side, _ = out.shape
    height, step = data.shape[2] // width, group_size * group_size
    class_size = channels // (trans.shape[1] // 2)
    for item in range(first, last):
        kind, region = divmod(item, regions)
        planes, end = data[images[region]], (kind + 1) * class_size
        left, top, box_width, box_height = boxes[region, 0], boxes[region, 1], boxes[region, 2], boxes[region, 3]
        for row in range(side):
            for column in range(side):
                if stopped(flag):
                    return
                x_shift = trans[region, 2 * kind, parts[row], parts[column]] * trans_std
                y_shift = trans[region, 2 * kind + 1, parts[row], parts[column]] * trans_std
                down, y_gain = _bin(top, box_height, y_shift, row, side, samples, height, row_pixels, row_weights)
                across, x_gain = _bin(
                    left, box_width, x_shift, column, side, samples, width, column_pixels, column_weights
                )
                for channel in range(end - class_size, end, PLANES_AT_ONCE):
                    plane = channel * step + groups[row] * group_size + groups[column]
                    count = min(end - channel, PLANES_AT_ONCE)
                    cells = pool_cell(planes, plane, step, count, width, down, across, False)
                    for offset in range(count):
                        out[region, channel + offset, row, column] = cells[offset] * y_gain * x_gain


@routine
def _bin(
    start: Single,
    extent: Single,
    shift: Single,
    number: int,
    bins: int,
    samples: int,
    length: int,
    pixels: Array,
    weights: Array,
) -> tuple[Bin, Single]:
    """Its taps, and the factor that makes up for the samples that were left out."""
    # Whole corners often put a sample exactly on the border, where float32's errors would drop it.
    size = np.float64(extent) / bins
    count, kept = sample_evenly(
        start + shift * extent + number * size, size, samples, 0.0, 0.5, length, pixels, weights
    )
    return (pixels[:count], weights[:count]), np.float32(samples) / np.float32(max(kept, 1))
