"""The rules on types and ranks that these ops share."""

from collections.abc import Sequence

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Shape
from tensorpier_server.ops.operands import FP32, Accepted, DType, Input

FLOATS = Accepted(
    "float",
    "FP32, FP16, BF16 or FP64",
    frozenset({ElementType.FP32, ElementType.FP16, ElementType.BF16, ElementType.FP64}),
)
ROUNDING_NOTE = (
    "It works in FP32 and rounds once, to the inputs' type. FP64 is rounded to FP32 first, and counts as that."
)


def result_type(dtype: DType) -> DType:
    return FP32 if dtype == ElementType.FP64.dtype else dtype


def common_type(inputs: Sequence[Input], dtypes: Sequence[DType]) -> DType:
    """The result's type, for inputs that must all have one type."""
    for declared, dtype in zip(inputs, dtypes, strict=False):
        if result_type(dtype) != result_type(dtypes[0]):
            due, came = ElementType.of(dtypes[0]).name, ElementType.of(dtype).name
            raise Cause.BAD_DTYPE.error(
                f"input {declared.name} must hold {due} as {inputs[0].name} does, but {came} came"
            )
    return result_type(dtypes[0])


def require_batched(name: str, shape: Shape, *axes: str) -> None:
    """These axes, with or without a batch in front."""
    if len(shape) not in (len(axes), len(axes) + 1):
        listed = ", ".join(axes)
        raise Cause.BAD_SHAPE.error(f"input {name} must have shape [{listed}] or [B, {listed}], but {list(shape)} came")
