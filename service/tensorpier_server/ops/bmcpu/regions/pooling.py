"""What the ops that cut regions into a grid of cells share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.regions.packed import FEWEST_CHANNELS, pool_packed, touched_pixels
from tensorpier_server.ops.bmcpu.regions.planar import pool_planes
from tensorpier_server.ops.bmcpu.regions.taps import COVERED, Axis
from tensorpier_server.ops.checks import checked_indices
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, REALS, DType, Input
from tensorpier_server.ops.param_types import Float32, Int32
from tensorpier_server.ops.params import P

# Taps take several times the memory of a grid that is one cell thick.
_LONGEST_GRID_SIDE = 1 << 20
_TAPS_PER_BATCH = 1 << 20

GRID_LIMIT = f"A grid of more than {_LONGEST_GRID_SIDE} rows or columns is refused."
DATA = Input("data", REALS, "Feature maps [N, C, H, W].")


@dataclass(frozen=True, kw_only=True)
class GridParams:
    pooled_height: Annotated[int, Int32("Rows of the output grid.", offset=0, minimum=1)]
    pooled_width: Annotated[int, Int32("Columns of the output grid.", offset=4, minimum=1)]
    spatial_scale: Annotated[float, Float32("Multiplies the coordinates of rois into pixels of data.", offset=8)] = 1.0

    @property
    def grid(self) -> tuple[int, int]:
        return self.pooled_height, self.pooled_width


class PoolingOp(OpDefinition[P]):
    def dtype(self, dtypes: Sequence[DType], params: P) -> list[DType]:
        return [FP32]


def image_indices(indices: Array, data: Array) -> Array:
    return checked_indices("the image indices of input rois", np.trunc(indices), range(len(data)))


def indexed(rois: Array) -> Array:
    """A copy of rois [R, 5], or of rois [R, 4] with image 0 in front."""
    return rois.copy() if rois.shape[1] == 5 else np.hstack([np.zeros((len(rois), 1), FP32), rois])


def pool(data: Array, images: Array, rows: Axis, columns: Axis, out: Array, fill: float = 0.0) -> None:
    """Writes each cell of out [R, C, rows, columns]: `fill` if it has no taps, else their sum, or COVERED's maximum."""
    if out.size == 0 or data.size == 0:
        out.fill(fill)
        return
    if max(rows.bins, columns.bins) > _LONGEST_GRID_SIDE:
        raise Cause.BAD_REQUEST.error(
            f"the grid may have {_LONGEST_GRID_SIDE} rows and columns, but {rows.bins} x {columns.bins} came"
        )
    largest = rows.rule == COVERED
    packable = data.shape[1] == out.shape[1] >= FEWEST_CHANNELS
    batch = max(1, _TAPS_PER_BATCH // max(rows.most_taps, columns.most_taps))
    for first in range(0, len(out), batch):
        some = slice(first, first + batch)
        down, across = rows.taps(some), columns.taps(some)
        reads = float(np.multiply(down.per_region(), across.per_region(), dtype=float).sum())
        # Packing a pixel costs about what reading it twice does.
        if packable and 2 * len(touched := touched_pixels(data, images[some], down, across)) < reads:
            pool_packed(data, touched, images[some], down, across, largest, fill, reads, out[some])
        else:
            pool_planes(data, images[some], down, across, largest, fill, reads, out[some])
