"""Ops that write updates into a tensor by index."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.data_types import DataType, kind_of
from tensorpier_server.ops.bmcpu.indexing.base import (
    INDEX_RULE,
    MAX_RANK,
    UNCHECKED_INDICES,
    IndexingOp,
    require_coordinates,
    require_rank,
)
from tensorpier_server.ops.bmcpu.indexing.positions import axis_positions, tuple_positions
from tensorpier_server.ops.bmcpu.indexing.updates import Combine, converted, require_combinable, scatter
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.operands import FIXED_WIDTH, INTEGERS, NUMBERS, DType, Input, Output
from tensorpier_server.ops.param_types import Choice, Flag, Int32, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import MAX_OUTPUT_ELEMENTS, new_output, require_output_size

_RULES = (
    INDEX_RULE,
    "Updates are applied one after another, in the output's datatype, and integers wrap around.",
    "Updates of another type are converted: floats or INT64 to floats, and integers to integers. "
    "Other pairs of types are refused, and so is a number that does not fit.",
)
_ADDS_BITS = "We add INT32 data as integers; the vendor's library adds its bits as if they were floats."


class IndexMode(IntEnum):
    INTEGER = 1


@dataclass(frozen=True, kw_only=True)
class IndexPutParams:
    mode: Annotated[int, Choice("The kind of indices; there is only one.", offset=0, among=IndexMode)] = 1
    accumulate: Annotated[bool, Flag("Add the values; otherwise assign them, and the last wins.", offset=4)] = False

    @property
    def combine(self) -> Combine:
        return Combine.ADD if self.accumulate else Combine.ASSIGN


class IndexPut(IndexingOp[IndexPutParams]):
    name = "index_put"
    number = 26
    summary = "Assigns or adds to rows of a copy of data, as Tensor.index_put does with one index tensor."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8; floats or integers, to accumulate."),
        Input("indices", INTEGERS, "[K] positions on the first axis."),
        Input("values", FIXED_WIDTH, "Of shape [K] + data.shape[1:], or one that broadcasts to it."),
    )
    outputs = (Output("output", "The datatype and shape of data."),)
    layout = ParamLayout(IndexPutParams, struct_size=8)
    notes = (*_RULES, f"Once broadcast, values may have at most {MAX_OUTPUT_ELEMENTS} elements.")
    differences = (UNCHECKED_INDICES, _ADDS_BITS, "We broadcast values; the vendor's library reads past their end.")

    def output_shapes(self, shapes: Sequence[Shape], params: IndexPutParams) -> list[Shape]:
        data, indices, values = shapes
        require_rank("input data", data, 1)
        require_shape("indices", indices, "K")
        due = indices + data[1:]
        if len(values) > len(due) or any(
            size not in (1, full) for size, full in zip(reversed(values), reversed(due), strict=False)
        ):
            raise Cause.BAD_SHAPE.error(f"input values must broadcast to shape {list(due)}, but {list(values)} came")
        return [data]

    def dtype(self, dtypes: Sequence[DType], params: IndexPutParams) -> list[DType]:
        data, _, values = dtypes
        require_combinable("values", values, data, params.combine)
        return [data]

    def compute(self, inputs: Sequence[Array], params: IndexPutParams) -> list[Array]:
        data, indices, values = inputs
        shape = indices.shape + data.shape[1:]
        require_output_size("input values, once broadcast,", shape)
        positions = axis_positions("indices", indices, len(data))
        updates = np.broadcast_to(converted("values", values, data.dtype), shape)
        return [scatter(data, 1, positions, updates, params.combine, new_output(data.shape, data.dtype))]


@dataclass(frozen=True, kw_only=True)
class ScatterNdParams:
    dim: Annotated[int, Int32("The rank of the output.", offset=0, minimum=1, maximum=MAX_RANK)]
    shape: Annotated[
        tuple[int, ...], ListOf("The output's shape, in the first dim entries.", offset=4, count=MAX_RANK, entry=Int32)
    ]

    def __post_init__(self) -> None:
        if min(self.sizes) < 0:
            raise Cause.BAD_REQUEST.error(f"param shape must hold no negative size, but {list(self.sizes)} came")

    @property
    def sizes(self) -> Shape:
        return self.shape[: self.dim]


class ScatterNd(IndexingOp[ScatterNdParams]):
    name = "scatter_nd"
    number = 27
    summary = "Adds updates at tuples of coordinates, to zeros as tf.scatter_nd does, or to a given tensor."
    inputs = (
        Input("indices", INTEGERS, "[..., K] coordinates on the first K axes. Shape [n] is read as [n, 1]."),
        Input("updates", NUMBERS, "Of shape indices.shape[:-1] + shape[K:]."),
        Input(
            "target", NUMBERS, "At rank 1, the output's sizes, to start from zeros. Otherwise, the tensor to add to."
        ),
    )
    outputs = (
        Output("output", "Of the shape in the params. It has the datatype of a float target, or else that of updates."),
    )
    layout = ParamLayout(ScatterNdParams, struct_size=36)
    notes = (*_RULES, "An output of rank 1 always starts from zeros. To assign, use tensor_scatter_op.")
    differences = (
        UNCHECKED_INDICES,
        _ADDS_BITS,
        "We take tuples of 8 coordinates, on which the vendor's library aborts.",
        "We refuse a target that disagrees with the params; the vendor's library does not compare them.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: ScatterNdParams) -> list[Shape]:
        indices, updates, target = shapes
        require_rank("input indices", indices, 1)
        _require_updates(_tuples_shape(indices), updates, params.sizes)
        require_rank("input target", target, 1)
        require_shape("target", target, *((params.dim,) if len(target) == 1 else params.sizes))
        return [params.sizes]

    def dtype(self, dtypes: Sequence[DType], params: ScatterNdParams) -> list[DType]:
        _, updates, target = dtypes
        # Its type alone cannot tell whether an integer target holds sizes or data.
        if target.kind in "iu":
            return [updates]
        require_combinable("updates", updates, target, Combine.ADD)
        return [target]

    def exact_shapes(self, inputs: Sequence[Array], params: ScatterNdParams) -> list[Shape] | None:
        shapes = super().exact_shapes(inputs, params)
        _, updates, target = inputs
        if target.ndim > 1:
            require_combinable("updates", updates.dtype, target.dtype, Combine.ADD)
        elif target.dtype.kind not in "iu":
            raise Cause.BAD_DTYPE.error(
                f"input target of rank 1 must hold integer sizes, but {ElementType.of(target.dtype).name} came"
            )
        elif (sizes := target.tolist()) != list(params.sizes):
            raise Cause.BAD_SHAPE.error(
                f"input target must hold {list(params.sizes)}, as param shape does, but {sizes} came"
            )
        return shapes

    def compute(self, inputs: Sequence[Array], params: ScatterNdParams) -> list[Array]:
        indices, updates, target = inputs
        [dtype] = self.dtype([array.dtype for array in inputs], params)
        data = None if target.ndim == 1 else converted("target", target, dtype)
        tuples = indices.reshape(_tuples_shape(indices.shape))
        return [_scatter_tuples(data, tuples, updates, Combine.ADD, new_output(params.sizes, dtype))]


@dataclass(frozen=True, kw_only=True)
class TensorScatterParams:
    input_dtype: Annotated[
        DataType | None,
        Choice(
            "If given, data must hold floats (float32) or integers (int32).",
            offset=0,
            among=DataType,
            only=(DataType.FLOAT32, DataType.INT32),
        ),
    ] = None
    scatter_op: Annotated[
        Combine, Choice("What to make of the old value and the update, in that order.", offset=4, among=Combine)
    ] = Combine.ASSIGN


class TensorScatterOp(IndexingOp[TensorScatterParams]):
    name = "tensor_scatter_op"
    number = 56
    summary = "Combines updates into a copy of data, as ONNX ScatterND and the tf.tensor_scatter_nd ops do."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8; floats or integers, for all but assign."),
        Input("indices", INTEGERS, "[..., K], of rank 2 or more: coordinates on the first K axes of data."),
        Input("updates", FIXED_WIDTH, "Of shape indices.shape[:-1] + data.shape[K:]."),
    )
    outputs = (Output("output", "The datatype and shape of data."),)
    layout = ParamLayout(TensorScatterParams, struct_size=8)
    notes = (*_RULES, "A maximum or minimum is NaN if either value is.")
    differences = (
        UNCHECKED_INDICES,
        "We store the plain maximum or minimum; the vendor's library adds the old value to it.",
        "We take every valid shape of updates; the vendor's library aborts on many where K is below the rank of data.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: TensorScatterParams) -> list[Shape]:
        data, indices, updates = shapes
        require_rank("input data", data, 1)
        require_rank("input indices", indices, 2)
        _require_updates(indices, updates, data)
        return [data]

    def dtype(self, dtypes: Sequence[DType], params: TensorScatterParams) -> list[DType]:
        data, _, updates = dtypes
        if params.input_dtype not in (None, kind_of(data)):
            raise Cause.BAD_DTYPE.error(
                f"param input_dtype must agree with input data, which holds {ElementType.of(data).name}"
            )
        require_combinable("updates", updates, data, params.scatter_op)
        return [data]

    def compute(self, inputs: Sequence[Array], params: TensorScatterParams) -> list[Array]:
        data, indices, updates = inputs
        return [_scatter_tuples(data, indices, updates, params.scatter_op, new_output(data.shape, data.dtype))]


def _tuples_shape(indices: Shape) -> Shape:
    return (*indices, 1) if len(indices) == 1 else indices


def _require_updates(indices: Shape, updates: Shape, output: Shape) -> None:
    require_coordinates("last", indices[-1], output)
    require_shape("updates", updates, *indices[:-1], *output[indices[-1] :])


def _scatter_tuples(data: Array | None, tuples: Array, updates: Array, combine: Combine, output: Array) -> Array:
    axes = tuples.shape[-1]
    positions = tuple_positions(tuples, output.shape[:axes])
    rows = converted("updates", updates, output.dtype).reshape(len(positions), *output.shape[axes:])
    return scatter(data, axes, positions, rows, combine, output)
