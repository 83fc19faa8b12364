"""Ascend's conversions between types."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.nn.ascend.cast_params import CastParams, Position
from tensorpier_server.ops.nn.ascend.conversion import Conversion
from tensorpier_server.ops.nn.ascend.formats import FORMATS, NUMBERS_AND_FP8
from tensorpier_server.ops.nn.ascend.library import Library, Numpy, Tensor, bits_of
from tensorpier_server.ops.nn.definition import DeviceOpDefinition
from tensorpier_server.ops.nn.maths.tiles import parts
from tensorpier_server.ops.operands import DType, Input, Output
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import require_output_size

# A table of every value pays once each entry is read this often. No tensor is that large for a 32-bit type.
_USES_OF_A_TABLE = 2
_LIKELIEST_SOURCES = (ElementType.FP32, ElementType.FP16, ElementType.INT8, ElementType.INT64)


class Cast(DeviceOpDefinition[CastParams]):
    name = "cast"
    summary = "Converts between float and integer types, with the rounding, saturation and lanes of an Ascend chip."
    inputs = (Input("x", NUMBERS_AND_FP8, "Any shape."),)
    outputs = (Output("y", "Of the type `to`. It has x's shape, unless a `position` changes the last axis."),)
    layout = ParamLayout(CastParams)
    notes = (
        "[Ascend's numerics](ascend.md) has the rules, and what is unconfirmed. Nothing was checked on an Ascend chip.",
        "Each value is rounded once, from its exact value, by the same integer arithmetic on every backend.",
        "A cast to integers takes NaN to 0, and infinities to the ends of the range. Casts from integers to floats, "
        "and from signed to wider unsigned integers, always saturate. Casts to FP32 and FP64 never do.",
        "With a `position`, one type is r = 2 or 4 times as wide as the other. Narrowing writes `y[r*i + p]` and "
        "zeroes the other lanes; widening reads `x[r*i + p]`.",
        "Unconfirmed: that FLOAT is off by default, and that the override strategy gates it as well as CAST.",
    )
    differences = ("Every pair of types can be cast, in every round mode except to FP8. A chip offers fewer.",)

    def reshape(self, shapes: Sequence[Shape], params: CastParams) -> list[Shape]:
        """The source's width decides which way the lanes go, and shapes alone do not tell it."""
        fitting = (each for each in _LIKELIEST_SOURCES if _lanes(each, params.to, params.position))
        return [_checked_lanes(params.source or next(fitting, ElementType.FP32), params).output_shape(shapes[0])]

    def exact_shapes(self, inputs: Sequence[Array], params: CastParams) -> list[Shape]:
        return [_checked_lanes(ElementType.of(inputs[0].dtype), params).output_shape(inputs[0].shape)]

    def dtype(self, dtypes: Sequence[DType], params: CastParams) -> list[DType]:
        source = ElementType.of(dtypes[0])
        if params.source not in (None, source):
            raise Cause.BAD_DTYPE.error(f"input x holds {source.name}, which is not the type that param source names")
        _checked_lanes(source, params)
        return [params.to.dtype]

    def compute(self, inputs: Sequence[Array], params: CastParams) -> list[Array]:
        return cast(Numpy(), inputs, params)

    def cpu_kernel(self) -> str:
        return "integer arithmetic in numpy"


def cast(library: Library, inputs: Sequence[Tensor], params: CastParams) -> list[Tensor]:
    [x], xp = inputs, library.xp
    source = library.element_of(x)
    lanes = _checked_lanes(source, params)
    y = library.new_output(lanes.output_shape(tuple(x.shape)), params.to)
    taken, written = bits_of(xp, x.reshape(-1)), bits_of(xp, y.reshape(-1))
    if lanes.narrows:
        written[:] = 0
        written = written[lanes.chosen :: lanes.ratio]
    else:
        taken = taken[lanes.chosen :: lanes.ratio]
    convert = Conversion(xp, source, params.to, params.flags_in_force, params.round_mode)
    apply = convert.tabulated(x.device) if len(taken) >= _USES_OF_A_TABLE * 256**x.itemsize else convert
    for part in parts(len(taken), library.piece):
        written[part] = apply(taken[part])
    return [y]


class _Lanes(NamedTuple):
    chosen: int = 0
    ratio: int = 1
    narrows: bool = False

    def output_shape(self, shape: Shape) -> Shape:
        if self.ratio > 1:
            if not shape or (not self.narrows and shape[-1] % self.ratio):
                due = "a last axis" if self.narrows else f"a last axis that is a multiple of {self.ratio}"
                raise Cause.BAD_SHAPE.error(f"with a position, input x must have {due}, but its shape is {list(shape)}")
            shape = (*shape[:-1], shape[-1] * self.ratio if self.narrows else shape[-1] // self.ratio)
        require_output_size("output y", shape)
        return shape


def _lanes(source: ElementType, target: ElementType, position: Position | None) -> _Lanes | None:
    """None if these types have no such position."""
    if position is None:
        return _Lanes()
    before, after = FORMATS[source].width, FORMATS[target].width
    if source is ElementType.FP64 and after < 32:
        before = 32  # it is numpy's default, and stands for the chip's FP32
    ratio = max(before, after) // min(before, after)
    fits = ratio in (2, 4) and position.lanes in (None, ratio) and position.lane < ratio
    return _Lanes(position.lane, ratio, narrows=after < before) if fits else None


def _checked_lanes(source: ElementType, params: CastParams) -> _Lanes:
    if lanes := _lanes(source, params.to, params.position):
        return lanes
    raise Cause.BAD_REQUEST.error(
        f"param position does not fit a cast from {source.name} to {params.to.name}: one type must be twice as wide "
        "as the other for EVEN or ODD, and four times as wide for a quarter"
    )
