"""Ops that stand for a subscript with tensors in it, such as `x[:, i, j]`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.data_types import DataType
from tensorpier_server.ops.bmcpu.indexing.base import (
    INDEX_RULE,
    MAX_RANK,
    UNCHECKED_INDICES,
    IndexingOp,
    broadcast_shape,
    require_rank,
)
from tensorpier_server.ops.bmcpu.indexing.positions import axis_positions
from tensorpier_server.ops.bmcpu.indexing.slices import as_slices, copy_slices, copy_whole
from tensorpier_server.ops.checks import require_shape
from tensorpier_server.ops.operands import FIXED_WIDTH, INTEGERS, DType, Input, Output
from tensorpier_server.ops.param_types import Choice, Flag, Int32
from tensorpier_server.ops.params import Nested, ParamLayout
from tensorpier_server.ops.run_context import new_output

# For each indexed axis, in ascending order, the number of the input that holds its indices.
Subscript = Mapping[int, int]

_ELEMENT_BYTES = {
    DataType.FLOAT32: 4,
    DataType.FLOAT16: 2,
    DataType.INT8: 1,
    DataType.UINT8: 1,
    DataType.INT16: 2,
    DataType.UINT16: 2,
    DataType.INT32: 4,
    DataType.UINT32: 4,
}


@dataclass(frozen=True, kw_only=True)
class PytorchIndexParams:
    start: Annotated[int, Int32("The first indexed axis.", offset=0, minimum=0)] = 0
    end: Annotated[int, Int32("The axis after the last indexed one.", offset=4, maximum=MAX_RANK)]

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise Cause.BAD_REQUEST.error(f"param end must be above start, which is {self.start}, but {self.end} came")

    @property
    def subscript(self) -> Subscript:
        return {axis: number for number, axis in enumerate(range(self.start, self.end), 1)}


class PytorchIndex(IndexingOp[PytorchIndexParams]):
    name = "pytorch_index"
    number = 44
    summary = "Indexes adjacent axes by 1-D tensors that are read in step, as x[:, i, j] does in PyTorch."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8."),
        Input("indices", INTEGERS, "One [D] tensor for each axis from start to end.", repeats=range(1, MAX_RANK + 1)),
    )
    outputs = (Output("output", "The datatype of data, in the shape data.shape[:start] + [D] + data.shape[end:]."),)
    layout = ParamLayout(PytorchIndexParams, struct_size=8)
    notes = (INDEX_RULE, "The indices are not broadcast; full_index does that.")
    differences = (UNCHECKED_INDICES,)

    def inputs_for(self, count: int, params: PytorchIndexParams) -> Sequence[Input]:
        axes = params.end - params.start
        if count != 1 + axes:
            raise Cause.BAD_REQUEST.error(
                f"takes {1 + axes} inputs (data, and indices for each axis from start to end), but {count} came"
            )
        return super().inputs_for(count, params)

    def output_shapes(self, shapes: Sequence[Shape], params: PytorchIndexParams) -> list[Shape]:
        data, first, *others = shapes
        _require_axes("end", params.end, data)
        require_shape("indices[0]", first, "D")
        for position, shape in enumerate(others, 1):
            require_shape(f"indices[{position}]", shape, *first)
        return [_subscripted_shape(shapes, params.subscript)]

    def compute(self, inputs: Sequence[Array], params: PytorchIndexParams) -> list[Array]:
        return [_subscripted(inputs, params.subscript)]


class EntryType(IntEnum):
    NONE = WHOLE = 0
    TENSOR = 5


@dataclass(frozen=True, kw_only=True)
class Entry:
    type: Annotated[
        int, Choice("Take this axis whole (0), or index it by a tensor (5).", offset=0, among=EntryType, unlisted=True)
    ] = EntryType.NONE
    input_index: Annotated[int, Int32("The input that holds the tensor; data is input 0.", offset=4)] = 0
    input_is_bool: Annotated[bool, Flag("Must be off for a tensor: masks are not supported.", offset=8)] = False


@dataclass(frozen=True, kw_only=True)
class FullIndexParams:
    count: Annotated[
        int, Int32("How many entries of info are in use; later axes are whole.", offset=0, minimum=0, maximum=MAX_RANK)
    ]
    info: Annotated[tuple[Entry, ...], Nested(Entry, offset=4, count=MAX_RANK, stride=20)]
    dtype: Annotated[
        DataType | None,
        Choice(
            "If given, a type as wide as that of data; of 4 bytes for data of 8.",
            offset=164,
            among=DataType,
            only=tuple(_ELEMENT_BYTES),
        ),
    ] = None

    def __post_init__(self) -> None:
        for axis, entry in enumerate(self.info[: self.count]):
            if entry.type not in (EntryType.NONE, EntryType.TENSOR):
                raise Cause.BAD_REQUEST.error(
                    f"param info.{axis}.type must be 0 (none) or 5 (tensor), but {entry.type} came"
                )
            if entry.type == EntryType.TENSOR and entry.input_is_bool:
                raise Cause.BAD_REQUEST.error(
                    f"param info.{axis}.input_is_bool must be 0, since masks are not supported"
                )

    @property
    def subscript(self) -> Subscript:
        entries = enumerate(self.info[: self.count])
        return {axis: entry.input_index for axis, entry in entries if entry.type == EntryType.TENSOR}


class FullIndex(IndexingOp[FullIndexParams]):
    name = "full_index"
    number = 54
    summary = "Indexes any axes by tensors that broadcast together, as x[i, :, j] does in numpy and PyTorch."
    inputs = (
        Input("data", FIXED_WIDTH, "Of rank 1 to 8."),
        Input("indices", INTEGERS, "Tensors of rank 0 to 8, which info names in any order.", repeats=range(33)),
    )
    outputs = (
        Output("output", "The datatype of data. It has the whole axes, and the broadcast shape of the indices."),
    )
    layout = ParamLayout(FullIndexParams, struct_size=168)
    notes = (
        INDEX_RULE,
        "The broadcast shape takes the place of the indexed axes if they are adjacent, and otherwise comes first.",
    )
    differences = (
        UNCHECKED_INDICES,
        "We take a call with no indices, or only scalar ones, on which the vendor's library crashes.",
        "Empty indices give an empty output; the vendor's library reads one index from them.",
        "We refuse input_is_bool; the vendor's library ignores it, and reads the mask as positions.",
    )

    def output_shapes(self, shapes: Sequence[Shape], params: FullIndexParams) -> list[Shape]:
        require_rank("input data", shapes[0], 1)
        _require_axes("count", params.count, shapes[0])
        for axis, number in params.subscript.items():
            if not 1 <= number < len(shapes):
                raise Cause.BAD_REQUEST.error(
                    f"param info.{axis}.input_index must name one of the {len(shapes) - 1} inputs after data, "
                    f"counting from 1, but {number} came"
                )
        return [_subscripted_shape(shapes, params.subscript)]

    def dtype(self, dtypes: Sequence[DType], params: FullIndexParams) -> list[DType]:
        data = dtypes[0]
        if params.dtype is not None and _ELEMENT_BYTES[params.dtype] != (4 if data.itemsize == 8 else data.itemsize):
            raise Cause.BAD_DTYPE.error(
                f"param dtype must be as wide as input data, which holds {ElementType.of(data).name}, "
                f"but {params.dtype.name.lower()} came"
            )
        return [data]

    def compute(self, inputs: Sequence[Array], params: FullIndexParams) -> list[Array]:
        return [_subscripted(inputs, params.subscript)]


def _require_axes(param: str, count: int, data: Shape) -> None:
    if count > len(data):
        raise Cause.BAD_REQUEST.error(
            f"param {param} must be at most {len(data)}, the rank of input data, but {count} came"
        )


def _adjacent(subscript: Subscript) -> bool:
    return max(subscript) - min(subscript) < len(subscript)


def _subscripted_shape(shapes: Sequence[Shape], subscript: Subscript) -> Shape:
    indexed = broadcast_shape("the indices", [shapes[number] for number in subscript.values()])
    whole = tuple(size for axis, size in enumerate(shapes[0]) if axis not in subscript)
    place = min(subscript) if subscript and _adjacent(subscript) else 0
    return whole[:place] + indexed + whole[place:]


def _subscripted(inputs: Sequence[Array], subscript: Subscript) -> Array:
    data = inputs[0]
    output = new_output(_subscripted_shape([array.shape for array in inputs], subscript), data.dtype)
    if not subscript:
        return copy_whole(data, output)
    indexed = {
        axis: axis_positions(f"indices[{number - 1}]", inputs[number], data.shape[axis])
        for axis, number in subscript.items()
    }
    if output.size:
        leading = data.shape[: max(subscript) + 1]
        slices = as_slices(data, len(leading))
        whole_axes = [axis for axis in range(len(leading)) if axis not in subscript]
        grid = np.indices([leading[axis] for axis in whole_axes], np.int32, sparse=True)
        picked, whole = _flat(indexed, leading), _flat(dict(zip(whole_axes, grid, strict=True)), leading)
        bases, positions = (whole, picked) if _adjacent(subscript) else (picked, whole)
        copy_slices(slices, bases, positions, output)
    return output


def _flat(positions_by_axis: Mapping[int, Array], sizes: Shape) -> Array:
    """The flat positions in a block of these sizes, taking 0 on the axes left out."""
    flat = np.zeros(np.broadcast_shapes(*(each.shape for each in positions_by_axis.values())), np.int32)
    for axis, positions in positions_by_axis.items():
        flat += positions * math.prod(sizes[axis + 1 :])
    return flat
