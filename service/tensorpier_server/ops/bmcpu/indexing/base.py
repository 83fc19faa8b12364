"""What the indexing ops have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import zip_longest

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Shape
from tensorpier_server.ops.definition import OpDefinition
from tensorpier_server.ops.operands import DType
from tensorpier_server.ops.params import P

MAX_RANK = 8

INDEX_RULE = "On an axis of size n, an index is from -n to n - 1, and a negative one counts from the end."
MASK_RULE = "An element is set unless it equals 0, so NaN is set and -0.0 is not."
UNCHECKED_INDICES = (
    "We wrap a negative index and refuse one out of range; the vendor's library follows both out of the tensor."
)


class IndexingOp(OpDefinition[P]):
    """Its tensors have at most `MAX_RANK` dimensions, and its output has the type of its first input by default."""

    @abstractmethod
    def output_shapes(self, shapes: Sequence[Shape], params: P) -> list[Shape]:
        """What `reshape` returns."""

    def reshape(self, shapes: Sequence[Shape], params: P) -> list[Shape]:
        for declared, shape in zip(self.inputs_for(len(shapes), params), shapes, strict=True):
            require_rank(f"input {declared.name}", shape, 0)
        outputs = self.output_shapes(shapes, params)
        for shape in outputs:
            require_rank("the output", shape, 0)
        return outputs

    def dtype(self, dtypes: Sequence[DType], params: P) -> list[DType]:
        return [dtypes[0]]


def require_rank(label: str, shape: Shape, least: int) -> None:
    if len(shape) > MAX_RANK:
        raise Cause.BAD_SHAPE.error(f"{label} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if len(shape) < least:
        raise Cause.BAD_SHAPE.error(f"{label} must have rank {least} or more, but its shape is {list(shape)}")


def require_coordinates(which_axis: str, count: int, addressed: Shape) -> None:
    if not 1 <= count <= len(addressed):
        raise Cause.BAD_SHAPE.error(
            f"the {which_axis} axis of input indices must hold from 1 to {len(addressed)} coordinates, "
            f"to address axes of sizes {list(addressed)}, but it holds {count}"
        )


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_shape(label: str, shapes: Sequence[Shape]) -> Shape:
    """By numpy's rule. Its own function fails on sizes that no array can have."""
    columns = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in columns):
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise Cause.BAD_SHAPE.error(f"{label} must broadcast together, but their shapes are {listed}")
    return tuple(max(sizes, default=1) for sizes in reversed(columns))
