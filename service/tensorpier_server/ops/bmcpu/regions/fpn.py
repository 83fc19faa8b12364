"""Ops that assign regions to the levels of a feature pyramid by their size."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.regions.pooling import image_indices, indexed
from tensorpier_server.ops.bmcpu.regions.roi_align import (
    SAMPLING_NOTES,
    PytorchRoiAlignParams,
    average_bins,
    require_roi_rows,
)
from tensorpier_server.ops.checks import require_int32_positions, require_shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, INT32, REALS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Float32, Int32
from tensorpier_server.ops.params import Nested, ParamLayout
from tensorpier_server.ops.run_context import new_output

_MOST_LEVELS = 32
_MAPS = 4

_ROIS = Input("rois", REALS, "[R, 5] rows of (image, x1, y1, x2, y2), or [R, 4] on image 0.")
_RESTORE = Output("restore", "INT32 [R]: where each region went, counting through the levels from the lowest.")
_LEVEL_NOTES = (
    "A region's level is floor(roi_canonical_level + log2(sqrt(area) / roi_canonical_scale + 1e-6)), within the range.",
    "Within a level, regions keep their order.",
    "A region of negative area is refused, and one whose area is NaN goes to the lowest level.",
)


@dataclass(frozen=True, kw_only=True)
class LevelParams:
    roi_canonical_scale: Annotated[
        int, Int32("The side of the smallest square on the canonical level.", offset=0, minimum=1)
    ] = 224
    roi_canonical_level: Annotated[int, Int32("The level of a region of the canonical scale.", offset=4)] = 4
    roi_max_level: Annotated[int, Int32("The highest level.", offset=8)] = 5
    roi_min_level: Annotated[int, Int32("The lowest level.", offset=12)] = 2
    legacy_plus_one: Annotated[bool, Bool("Add 1 to widths and heights when choosing a level.", offset=16)] = True

    @property
    def levels(self) -> range:
        return range(self.roi_min_level, self.roi_max_level + 1)

    def require_levels(self, most: int, prefix: str = "") -> None:
        if not 1 <= len(self.levels) <= most:
            raise Cause.BAD_REQUEST.error(
                f"params {prefix}roi_min_level and {prefix}roi_max_level must span 1 to {most} levels, "
                f"but {self.roi_min_level} and {self.roi_max_level} came"
            )


@dataclass(frozen=True, kw_only=True)
class DistributeParams(LevelParams):
    def __post_init__(self) -> None:
        self.require_levels(_MOST_LEVELS)


@dataclass(frozen=True, kw_only=True)
class MapParams(PytorchRoiAlignParams):
    # Without `field`, the base's default would be inherited.
    spatial_scale: Annotated[float, Float32("Multiplies coordinates into pixels of this map.", offset=8)] = field()


@dataclass(frozen=True, kw_only=True)
class DistributeAndAlignParams:
    dfp: Annotated[LevelParams, Nested(LevelParams, offset=0)]
    ra: Annotated[tuple[MapParams, ...], Nested(MapParams, offset=20, count=_MAPS, stride=20)]

    def __post_init__(self) -> None:
        self.dfp.require_levels(_MAPS, "dfp.")
        if len({each.grid for each in self.ra}) > 1:
            grids = ", ".join(f"{each.pooled_height} x {each.pooled_width}" for each in self.ra)
            raise Cause.BAD_REQUEST.error(f"params ra.0 to ra.3 must have one pooled size, but {grids} came")


class DistributeFpnProposals(OpDefinition[DistributeParams]):
    name = "distribute_fpn_proposals"
    number = 36
    summary = "Sorts regions into the levels of a feature pyramid by size, as Caffe2's DistributeFpnProposals does."
    inputs = (_ROIS,)
    outputs = (
        Output("rois_fpn", "FP32 [regions, 5] for each level, named after it: rois_fpn2, rois_fpn3.", repeated=True),
        _RESTORE,
    )
    layout = ParamLayout(DistributeParams, struct_size=20)
    sized_by_data = True
    notes = (*_LEVEL_NOTES, f"More than {_MOST_LEVELS} levels are refused.")
    differences = ("The op runs; in the vendor's library it aborts.",)

    def output_names(self, input_count: int, params: DistributeParams) -> list[str]:
        return [*(f"rois_fpn{level}" for level in params.levels), _RESTORE.name]

    def reshape(self, shapes: Sequence[Shape], params: DistributeParams) -> list[Shape]:
        count = _roi_count(shapes[0])
        return [*((count, 5) for _ in params.levels), (count,)]

    def dtype(self, dtypes: Sequence[DType], params: DistributeParams) -> list[DType]:
        return [*(FP32 for _ in params.levels), INT32]

    def compute(self, inputs: Sequence[Array], params: DistributeParams) -> list[Array]:
        rois, spans, restore = _distribute(inputs[0], params)
        levels = [new_output(rois[span].shape) for span in spans]
        for level, span in zip(levels, spans, strict=True):
            level[...] = rois[span]
        return [*levels, restore]


class DistributeFpnProposalsRoiAlignConcat(OpDefinition[DistributeAndAlignParams]):
    name = "distribute_fpn_proposals_roi_align_concat"
    number = 37
    summary = "Pools each region from its level's map, as Caffe2's DistributeFpnProposals, RoIAlign and Concat do."
    inputs = (
        _ROIS,
        *(
            Input(f"map{at}", REALS, f"[N, C, H{at}, W{at}] for level roi_min_level + {at}, pooled as ra.{at} says.")
            for at in range(_MAPS)
        ),
    )
    outputs = (Output("features", "FP32 [R, C, pooled_height, pooled_width], the lowest level first."), _RESTORE)
    layout = ParamLayout(DistributeAndAlignParams, struct_size=100)
    notes = (
        *_LEVEL_NOTES,
        "There are at most four levels. With fewer, the last maps and their params are checked but not used.",
        *SAMPLING_NOTES,
    )
    differences = (
        "A region grows to one pixel a side when align is false; the vendor's library does that when it is true.",
        "Pooled sizes that differ are refused; the vendor's library reports those of ra.0 and computes those of ra.3.",
    )

    def reshape(self, shapes: Sequence[Shape], params: DistributeAndAlignParams) -> list[Shape]:
        rois, *maps = shapes
        count = _roi_count(rois)
        require_shape("map0", maps[0], "N", "C", "H", "W")
        for at in range(1, _MAPS):
            require_shape(f"map{at}", maps[at], *maps[0][:2], "H", "W")
        return [(count, maps[0][1], *params.ra[0].grid), (count,)]

    def dtype(self, dtypes: Sequence[DType], params: DistributeAndAlignParams) -> list[DType]:
        return [FP32, INT32]

    def compute(self, inputs: Sequence[Array], params: DistributeAndAlignParams) -> list[Array]:
        rois, spans, restore = _distribute(inputs[0], params.dfp)
        maps = inputs[1:]
        images = image_indices(rois[:, 0], maps[0])
        features = new_output((len(rois), maps[0].shape[1], *params.ra[0].grid))
        for span, data, level in zip(spans, maps, params.ra, strict=False):
            low, high, scale = rois[span, 1:3], rois[span, 3:], np.float32(level.spatial_scale)
            origins, extents = low * scale - np.float32(0.5 * level.align), (high - low) * scale
            average_bins(data, images[span], origins, extents, level.sampling_ratio, level.align, features[span])
        return [features, restore]


class _Distribution(NamedTuple):
    """The regions [R, 5] from the lowest level up, the span of each level in them, and where each region went."""

    rois: Array
    spans: list[slice]
    restore: Array


def _roi_count(shape: Shape) -> int:
    require_roi_rows(shape)
    require_int32_positions("rois", shape[0])
    return shape[0]


def _distribute(given: Array, params: LevelParams) -> _Distribution:
    rois = indexed(given)
    _, x1, y1, x2, y2 = rois.T
    areas = np.multiply(x2 - x1 + params.legacy_plus_one, y2 - y1 + params.legacy_plus_one, dtype=np.float64)
    if (negative := areas < 0).any():
        row = negative.argmax()
        raise Cause.BAD_REQUEST.error(f"input rois must have areas of 0 or more, but row {row} has {areas[row]:g}")
    above_lowest = np.log2(np.sqrt(areas) / params.roi_canonical_scale + 1e-6)
    above_lowest += params.roi_canonical_level - params.roi_min_level
    levels = np.minimum(np.fmax(above_lowest, 0), len(params.levels) - 1).astype(np.uint8)

    order = levels.argsort(kind="stable")
    restore = new_output(order.shape, INT32)
    restore[order] = np.arange(len(order), dtype=INT32)
    ends = np.bincount(levels, minlength=len(params.levels)).cumsum().tolist()
    return _Distribution(rois.take(order, axis=0), [slice(*span) for span in pairwise([0, *ends])], restore)
