"""The maximum of each bin of each region."""

from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.bmcpu.regions.pooling import DATA, GRID_LIMIT, GridParams, PoolingOp, image_indices, pool
from tensorpier_server.ops.bmcpu.regions.taps import COVERED, Axis
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.operands import REALS, Input, Output
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


class RoiPooling(PoolingOp[GridParams]):
    name = "roi_pooling"
    number = 4
    summary = "Takes the maximum of each region over a grid of bins, as Caffe's ROIPooling does."
    inputs = (DATA, Input("rois", REALS, "[R, 5] or [R, 5, 1, 1] rows of (image, x1, y1, x2, y2)."))
    outputs = (Output("output", "FP32 [R, C, pooled_height, pooled_width]."),)
    layout = ParamLayout(GridParams, struct_size=12)
    notes = (
        "Scaled corners are rounded to pixels, halves away from zero, and the region includes both.",
        "The maximum passes over NaN.",
        GRID_LIMIT,
    )
    differences = (
        "A bin that covers no pixel gives 0; the vendor's library gives the lowest float.",
        "reshape reports the pooled grid; the vendor's library reports the size of the map.",
        "Rois [R, 5] work and a bad image index is refused; the vendor's library reads outside the tensors.",
    )

    def reshape(self, shapes: Sequence[Shape], params: GridParams) -> list[Shape]:
        data, rois = shapes
        require_shape("data", data, "N", "C", "H", "W")
        require_shape("rois", rois, "R", 5, *((1, 1) if len(rois) > 2 else ()))
        return [(rois[0], data[1], *params.grid)]

    def compute(self, inputs: Sequence[Array], params: GridParams) -> list[Array]:
        data, rois = inputs[0], inputs[1].reshape(-1, 5)
        images = image_indices(rois[:, 0], data)
        out = new_output((len(rois), data.shape[1], *params.grid))
        x1, y1, x2, y2 = round_away(rois[:, 1:].T.copy() * np.float32(params.spatial_scale))
        rows = _axis(y1, y2, params.pooled_height, data.shape[2])
        columns = _axis(x1, x2, params.pooled_width, data.shape[3])
        pool(data, images, rows, columns, out)
        return [out]


def _axis(first: Array, last: Array, bins: int, length: int) -> Axis:
    return Axis(COVERED, first, np.maximum(last - first + 1, 1) / np.float32(bins), bins, length)
