"""Ops that copy elements by index."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import checked_indices, resolve_axis
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import ANY_TYPE, INTEGERS, DType, Input, Output
from tensorpier_server.ops.param_types import Int32
from tensorpier_server.ops.params import ParamLayout

MAX_RANK = 8


@dataclass(frozen=True, kw_only=True)
class GatherParams:
    axis: Annotated[int, Int32("The axis of data to index; a negative one counts from the end.", offset=0)] = 0


class Gather(OpDefinition[GatherParams]):
    name = "gather"
    number = 9
    summary = "Picks slices along an axis, as ONNX Gather and tf.gather do."
    inputs = (
        Input("data", ANY_TYPE, "Any datatype, of rank 1 to 8."),
        Input("indices", INTEGERS, "Integers from -n to n - 1, for an axis of size n; of rank 0 to 8."),
    )
    outputs = (Output("output", "The datatype and shape of data, with the shape of indices in place of the axis."),)
    layout = ParamLayout(GatherParams, struct_size=4)

    def reshape(self, shapes: Sequence[Shape], params: GatherParams) -> list[Shape]:
        data, indices = shapes
        axis = resolve_axis("data", data, params.axis)
        output = data[:axis] + indices + data[axis + 1 :]
        for label, shape in (("input data", data), ("input indices", indices), ("the output", output)):
            if len(shape) > MAX_RANK:
                raise Cause.BAD_SHAPE.error(f"{label} has {len(shape)} dimensions; the limit is {MAX_RANK}")
        return [output]

    def dtype(self, dtypes: Sequence[DType], params: GatherParams) -> list[DType]:
        return [dtypes[0]]

    def compute(self, inputs: Sequence[Array], params: GatherParams) -> list[Array]:
        data, indices = inputs
        [shape] = self.exact_shapes(inputs, params)
        length = data.shape[params.axis]
        positions = checked_indices("the values of input indices", indices, range(-length, length))
        # numpy would walk the other axes, however long, to copy nothing.
        if 0 in shape:
            return [np.empty(shape, data.dtype)]
        return [data.take(positions.ravel(), params.axis).reshape(shape)]
