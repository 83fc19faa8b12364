"""Copying between layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import MAX_RANK, Array, Shape, element_count
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.tiles import Tile, spread_tiles
from tensorpier_server.ops.operands import MASKS, Accepted, DType, Input, Output
from tensorpier_server.ops.param_types import Int64, ParamType
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

# A tile of this many elements stays in the cache, in whatever order it is read.
_TILE = 1 << 16
_COPIED = Accepted("bool, number or FP8", MASKS.wording, MASKS.elements | {ElementType.FP8E4M3, ElementType.FP8E5M2})


class _PerAxis(ParamType):
    type_name = f"int64[{MAX_RANK}]"
    packing = f"{MAX_RANK}q"
    expected = f"a list of at most {MAX_RANK} integers"

    def convert(self, value: object) -> tuple[int | None, ...] | None:
        given = value if isinstance(value, list | tuple) else [value]
        entries = tuple(map(Int64("").convert, given[: MAX_RANK + 1]))
        return None if None in entries or len(entries) > MAX_RANK else entries


@dataclass(frozen=True, kw_only=True)
class RearrangeParams:
    shape: Annotated[Shape | None, _PerAxis("The shape of both layouts; by default x's.")] = None
    src_strides: Annotated[
        Shape | None,
        _PerAxis(
            "The steps through x's flat data, in elements; by default row-major. They may be 0 or negative.",
            alias=("source_strides", "x_strides", "input_strides", "strides"),
        ),
    ] = None
    src_offset: Annotated[
        int | None,
        Int64(
            "Where the first element lies in x's flat data; by default 0.", minimum=0, alias=("source_offset", "offset")
        ),
    ] = None
    dst_strides: Annotated[
        Shape | None,
        _PerAxis(
            "The steps through the result, in elements; by default row-major.",
            alias=("destination_strides", "y_strides", "output_strides"),
        ),
    ] = None


class Plan(NamedTuple):
    """A copy that stays within both buffers. It leaves out the axes of length 1, whose strides say nothing."""

    result_shape: Shape
    shape: Shape = (0,)
    source_strides: Shape = (0,)
    offset: int = 0
    result_strides: Shape = (0,)

    @property
    def has_gaps(self) -> bool:
        return math.prod(self.shape) < math.prod(self.result_shape)


def plan(x: Shape, params: RearrangeParams) -> Plan:
    shape, size = x if params.shape is None else params.shape, math.prod(x)
    count = element_count("param shape", shape)
    if params.src_strides is None and params.src_offset is None and count != size:
        raise Cause.BAD_SHAPE.error(
            f"param shape {list(shape)} must hold the {size} elements of input x, without src_strides or src_offset"
        )
    source, result = (
        _strides("src_strides", params.src_strides, shape),
        _strides("dst_strides", params.dst_strides, shape),
    )
    if not count:
        return Plan(shape if params.dst_strides is None else (0,))

    lengths, offset = tuple(length for length in shape if length > 1), params.src_offset or 0
    reaches = [(length - 1) * stride for length, stride in zip(lengths, source, strict=True)]
    for end in (offset + sum(min(reach, 0) for reach in reaches), offset + sum(max(reach, 0) for reach in reaches)):
        if not 0 <= end < size:
            raise Cause.BAD_STRIDES.error(f"the source's layout reaches element {end}, but input x has {size} elements")

    extent = 1
    for stride, length in sorted(zip(result, lengths, strict=True)):
        if stride < extent:
            raise Cause.BAD_STRIDES.error(
                f"param dst_strides has a stride of {stride} on an axis of length {length}, "
                f"which must be at least {extent} so that no elements overlap"
            )
        extent += (length - 1) * stride
    return Plan(shape if params.dst_strides is None else (extent,), lengths, source, offset, result)


def _strides(name: str, given: Shape | None, shape: Shape) -> Shape:
    """For the axes that are longer than 1."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))] if given is None else given
    if len(strides) != len(shape):
        raise Cause.BAD_STRIDES.error(
            f"param {name} must have an entry for each axis of shape {list(shape)}, but {list(strides)} came"
        )
    return tuple(stride for stride, length in zip(strides, shape, strict=True) if length > 1)


class Rearrange(DeviceOpDefinition[RearrangeParams]):
    name = "rearrange"
    summary = "Copies from one stride layout to another: it reshapes, transposes, slices, repeats or pads a tensor."
    inputs = (Input("x", _COPIED, "Any shape. The source's layout is over its flat data."),)
    outputs = (
        Output("y", "x's type. It has `shape`; with dst_strides it is flat, just long enough, and 0 in any gaps."),
    )
    layout = ParamLayout(RearrangeParams)
    notes = (
        'For x [2, 3], `{"shape": [3, 2], "src_strides": [1, 3]}` transposes, `{"shape": [6]}` flattens, and '
        '`{"shape": [3], "src_offset": 3}` takes the last row.',
        "A layout that leaves x is BAD_TENSOR_STRIDES. So are dst_strides unless, from the smallest up, each steps "
        "past all that the earlier axes cover. That rules out overlap, and strides below 1 on an axis longer than 1.",
    )
    differences = ("The layouts are params, as every tensor here is contiguous; InfiniCore's belong to its tensors.",)

    def reshape(self, shapes: Sequence[Shape], params: RearrangeParams) -> list[Shape]:
        return [plan(shapes[0], params).result_shape]

    def dtype(self, dtypes: Sequence[DType], params: RearrangeParams) -> list[DType]:
        return [dtypes[0]]

    def cpu_kernel(self) -> str:
        return "numpy's strided copy, on tiles"

    def compute(self, inputs: Sequence[Array], params: RearrangeParams) -> list[Array]:
        (x,) = inputs
        copy = plan(x.shape, params)
        y = new_output(copy.result_shape, x.dtype)
        if y.size:
            if copy.has_gaps:
                y.view(np.uint8).fill(0)
            source = _view(x, copy.shape, copy.source_strides, copy.offset)
            target = _view(y, copy.shape, copy.result_strides, 0)

            def copy_tile(tile: Tile) -> None:
                target[tile] = source[tile]

            spread_tiles(copy.shape, _tile_sides(copy), min(source.size, _TILE) * 0.7, copy_tile)
        return [y]


def _view(array: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    """As integers, which numpy copies faster than it does ml_dtypes' floats."""
    size = array.itemsize
    bits = array.reshape(-1).view(f"u{size}")
    return np.ndarray(shape, bits.dtype, bits, offset * size, [stride * size for stride in strides])


def _tile_sides(copy: Plan) -> Shape:
    """Halves the axis whose span is longest in the layout where it is shortest, which keeps both layouts' runs long."""
    sides = list(copy.shape)
    steps = [
        min(abs(source) or result, result)
        for source, result in zip(copy.source_strides, copy.result_strides, strict=True)
    ]
    while math.prod(sides) > _TILE:
        axis = max(range(len(sides)), key=lambda axis: (sides[axis] - 1) * steps[axis])
        sides[axis] = (sides[axis] + 1) // 2
    return tuple(sides)
