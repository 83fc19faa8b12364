"""Ops that rank the values along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.ranking import top_positions
from tensorpier_server.ops.checks import require_int32_positions, resolve_axis
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import INTEGERS, NUMBERS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Int32
from tensorpier_server.ops.params import ParamLayout


@dataclass(frozen=True, kw_only=True)
class TopKParams:
    k: Annotated[int, Int32("How many to keep; -1 keeps the whole axis.", offset=0, minimum=-1)] = -1
    axis: Annotated[int, Int32("The axis to rank along; a negative one counts from the end.", offset=4)] = -1
    sorted: Annotated[bool, Bool("List the largest first; otherwise list by position.", offset=8)] = True
    descending: Annotated[bool, Bool("Ignored: this op always keeps the largest.", offset=9)] = True
    values_used_only: Annotated[bool, Bool("With one output, return values instead of indices.", offset=10)] = False
    num_outputs: Annotated[int, Int32("2 returns values and indices; 1, one of them.", minimum=1, maximum=2)] = 2


class TopK(OpDefinition[TopKParams]):
    name = "topk"
    number = 17
    summary = "The k largest values along an axis, and their positions. Of equal values, the earlier comes first."
    inputs = (
        Input("x", NUMBERS, "Floats, of rank 1 or more."),
        Input("k", INTEGERS, "One integer, which overrides the param k.", optional=True, scalar=True),
    )
    outputs = (
        Output("values", "The datatype and shape of x, with k along the axis.", optional=True),
        Output("indices", "INT32 positions along the axis, in the shape of values.", optional=True),
    )
    layout = ParamLayout(TopKParams, struct_size=12, zero_extends=True)

    def output_names(self, input_count: int, params: TopKParams) -> list[str]:
        if params.num_outputs == 2:
            return ["values", "indices"]
        return ["values" if params.values_used_only else "indices"]

    def reshape(self, shapes: Sequence[Shape], params: TopKParams) -> list[Shape]:
        return [_kept_shape(shapes[0], params.axis, params.k, "param k")] * params.num_outputs

    def dtype(self, dtypes: Sequence[DType], params: TopKParams) -> list[DType]:
        return [dtypes[0] if name == "values" else np.dtype(np.int32) for name in self.output_names(1, params)]

    def exact_shapes(self, inputs: Sequence[Array], params: TopKParams) -> list[Shape]:
        if len(inputs) == 1:
            return super().exact_shapes(inputs, params)
        return [_kept_shape(inputs[0].shape, params.axis, inputs[1].item(), "input k")] * params.num_outputs

    def compute(self, inputs: Sequence[Array], params: TopKParams) -> list[Array]:
        x = inputs[0]
        shape = self.exact_shapes(inputs, params)[0]
        if 0 in shape:
            return [np.empty(shape, dtype) for dtype in self.dtype([x.dtype], params)]
        positions = top_positions(x, shape[params.axis], params.axis, ranked=params.sorted)
        return [
            np.ascontiguousarray(np.take_along_axis(x, positions, params.axis))
            if name == "values"
            else np.ascontiguousarray(positions, np.int32)
            for name in self.output_names(1, params)
        ]


def _kept_shape(shape: Shape, axis: int, k: int, k_label: str) -> Shape:
    axis = resolve_axis("x", shape, axis)
    length = shape[axis]
    require_int32_positions("x", length)
    if not -1 <= k <= length:
        raise Cause.BAD_REQUEST.error(
            f"{k_label} must be from -1 to {length}, the size of axis {axis} of input x, but {k} came"
        )
    return (*shape[:axis], length if k == -1 else k, *shape[axis + 1 :])
