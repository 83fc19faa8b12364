"""Ops that rank the values along an axis, as MXNet does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.data_types import DataType
from tensorpier_server.ops.bmcpu.numeric.lanes import (
    AXIS_SUMMARY,
    RANKED_INPUT,
    RANKING_NOTES,
    TIES_DIFFERENCE,
    lane_axis,
    rank_lanes,
)
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, INT32, DType, Output
from tensorpier_server.ops.param_types import Bool, Choice, Flag, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

_LONGEST_FP32_LANE = 2**24 + 1
_INDEX_TYPES: dict[IntEnum, DType] = {DataType.FP32: FP32, DataType.INT32: INT32, DataType.UINT32: np.dtype(np.uint32)}


def _require_fp32_positions(length: int) -> None:
    if length > _LONGEST_FP32_LANE:
        raise Cause.BAD_SHAPE.error(
            f"input x has {length} values to rank together, but FP32 positions can number only {_LONGEST_FP32_LANE}"
        )


@dataclass(frozen=True, kw_only=True)
class ArgsortParams:
    axis: Annotated[int, Int32(AXIS_SUMMARY, offset=0)] = -1
    is_ascend: Annotated[bool, Bool("List the smallest first; otherwise the largest.", offset=4)] = True


class Argsort(OpDefinition[ArgsortParams]):
    name = "argsort"
    number = 11
    summary = "The positions that would sort an axis, as MXNet's argsort gives."
    inputs = (RANKED_INPUT,)
    outputs = (Output("indices", "FP32 positions along the axis, in the shape of x."),)
    layout = ParamLayout(ArgsortParams, struct_size=8, zero_extends=True)
    notes = (
        *RANKING_NOTES,
        f"FP32 cannot number an axis longer than {_LONGEST_FP32_LANE}, so that is refused; sort_per_dim takes it.",
    )
    differences = (TIES_DIFFERENCE, "A negative axis counts from the end; the vendor's library reads out of bounds.")

    def reshape(self, shapes: Sequence[Shape], params: ArgsortParams) -> list[Shape]:
        [shape] = shapes
        _require_fp32_positions(shape[lane_axis(shape, params.axis)])
        return [shape]

    def dtype(self, dtypes: Sequence[DType], params: ArgsortParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: ArgsortParams) -> list[Array]:
        [x] = inputs
        indices = new_output(x.shape)
        rank_lanes(x, params.axis, {"indices": indices}, descending=not params.is_ascend)
        return [indices]


class Returned(IntEnum):
    INDICES = INDEX = 0
    VALUES = VALUE = 1
    BOTH = 2
    MASK = 3


@dataclass(frozen=True, kw_only=True)
class TopKMxParams:
    k: Annotated[int, Int32("How many to keep; 0 or less keeps the whole axis.", offset=0)] = 1
    axis: Annotated[int, Int32("The axis to rank along; the rank or more ranks all of x together.", offset=4)] = -1
    ret_type: Annotated[Returned, Choice("Which outputs to return.", offset=8, among=Returned)] = Returned.INDICES
    is_ascend: Annotated[bool, Flag("Keep the smallest; otherwise the largest.", offset=12)] = False
    dtype: Annotated[
        DataType, Choice("The datatype of the indices.", offset=16, among=DataType, only=tuple(_INDEX_TYPES))
    ] = DataType.FP32


class TopKMx(OpDefinition[TopKMxParams]):
    name = "topk_mx"
    number = 25
    summary = (
        "The k largest or smallest values along an axis, their positions or a mask of them, as MXNet's topk gives."
    )
    inputs = (RANKED_INPUT,)
    outputs = (
        Output("values", "The datatype and shape of x with k along the axis; [k] if x is flattened.", optional=True),
        Output("indices", "Positions in the datatype that dtype names, in the shape of values.", optional=True),
        Output("mask", "FP32, in the shape of x: 1 at the positions kept, 0 elsewhere.", optional=True),
    )
    layout = ParamLayout(TopKMxParams, struct_size=20, zero_extends=True)
    notes = (
        *RANKING_NOTES,
        "A negative axis counts from the end. One beyond the last stands for MXNet's axis=None, and flattens x.",
        "An empty axis is refused, as is a k above the size of the axis.",
        f"FP32 indices are refused for an axis longer than {_LONGEST_FP32_LANE}, which they cannot number.",
    )
    differences = (
        TIES_DIFFERENCE,
        "The dtype query gives the type that the indices have; the vendor's library always says FP32.",
    )

    def output_names(self, input_count: int, params: TopKMxParams) -> list[str]:
        return ["values", "indices"] if params.ret_type is Returned.BOTH else [params.ret_type.name.lower()]

    def reshape(self, shapes: Sequence[Shape], params: TopKMxParams) -> list[Shape]:
        shape, axis = _ranked_as(shapes[0], params.axis)
        names = self.output_names(1, params)
        if "indices" in names and params.dtype is DataType.FP32:
            _require_fp32_positions(shape[axis])
        kept = _kept_shape(shape, axis, params.k)
        return [shapes[0] if name == "mask" else kept for name in names]

    def dtype(self, dtypes: Sequence[DType], params: TopKMxParams) -> list[DType]:
        types = {"values": dtypes[0], "indices": _INDEX_TYPES[params.dtype], "mask": FP32}
        return [types[name] for name in self.output_names(1, params)]

    def compute(self, inputs: Sequence[Array], params: TopKMxParams) -> list[Array]:
        [x] = inputs
        outputs = list(map(new_output, self.reshape([x.shape], params), self.dtype([x.dtype], params)))
        shape, axis = _ranked_as(x.shape, params.axis)
        if params.ret_type is not Returned.MASK:
            named = dict(zip(self.output_names(1, params), outputs, strict=True))
            rank_lanes(x.reshape(shape), axis, named, descending=not params.is_ascend)
        elif x.size:
            indices, mask = np.empty(_kept_shape(shape, axis, params.k), INT32), outputs[0].reshape(shape)
            rank_lanes(x.reshape(shape), axis, {"indices": indices}, descending=not params.is_ascend)
            mask.fill(0)
            np.put_along_axis(mask, indices, 1, axis)
        return outputs


def _ranked_as(shape: Shape, axis: int) -> tuple[Shape, int]:
    if 0 < len(shape) <= axis:
        shape, axis = (math.prod(shape),), 0
    return shape, lane_axis(shape, axis)


def _kept_shape(shape: Shape, axis: int, k: int) -> Shape:
    length = shape[axis]
    if length == 0:
        raise Cause.BAD_SHAPE.error("input x must have values to rank, but the axis is empty")
    if k > length:
        raise Cause.BAD_REQUEST.error(
            f"param k must be at most {length}, the number of values of input x that rank together, but {k} came"
        )
    return (*shape[:axis], k if k > 0 else length, *shape[axis + 1 :])
