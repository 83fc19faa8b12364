"""Refusals that many ops share."""

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.param_types import INT32_MAX


def require_shape(name: str, shape: Shape, *pattern: int | str) -> None:
    """A number in the pattern is the size that is due; a letter stands for any size."""
    if len(shape) != len(pattern) or any(
        isinstance(due, int) and size != due for size, due in zip(shape, pattern, strict=True)
    ):
        due = ", ".join(map(str, pattern))
        raise Cause.BAD_SHAPE.error(f"input {name} must have shape [{due}], but {list(shape)} came")


def require_int32_positions(name: str, length: int) -> None:
    if length > INT32_MAX:
        raise Cause.BAD_SHAPE.error(
            f"input {name} has {length} entries to choose from, but INT32 positions end at {INT32_MAX}"
        )


def resolve_axis(name: str, shape: Shape, axis: int, param: str = "axis") -> int:
    """The axis of this input, counted from the front."""
    rank = len(shape)
    if rank == 0:
        raise Cause.BAD_SHAPE.error(f"input {name} must have at least one dimension, but a scalar came")
    if not -rank <= axis < rank:
        raise Cause.BAD_REQUEST.error(
            f"param {param} must be from {-rank} to {rank - 1} for input {name} of shape {list(shape)}, but {axis} came"
        )
    return axis % rank


def checked_indices(label: str, indices: Array, valid: range) -> Array:
    """A copy of some whole numbers that is safe to index with, even if the original changes."""
    private = indices.copy()
    if private.size:
        for extreme in (private.min().item(), private.max().item()):
            if not valid.start <= extreme < valid.stop:
                due = f"from {valid.start} to {valid.stop - 1}" if valid else "within an axis that is empty"
                raise Cause.BAD_REQUEST.error(f"{label} must be {due}, but {extreme} came")
    return private.astype(np.intp, copy=False)


def sizes_in(name: str, sizes: Array, count: int, minimum: int) -> Shape:
    """The few sizes that an integer input carries."""
    if sizes.size != count:
        raise Cause.BAD_SHAPE.error(f"input {name} must hold {count} entries, but its shape is {list(sizes.shape)}")
    valid = range(minimum, INT32_MAX + 1)
    return tuple(checked_indices(f"the entries of input {name}", sizes.ravel(), valid).tolist())
