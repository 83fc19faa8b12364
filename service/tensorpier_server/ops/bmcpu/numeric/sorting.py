"""Ops that rank the values along an axis, as PyTorch does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.numeric.lanes import (
    AXIS_SUMMARY,
    RANKED_INPUT,
    RANKING_NOTES,
    TIES_DIFFERENCE,
    lane_axis,
    rank_lanes,
)
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import INT32, INTEGERS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Int32
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output


@dataclass(frozen=True, kw_only=True)
class TopKParams:
    k: Annotated[int, Int32("How many to keep; -1 keeps the whole axis.", offset=0, minimum=-1)] = -1
    axis: Annotated[int, Int32(AXIS_SUMMARY, offset=4)] = -1
    sorted: Annotated[bool, Bool("List them by rank; otherwise by increasing position.", offset=8)] = True
    descending: Annotated[bool, Bool("Ignored: topk keeps the largest, topk_ascending the smallest.", offset=9)] = True
    values_used_only: Annotated[bool, Bool("With one output, return values instead of indices.", offset=10)] = False
    num_outputs: Annotated[int, Int32("2 returns values and indices; 1, one of them.", minimum=1, maximum=2)] = 2


class TopK(OpDefinition[TopKParams]):
    name = "topk"
    number = 17
    summary = "The k largest values along an axis and their positions, as torch.topk and TensorFlow's TopKV2 give."
    inputs = (
        RANKED_INPUT,
        Input("k", INTEGERS, "One integer, which overrides the param k.", optional=True, scalar=True),
    )
    outputs = (
        Output("values", "The datatype and shape of x, with k along the axis.", optional=True),
        Output("indices", "INT32 positions along the axis, in the shape of values.", optional=True),
    )
    layout = ParamLayout(TopKParams, struct_size=12, zero_extends=True)
    notes = (
        *RANKING_NOTES,
        "A k above the size of the axis is refused, and 0 gives empty outputs.",
        "The shape query answers from the param k, even where the input k will override it.",
    )
    differences: tuple[str, ...] = (
        TIES_DIFFERENCE,
        "A k of -1 ranks the whole axis; the vendor's library writes nothing.",
        "A k above the size of the axis is refused; the vendor's library leaves part of the output unwritten.",
        "Any negative axis works, as does the shape query for one output; the vendor's library ends the process.",
    )
    keeps_largest = True

    def output_names(self, input_count: int, params: TopKParams) -> list[str]:
        if params.num_outputs == 2:
            return ["values", "indices"]
        return ["values" if params.values_used_only else "indices"]

    def reshape(self, shapes: Sequence[Shape], params: TopKParams) -> list[Shape]:
        return [_kept_shape(shapes[0], params.axis, params.k, "param k")] * params.num_outputs

    def dtype(self, dtypes: Sequence[DType], params: TopKParams) -> list[DType]:
        return [dtypes[0] if name == "values" else INT32 for name in self.output_names(1, params)]

    def reads_sizes(self, input_count: int) -> bool:
        return input_count > 1

    def exact_shapes(self, inputs: Sequence[Array], params: TopKParams) -> list[Shape]:
        if len(inputs) == 1:
            return self.reshape([inputs[0].shape], params)
        return [_kept_shape(inputs[0].shape, params.axis, inputs[1].item(), "input k")] * params.num_outputs

    def compute(self, inputs: Sequence[Array], params: TopKParams) -> list[Array]:
        x = inputs[0]
        outputs = list(map(new_output, self.exact_shapes(inputs, params), self.dtype([x.dtype], params)))
        named = dict(zip(self.output_names(1, params), outputs, strict=True))
        rank_lanes(x, params.axis, named, descending=self.keeps_largest, by_position=not params.sorted)
        return outputs


class TopKAscending(TopK):
    name = "topk_ascending"
    number = 43
    summary = "The k smallest values along an axis and their positions, as torch.topk gives with largest=False."
    differences = (
        "It keeps the k smallest; the vendor's library keeps wrong values unless k is the size of the axis.",
        *TopK.differences,
    )
    keeps_largest = False


def _kept_shape(shape: Shape, axis: int, k: int, k_label: str) -> Shape:
    axis = lane_axis(shape, axis)
    length = shape[axis]
    if not -1 <= k <= length:
        raise Cause.BAD_REQUEST.error(
            f"{k_label} must be from -1 to {length}, the size of axis {axis} of input x, but {k} came"
        )
    return (*shape[:axis], length if k == -1 else k, *shape[axis + 1 :])


@dataclass(frozen=True, kw_only=True)
class SortParams:
    dim: Annotated[int, Int32(AXIS_SUMMARY, offset=0)] = -1
    is_argsort: Annotated[bool, Bool("Return only the indices.", offset=4)] = False
    stable: Annotated[bool, Bool("Ignored: the sort is always stable.", offset=5)] = False
    descending: Annotated[bool, Bool("List the largest first.", offset=6)] = False


class SortPerDim(OpDefinition[SortParams]):
    name = "sort_per_dim"
    number = 20
    summary = "Sorts along an axis, as torch.sort and torch.argsort do."
    inputs = (RANKED_INPUT,)
    outputs = (
        Output("indices", "INT32 positions along the axis, in the shape of x."),
        Output("values", "The sorted values, in the datatype and shape of x.", optional=True),
    )
    layout = ParamLayout(SortParams, struct_size=8, zero_extends=True)
    notes = ("The indices come before the values, the reverse of PyTorch's order.", *RANKING_NOTES)
    differences = (
        "The sort is always stable; the vendor's library leaves the order of ties open without the param stable.",
        "A negative dim counts from the end; the vendor's library corrupts memory.",
        "The shape and dtype queries list the outputs of a run; the vendor's give no shapes, and always two types.",
    )

    def output_names(self, input_count: int, params: SortParams) -> list[str]:
        return ["indices"] if params.is_argsort else ["indices", "values"]

    def reshape(self, shapes: Sequence[Shape], params: SortParams) -> list[Shape]:
        lane_axis(shapes[0], params.dim, "dim")
        return [shapes[0]] * len(self.output_names(1, params))

    def dtype(self, dtypes: Sequence[DType], params: SortParams) -> list[DType]:
        return [INT32] if params.is_argsort else [INT32, dtypes[0]]

    def compute(self, inputs: Sequence[Array], params: SortParams) -> list[Array]:
        [x] = inputs
        outputs = [new_output(x.shape, dtype) for dtype in self.dtype([x.dtype], params)]
        named = dict(zip(self.output_names(1, params), outputs, strict=True))
        rank_lanes(x, params.dim, named, descending=params.descending)
        return outputs
