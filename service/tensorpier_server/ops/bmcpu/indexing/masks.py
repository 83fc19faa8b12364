"""Ops that keep what a mask selects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, NamedTuple

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.indexing.base import MASK_RULE, IndexingOp, broadcast_shape, require_rank, with_size
from tensorpier_server.ops.bmcpu.indexing.slices import take
from tensorpier_server.ops.checks import require_int32_positions, resolve_axis
from tensorpier_server.ops.kernels.arguments import Ints1, Ints2, Longs1, Out
from tensorpier_server.ops.kernels.kernel import kernel
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.operands import FIXED_WIDTH, INT32, MASKS, DType, Input, Output
from tensorpier_server.ops.param_types import Bool, Int32, ListOf
from tensorpier_server.ops.params import NoParams, ParamLayout
from tensorpier_server.ops.run_context import new_output

_MOST_TENSORS = 8


class Where(IndexingOp[NoParams]):
    name = "where"
    number = 14
    summary = "The coordinates of the set elements, as numpy.argwhere and tf.where with one argument give them."
    inputs = (Input("cond", MASKS, "A mask, of rank 1 to 8."),)
    outputs = (Output("coordinates", "INT32 [count, rank]: a row for each set element, in row-major order."),)
    layout = ParamLayout(NoParams, struct_size=0)
    sized_by_data = True
    notes = (MASK_RULE,)
    differences = (
        "We return only the rows in use; the vendor's library pads them with rows of -1.",
        "We take ranks above 5, on which the vendor's library aborts.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: NoParams) -> list[Shape]:
        [cond] = shapes
        require_rank("input cond", cond, 1)
        return [(math.prod(cond), len(cond))]

    def dtype(self, dtypes: Sequence[DType], params: NoParams) -> list[DType]:
        return [INT32]

    def compute(self, inputs: Sequence[Array], params: NoParams) -> list[Array]:
        [cond] = inputs
        if cond.size:
            require_int32_positions("cond", max(cond.shape))
        flags = _flags(cond)
        output = new_output((int(np.count_nonzero(flags)), cond.ndim), INT32)
        places, sizes = np.flatnonzero(flags), np.array(cond.shape, np.int64)
        spread(len(places), 2 * cond.ndim, lambda first, last: _unravel(places[first:last], sizes, output[first:last]))
        return [output]


@dataclass(frozen=True, kw_only=True)
class WhereSqueezeGatherParams:
    axes: Annotated[
        tuple[int, ...],
        ListOf("The axis to filter, for each tensor in turn.", offset=0, count=_MOST_TENSORS, entry=Int32),
    ] = ()


class WhereSqueezeGather(IndexingOp[WhereSqueezeGatherParams]):
    name = "where_squeeze_gather"
    number = 21
    summary = "Filters several tensors by one mask, as tf.gather(t, tf.squeeze(tf.where(cond)), axis) does for each."
    inputs = (
        Input(
            "data",
            FIXED_WIDTH,
            "1 to 8 tensors, each at least N long on its axis.",
            repeats=range(1, _MOST_TENSORS + 1),
        ),
        Input("cond", MASKS, "A mask of shape [N], or [N, 1, ...]."),
    )
    outputs = (
        Output("output", "One for each tensor, in its datatype, with the kept slices on its axis.", repeated=True),
    )
    layout = ParamLayout(WhereSqueezeGatherParams, struct_size=32)
    sized_by_data = True
    notes = (MASK_RULE, "The axis stays even if one slice is kept, or none. Slices from N on are never kept.")

    def output_names(self, input_count: int, params: WhereSqueezeGatherParams) -> list[str]:
        return [f"output{position}" for position in range(input_count - 1)]

    def output_shapes(self, shapes: Sequence[Shape], params: WhereSqueezeGatherParams) -> list[Shape]:
        *tensors, cond = shapes
        if not cond or any(size != 1 for size in cond[1:]):
            raise Cause.BAD_SHAPE.error(f"input cond must have shape [N] or [N, 1, ...], but {list(cond)} came")
        for position, shape in enumerate(tensors):
            axis = resolve_axis(f"data[{position}]", shape, params.axes[position], f"axes[{position}]")
            if shape[axis] < cond[0]:
                raise Cause.BAD_SHAPE.error(
                    f"input data[{position}] must be at least as long as cond, {cond[0]}, on axis {axis}, "
                    f"but its shape is {list(shape)}"
                )
        return tensors

    def dtype(self, dtypes: Sequence[DType], params: WhereSqueezeGatherParams) -> list[DType]:
        return list(dtypes[:-1])

    def compute(self, inputs: Sequence[Array], params: WhereSqueezeGatherParams) -> list[Array]:
        *tensors, cond = inputs
        kept = np.flatnonzero(_flags(cond)).astype(np.int32)
        axes = [axis % data.ndim for data, axis in zip(tensors, params.axes, strict=False)]
        return [
            take(data, axis, axis + 1, kept, new_output(with_size(data.shape, axis, len(kept)), data.dtype))
            for data, axis in zip(tensors, axes, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class MaskedSelectParams:
    bcast_from_begin: Annotated[
        bool, Bool("Align the two shapes at their first axes; otherwise at their last, as numpy does.", offset=0)
    ] = False


class MaskedSelect(IndexingOp[MaskedSelectParams]):
    name = "masked_select"
    number = 22
    summary = "The elements at which a mask is set, as torch.masked_select gives them."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 0 to 8."),
        Input("mask", MASKS, "A mask. It and data are broadcast against each other."),
    )
    outputs = (Output("output", "[count], in the datatype of data and in row-major order."),)
    layout = ParamLayout(MaskedSelectParams, struct_size=1)
    sized_by_data = True
    notes = (MASK_RULE, "With bcast_from_begin, it is a flattened tf.boolean_mask.")
    differences = (
        "We broadcast a scalar; the vendor's library returns nothing for one.",
        "We refuse shapes that do not broadcast; the vendor's library tiles them.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: MaskedSelectParams) -> list[Shape]:
        return [(math.prod(_joint_shape(shapes, params)),)]

    def compute(self, inputs: Sequence[Array], params: MaskedSelectParams) -> list[Array]:
        data, mask = inputs
        shapes = [data.shape, mask.shape]
        flags = _flags(mask)
        uses = math.prod(_joint_shape(shapes, params)) // max(mask.size, 1)
        output = new_output((int(np.count_nonzero(flags)) * uses,), data.dtype)
        if output.size:
            _select(data, flags, _merged_axes(*_aligned(shapes, params)), output)
        return [output]


class _Axis(NamedTuple):
    """Its size in the data and in the mask, of which one may be 1."""

    data: int
    mask: int


def _aligned(shapes: Sequence[Shape], params: MaskedSelectParams) -> list[Shape]:
    rank = max(map(len, shapes))
    paddings = [(1,) * (rank - len(shape)) for shape in shapes]
    return [
        shape + ones if params.bcast_from_begin else ones + shape for shape, ones in zip(shapes, paddings, strict=True)
    ]


def _joint_shape(shapes: Sequence[Shape], params: MaskedSelectParams) -> Shape:
    return broadcast_shape("inputs data and mask", _aligned(shapes, params))


def _merged_axes(data: Shape, mask: Shape) -> list[_Axis]:
    """Neighbours that broadcast alike become one axis."""
    axes = [axis for axis in map(_Axis, data, mask) if axis != (1, 1)]
    groups = groupby(axes, lambda axis: (axis.data == 1, axis.mask == 1))
    return [_Axis(*map(math.prod, zip(*group, strict=True))) for _, group in groups]


def _select(data: Array, flags: Array, axes: list[_Axis], output: Array) -> None:
    """Where the mask is broadcast on the last axes it picks whole slices, and on the first ones it is used again."""
    inner = axes.pop().data if axes and axes[-1].mask == 1 else 1
    outer = axes.pop(0).data if axes and axes[0].mask == 1 else 1
    take(data.reshape(outer, -1, inner), 1, 2, _positions_in_data(np.flatnonzero(flags), axes), output)


def _positions_in_data(places: Array, axes: list[_Axis]) -> Array:
    """Works outward from the mask's set places, so the time goes by the output and never by the broadcast shape."""
    if len(axes) == 1 and axes[0].data > 1:
        return places.astype(np.int32)
    positions, stride = np.zeros(len(places), np.int32), 1
    for axis in reversed(axes):
        if axis.mask == 1:
            count = len(places) * axis.data
            repeated = np.empty(count, np.int64), np.empty(count, np.int32)
            _repeat_runs(places, positions, axis.data, stride, *repeated)
            places, positions = repeated
        else:
            # A place keeps only its coordinates on the axes still to come.
            further = places // axis.mask
            if axis.data > 1:
                positions += (places - further * axis.mask) * stride
            places = further
        stride *= axis.data
    return positions


def _flags(mask: Array) -> Array:
    """A flat copy as bools, which cannot change between being counted and being listed."""
    source, flags = mask.reshape(-1), np.empty(mask.size, np.bool_)
    spread(len(flags), 0.15, lambda first, last: np.copyto(flags[first:last], source[first:last], "unsafe"))
    return flags


@kernel
def _unravel(places: Longs1, sizes: Longs1, coordinates: Out[Ints2]) -> None:
    for i in range(len(places)):
        rest = np.uint64(places[i])
        for axis in range(len(sizes) - 1, 0, -1):
            rest, coordinates[i, axis] = divmod(rest, np.uint64(sizes[axis]))
        coordinates[i, 0] = rest


@kernel
def _repeat_runs(
    places: Longs1, positions: Ints1, times: int, stride: int, new_places: Out[Longs1], new_positions: Out[Ints1]
) -> None:
    """Lists each run of equal places several times, with its positions one stride further each time."""
    start = 0
    for end in range(1, len(places) + 1):
        if end == len(places) or places[end] != places[start]:
            written = start * times
            for time in range(times):
                for i in range(start, end):
                    new_places[written] = places[i]
                    new_positions[written] = positions[i] + time * stride
                    written += 1
            start = end
