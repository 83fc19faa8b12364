"""What the ops of this family declare and refuse alike."""

import math
from collections.abc import Sequence

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import FP32, DType
from tensorpier_server.ops.params import P


class ImageOp(OpDefinition[P]):
    """Its outputs are FP32, whatever came in."""

    def dtype(self, dtypes: Sequence[DType], params: P) -> list[DType]:
        return [FP32] * len(self.output_names(len(dtypes), params))


def require_pixels(shape: Shape, lengths: Shape) -> None:
    """`lengths` are the spatial axes in the shape of input x."""
    if 0 in lengths:
        raise Cause.BAD_SHAPE.error(f"input x must have no empty spatial axis, but its shape is {list(shape)}")


def require_size_entries(shape: Shape, count: int) -> None:
    if math.prod(shape) != count:
        raise Cause.BAD_SHAPE.error(f"input size must hold {count} entries, but its shape is {list(shape)}")


def positive_lengths(label: str, lengths: Shape) -> Shape:
    if min(lengths) < 1:
        raise Cause.BAD_REQUEST.error(f"{label} must give output lengths of at least 1, but {list(lengths)} came")
    return lengths
