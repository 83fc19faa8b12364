"""Ops that fill a tensor with random numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeVar

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.numeric.random_stream import fill_floats, fill_integers, fresh_state, seeded_state
from tensorpier_server.ops.checks import require_shape, sizes_in
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, INT32, INTEGERS, DType, Input, Output
from tensorpier_server.ops.param_types import INT32_MAX, INT32_MIN, Float32, Int32, Int64, ListOf
from tensorpier_server.ops.params import ParamLayout
from tensorpier_server.ops.run_context import new_output

MAX_RANK = 8

_FP32_MAX = float(np.finfo(np.float32).max)
_SHAPE_INPUT = Input("shape", INTEGERS, "The sizes of the output's axes, as a list.")
_STREAM_NOTES = (
    "Each call starts its own stream of C++'s minstd_rand0, and fills the output in row-major order.",
    "That generator is not fit for secrets.",
)


@dataclass(frozen=True, kw_only=True)
class ShapeParams:
    dim: Annotated[
        int | None,
        Int32("How many entries of the input shape to use; by default all.", offset=0, minimum=0, maximum=MAX_RANK),
    ] = None
    shape: Annotated[
        tuple[int, ...],
        ListOf("What the shape query answers; a run follows the input.", offset=4, entry=Int32, count=MAX_RANK),
    ] = ()


P = TypeVar("P", bound=ShapeParams)


class RandomOp(OpDefinition[P]):
    def reshape(self, shapes: Sequence[Shape], params: P) -> list[Shape]:
        shape = params.shape[: _rank(shapes[0], params)]
        if any(size < 0 for size in shape):
            raise Cause.BAD_REQUEST.error(f"the entries of param shape must not be negative, but {list(shape)} came")
        return [shape]

    def exact_shapes(self, inputs: Sequence[Array], params: P) -> list[Shape]:
        rank = _rank(inputs[0].shape, params)
        return [sizes_in("shape", inputs[0][:rank], rank, minimum=0)]


def _rank(shape: Shape, params: ShapeParams) -> int:
    require_shape("shape", shape, "rank")
    [length] = shape
    if params.dim is None and length > MAX_RANK:
        raise Cause.BAD_SHAPE.error(f"input shape must hold at most {MAX_RANK} entries, but {length} came")
    if params.dim is not None and params.dim > length:
        raise Cause.BAD_REQUEST.error(
            f"param dim must be at most {length}, the length of input shape, but {params.dim} came"
        )
    return length if params.dim is None else params.dim


@dataclass(frozen=True, kw_only=True)
class UniformParams(ShapeParams):
    lower: Annotated[float, Float32("The lowest value.", offset=36, minimum=-_FP32_MAX, maximum=_FP32_MAX)] = 0.0
    upper: Annotated[float, Float32("The upper bound.", offset=40, minimum=-_FP32_MAX, maximum=_FP32_MAX)] = 1.0
    seed: Annotated[int, Int64("0 gives new values on every call; any other seed, the same ones.", offset=48)] = 0

    def __post_init__(self) -> None:
        if self.lower > self.upper:
            raise Cause.BAD_REQUEST.error(f"param lower must be at most upper, {self.upper}, but {self.lower} came")


class RandomUniform(RandomOp[UniformParams]):
    name = "random_uniform"
    number = 28
    summary = "Floats drawn uniformly from lower to upper, as TensorFlow's RandomUniform gives."
    inputs = (_SHAPE_INPUT,)
    outputs = (Output("output", "FP32, in the shape that the input gives."),)
    layout = ParamLayout(UniformParams, struct_size=56, zero_extends=True)
    notes = (
        *_STREAM_NOTES,
        "A value is u * (upper - lower) + lower in FP32, for a u below 1. So only rounding can give upper itself, "
        "and the values are not finite if upper - lower is beyond FP32.",
    )
    differences = ("Every call obeys its seed; the vendor's library obeys only that of a handle's first call.",)

    def dtype(self, dtypes: Sequence[DType], params: UniformParams) -> list[DType]:
        return [FP32]

    def compute(self, inputs: Sequence[Array], params: UniformParams) -> list[Array]:
        output = new_output(self.exact_shapes(inputs, params)[0])
        state = seeded_state(params.seed) if params.seed else fresh_state()
        fill_floats(output.ravel(), state, params.lower, params.upper)
        return [output]


@dataclass(frozen=True, kw_only=True)
class UniformIntParams(ShapeParams):
    seed: Annotated[int, Int64("Every seed, 0 too, gives the same values on every call.", offset=40)] = 0


class RandomUniformInt(RandomOp[UniformIntParams]):
    name = "random_uniform_int"
    number = 42
    summary = "Integers drawn uniformly from minval to maxval - 1, as TensorFlow's RandomUniformInt gives."
    inputs = (
        _SHAPE_INPUT,
        Input("minval", INTEGERS, "The lowest value, within the range of INT32.", scalar=True),
        Input("maxval", INTEGERS, "One above the highest value, within the range of INT32.", scalar=True),
    )
    outputs = (Output("output", "INT32, in the shape that the input gives."),)
    layout = ParamLayout(UniformIntParams, struct_size=48, zero_extends=True)
    notes = (*_STREAM_NOTES, "maxval must be above minval, even for an empty output.")

    def dtype(self, dtypes: Sequence[DType], params: UniformIntParams) -> list[DType]:
        return [INT32]

    def exact_shapes(self, inputs: Sequence[Array], params: UniformIntParams) -> list[Shape]:
        _bounds(inputs)
        return super().exact_shapes(inputs, params)

    def compute(self, inputs: Sequence[Array], params: UniformIntParams) -> list[Array]:
        minval, maxval = _bounds(inputs)
        output = new_output(super().exact_shapes(inputs, params)[0], INT32)
        fill_integers(output.ravel(), seeded_state(params.seed), minval, maxval - minval)
        return [output]


def _bounds(inputs: Sequence[Array]) -> tuple[int, int]:
    minval, maxval = inputs[1].item(), inputs[2].item()
    for name, bound in (("minval", minval), ("maxval", maxval)):
        if not INT32_MIN <= bound <= INT32_MAX:
            raise Cause.BAD_REQUEST.error(f"input {name} must be from {INT32_MIN} to {INT32_MAX}, but {bound} came")
    if maxval <= minval:
        raise Cause.BAD_REQUEST.error(f"input maxval must be above minval, {minval}, but {maxval} came")
    return minval, maxval
