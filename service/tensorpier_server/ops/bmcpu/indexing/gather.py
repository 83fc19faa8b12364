"""Ops that copy slices by index, or by tuples of coordinates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.indexing.base import (
    INDEX_RULE,
    UNCHECKED_INDICES,
    IndexingOp,
    require_coordinates,
    require_rank,
)
from tensorpier_server.ops.bmcpu.indexing.positions import axis_positions, tuple_positions
from tensorpier_server.ops.bmcpu.indexing.slices import take
from tensorpier_server.ops.checks import resolve_axis
from tensorpier_server.ops.operands import ANY_TYPE, FIXED_WIDTH, INTEGERS, NUMBERS, Input, Output
from tensorpier_server.ops.param_types import Flag, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class GatherParams:
    axis: Annotated[int, Int32("The axis of data to index; a negative one counts from the end.", offset=0)] = 0


class Gather(IndexingOp[GatherParams]):
    name = "gather"
    number = 9
    summary = "Picks slices along an axis, as ONNX Gather and tf.gather do."
    inputs = (
        Input("data", ANY_TYPE, "Any datatype, of rank 1 to 8."),
        Input("indices", INTEGERS, "Positions along the axis, of rank 0 to 8."),
    )
    outputs = (Output("output", "The datatype and shape of data, with the shape of indices in place of the axis."),)
    layout = ParamLayout(GatherParams, struct_size=4)
    notes = (INDEX_RULE, "The output may have at most 8 dimensions.")
    differences = (
        UNCHECKED_INDICES,
        "Our values lie as the output's shape says; the vendor's library stores the axes of indices first.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: GatherParams) -> list[Shape]:
        data, indices = shapes
        axis = resolve_axis("data", data, params.axis)
        return [data[:axis] + indices + data[axis + 1 :]]

    def compute(self, inputs: Sequence[Array], params: GatherParams) -> list[Array]:
        data, indices = inputs
        [shape] = self.output_shapes([data.shape, indices.shape], params)
        axis = params.axis % data.ndim
        positions = axis_positions("indices", indices, data.shape[axis])
        if not data.dtype.hasobject:
            return [take(data, axis, axis + 1, positions, new_output(shape, data.dtype))]
        # numpy would walk the other axes, however long, to copy nothing.
        return [np.empty(shape, data.dtype) if 0 in shape else data.take(positions.ravel(), axis).reshape(shape)]


@dataclass(frozen=True, kw_only=True)
class GatherNdParams:
    indice_is_int: Annotated[bool, Flag("Ignored: the datatype of indices decides.", offset=0)] = False
    batch_dims: Annotated[int, Int32("Ignored.", offset=4)] = 0


class GatherNd(IndexingOp[GatherNdParams]):
    name = "gathernd"
    number = 12
    summary = "Picks slices by coordinates that run along the first axis of indices, as MXNet's gather_nd does."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8."),
        Input("indices", NUMBERS, "[M, ...], of rank 2 or more: entry m holds the coordinates on axis m of data."),
    )
    outputs = (Output("output", "The datatype of data, in the shape indices.shape[1:] + data.shape[M:]."),)
    layout = ParamLayout(GatherNdParams, struct_size=8)
    notes = (INDEX_RULE, "A float index is first truncated toward zero. NaN and the infinities are refused.")
    differences = (UNCHECKED_INDICES, "We take indices above rank 2, on which the vendor's library aborts.")

    def output_shapes(self, shapes: Sequence[Shape], params: GatherNdParams) -> list[Shape]:
        data, indices = shapes
        require_rank("input indices", indices, 2)
        require_coordinates("first", indices[0], data)
        return [indices[1:] + data[indices[0] :]]

    def compute(self, inputs: Sequence[Array], params: GatherNdParams) -> list[Array]:
        data, indices = inputs
        [shape] = self.output_shapes([data.shape, indices.shape], params)
        whole = indices if indices.dtype.kind in "iu" else np.trunc(indices)
        positions = tuple_positions(np.moveaxis(whole, 0, -1), data.shape[: len(indices)])
        return [take(data, 0, len(indices), positions, new_output(shape, data.dtype))]


@dataclass(frozen=True, kw_only=True)
class GatherNdTfParams:
    indice_is_int: Annotated[bool, Flag("Ignored: indices are always integers.", offset=0)] = False
    batch_dims: Annotated[int, Int32("How many leading axes data and indices share.", offset=4, minimum=0)] = 0


class GatherNdTf(IndexingOp[GatherNdTfParams]):
    name = "gathernd_tf"
    number = 19
    summary = "Picks slices by tuples of coordinates, as ONNX GatherND and tf.gather_nd do."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8."),
        Input("indices", INTEGERS, "[..., K]: coordinates on the K axes of data that follow the batch axes."),
    )
    outputs = (
        Output("output", "The datatype of data, in the shape indices.shape[:-1] + data.shape[batch_dims + K:]."),
    )
    layout = ParamLayout(GatherNdTfParams, struct_size=8)
    notes = (INDEX_RULE,)
    differences = (
        UNCHECKED_INDICES,
        "With batch axes and K above 1, we follow TensorFlow; the vendor's library takes strides from the wrong axes.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: GatherNdTfParams) -> list[Shape]:
        data, indices = shapes
        batch_dims = params.batch_dims
        require_rank("input indices", indices, 1)
        if batch_dims >= len(indices):
            raise Cause.BAD_REQUEST.error(
                f"param batch_dims must be below {len(indices)}, the rank of input indices, but {batch_dims} came"
            )
        if indices[:batch_dims] != data[:batch_dims]:
            raise Cause.BAD_SHAPE.error(
                f"inputs data and indices must agree on their first {batch_dims} axes, "
                f"but their shapes are {list(data)} and {list(indices)}"
            )
        require_coordinates("last", indices[-1], data[batch_dims:])
        return [indices[:-1] + data[batch_dims + indices[-1] :]]

    def compute(self, inputs: Sequence[Array], params: GatherNdTfParams) -> list[Array]:
        data, indices = inputs
        [shape] = self.output_shapes([data.shape, indices.shape], params)
        start, end = params.batch_dims, params.batch_dims + indices.shape[-1]
        positions = tuple_positions(indices, data.shape[start:end], math.prod(data.shape[:start]))
        return [take(data, 0, end, positions, new_output(shape, data.dtype))]
