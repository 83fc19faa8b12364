"""Ops that average bilinear samples of each region over a grid of bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.regions.pooling import (
    DATA,
    GRID_LIMIT,
    GridParams,
    PoolingOp,
    image_indices,
    indexed,
    pool,
)
from tensorpier_server.ops.bmcpu.regions.taps import AVERAGED, Axis
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.operands import REALS, Input, Output
from tensorpier_server.ops.param_types import Bool, Flag, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

SAMPLING_NOTES = (
    "A sample more than one pixel beyond the outer pixel centres reads as 0 and still counts in its cell's mean.",
    "A cell costs no more than the pixels that it covers, however large sampling_ratio or the region is.",
    GRID_LIMIT,
)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(GridParams):
    sampling_ratio: Annotated[
        int, Int32("Samples along each side of a bin; 0 or less takes the bin's size, rounded up.", offset=12)
    ] = -1


@dataclass(frozen=True, kw_only=True)
class RoiAlignParams(SamplingParams):
    position_sensitive: Annotated[bool, Flag("Give each cell of the grid its own channels of data.", offset=16)] = False


@dataclass(frozen=True, kw_only=True)
class PytorchRoiAlignParams(SamplingParams):
    align: Annotated[
        bool, Bool("Shift by half a pixel and allow regions under one pixel: torchvision's aligned.", offset=16)
    ] = False


class RoiAlign(PoolingOp[RoiAlignParams]):
    name = "roialign"
    number = 5
    summary = "Averages bilinear samples of each region over a grid of bins, as MXNet's contrib.ROIAlign does."
    inputs = (
        DATA,
        Input("rois", REALS, "[R, 5] rows of (image, x1, y1, x2, y2), or [R, 4] on image 0; axes of 1 may follow."),
    )
    outputs = (
        Output("output", "FP32 [R, C, pooled_height, pooled_width]; position_sensitive divides C by the cells."),
    )
    layout = ParamLayout(RoiAlignParams, struct_size=20)
    notes = (
        "A region is at least one pixel high and wide, and is not shifted by half a pixel.",
        "With position_sensitive, cell (p, q) of channel c reads channel (c * pooled_height + p) * pooled_width + q.",
        *SAMPLING_NOTES,
    )
    differences = ("A region with a negative image index gives zeros; the vendor's library reads outside the tensor.",)

    def reshape(self, shapes: Sequence[Shape], params: RoiAlignParams) -> list[Shape]:
        data, rois = shapes
        require_shape("data", data, "N", "C", "H", "W")
        require_roi_rows(rois[:2] if set(rois[2:]) == {1} else rois)
        cells = params.pooled_height * params.pooled_width if params.position_sensitive else 1
        if data[1] % cells:
            raise Cause.BAD_SHAPE.error(
                f"with position_sensitive, input data must have a multiple of {cells} channels, but {data[1]} came"
            )
        return [(rois[0], data[1] // cells, *params.grid)]

    def compute(self, inputs: Sequence[Array], params: RoiAlignParams) -> list[Array]:
        data, rois = inputs[0], indexed(inputs[1].reshape(inputs[1].shape[:2]))
        blank = rois[:, 0] <= -1
        images = np.zeros(len(rois), np.intp)
        images[~blank] = image_indices(rois[~blank, 0], data)
        rois[blank] = np.nan
        out = new_output(self.reshape([data.shape, rois.shape], params)[0])
        corners = rois[:, 1:] * np.float32(params.spatial_scale)
        average_bins(data, images, corners[:, :2], corners[:, 2:] - corners[:, :2], params.sampling_ratio, False, out)
        return [out]


class PytorchRoiAlign(PoolingOp[PytorchRoiAlignParams]):
    name = "pytorch_roi_align"
    number = 38
    summary = "Averages bilinear samples of each region over a grid of bins, as torchvision's roi_align does."
    inputs = (DATA, Input("rois", REALS, "[R, 5] rows of (image, x1, y1, x2, y2)."))
    outputs = (Output("output", "FP32 [R, C, pooled_height, pooled_width]."),)
    layout = ParamLayout(PytorchRoiAlignParams, struct_size=20)
    notes = ("Without align, a region is at least one pixel high and wide.", *SAMPLING_NOTES)
    differences = (
        "With align and no sampling_ratio, an empty region gives zeros; the vendor's library gives NaN or crashes.",
        "A bin whose size is a whole number takes that many samples; the vendor's library can take one more.",
    )

    def reshape(self, shapes: Sequence[Shape], params: PytorchRoiAlignParams) -> list[Shape]:
        data, rois = shapes
        require_shape("data", data, "N", "C", "H", "W")
        require_shape("rois", rois, "R", 5)
        return [(rois[0], data[1], *params.grid)]

    def compute(self, inputs: Sequence[Array], params: PytorchRoiAlignParams) -> list[Array]:
        data, rois = inputs
        images = image_indices(rois[:, 0], data)
        out = new_output((len(rois), data.shape[1], *params.grid))
        corners = rois[:, 1:] * np.float32(params.spatial_scale) - np.float32(0.5 * params.align)
        extents = corners[:, 2:] - corners[:, :2]
        average_bins(data, images, corners[:, :2], extents, params.sampling_ratio, params.align, out)
        return [out]


def require_roi_rows(shape: Shape) -> None:
    if shape[1:] not in ((4,), (5,)):
        raise Cause.BAD_SHAPE.error(f"input rois must have shape [R, 5] or [R, 4], but {list(shape)} came")


def average_bins(
    data: Array, images: Array, origins: Array, extents: Array, sampling_ratio: int, aligned: bool, out: Array
) -> None:
    """`origins` and `extents` are float32 rows of (x, y), in pixels of `data`."""
    extents = extents if aligned else np.maximum(extents, 1)
    rows, columns = (
        Axis(AVERAGED, origins[:, at].copy(), extents[:, at] / np.float32(bins), bins, length, sampling_ratio)
        for at, bins, length in zip((1, 0), out.shape[2:], data.shape[2:], strict=True)
    )
    pool(data, images, rows, columns, out)
