"""Ops that pool regions of a feature map to a fixed size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.roi_align import roi_align
from tensorpier_server.ops.bmcpu.maths.roi_bins import Bins
from tensorpier_server.ops.checks import checked_indices, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import NUMBERS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import ParamLayout


@dataclass(frozen=True, kw_only=True)
class PytorchRoiAlignParams:
    pooled_height: Annotated[int, Int32("Rows of the output grid.", offset=0, minimum=1)]
    pooled_width: Annotated[int, Int32("Columns of the output grid.", offset=4, minimum=1)]
    spatial_scale: Annotated[float, Float32("Multiplies the coordinates of rois into pixels of data.", offset=8)] = 1.0
    sampling_ratio: Annotated[
        int, Int32("Samples along each side of a bin; 0 or less takes the bin's size, rounded up.", offset=12)
    ] = -1
    align: Annotated[
        bool, Bool("Shift by half a pixel and allow regions under one pixel: torchvision's aligned.", offset=16)
    ] = False


class PytorchRoiAlign(OpDefinition[PytorchRoiAlignParams]):
    name = "pytorch_roi_align"
    number = 38
    summary = "Averages bilinear samples of each region over a grid of bins, as torchvision's roi_align does."
    inputs = (
        Input("data", NUMBERS, "Floats [N, C, H, W]."),
        Input("rois", NUMBERS, "Floats [R, 5]: rows of (image, x1, y1, x2, y2)."),
    )
    outputs = (Output("output", "FP32 [R, C, pooled_height, pooled_width]."),)
    layout = ParamLayout(PytorchRoiAlignParams, struct_size=20)

    def reshape(self, shapes: Sequence[Shape], params: PytorchRoiAlignParams) -> list[Shape]:
        data, rois = shapes
        require_shape("data", data, "N", "C", "H", "W")
        require_shape("rois", rois, "R", 5)
        return [(rois[0], data[1], params.pooled_height, params.pooled_width)]

    def dtype(self, dtypes: Sequence[DType], params: PytorchRoiAlignParams) -> list[DType]:
        return [np.dtype(np.float32)]

    def compute(self, inputs: Sequence[Array], params: PytorchRoiAlignParams) -> list[Array]:
        data, rois = inputs[0], np.asarray(inputs[1], np.float32)
        images = checked_indices("the image indices of input rois", np.trunc(rois[:, 0]), range(len(data)))
        x1, y1, x2, y2 = rois[:, 1:].T * np.float32(params.spatial_scale) - np.float32(0.5 if params.align else 0)
        height, width = y2 - y1, x2 - x1
        if not params.align:
            height, width = np.maximum(height, 1), np.maximum(width, 1)
        rows = Bins.dividing(y1, height, params.pooled_height, params.sampling_ratio, pixels=data.shape[2])
        columns = Bins.dividing(x1, width, params.pooled_width, params.sampling_ratio, pixels=data.shape[3])
        return [roi_align(data, images, rows, columns)]
