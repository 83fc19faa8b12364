"""Turning a caller's indices into positions: private int32 numbers of slices, which kernels may trust.

Positions mean nothing if there are more slices than int32 can number. `as_slices` refuses such data.
"""

import math
from typing import NoReturn

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.checks import checked_indices
from tensorpier_server.ops.kernels.arguments import Elements2, Ints1, Out
from tensorpier_server.ops.kernels.kernel import kernel_for
from tensorpier_server.ops.kernels.threads import spread

_INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


def axis_positions(name: str, indices: Array, size: int, *, wraps: bool = True) -> Array:
    """The positions on one axis, in the shape of the indices."""
    # Fresh pages from np.zeros would fault twice: when read, and again when written.
    positions = np.full(indices.shape, 0, np.int32)
    valid = range(-size if wraps else 0, size)
    _add_axis(f"the values of input {name}", indices.reshape(-1, 1), 0, valid, positions.reshape(-1))
    return positions


def tuple_positions(tuples: Array, sizes: Shape, batches: int = 1) -> Array:
    """A flat position for each tuple of coordinates on the last axis.

    The tuples fall into equal batches, each of which addresses its own block of these sizes.
    """
    tuples = tuples.reshape(math.prod(tuples.shape[:-1]), len(sizes))
    if not tuples.size:
        return np.empty(0, np.int32)
    positions = np.empty(len(tuples), np.int32)
    positions.reshape(batches, -1).T[...] = np.arange(batches, dtype=np.int32)
    for column, size in enumerate(sizes):
        _add_axis(f"coordinate {column} of input indices", tuples, column, range(-size, size), positions)
    return positions


def refuse_indices(label: str, indices: Array, valid: range) -> NoReturn:
    """Finds the index that a kernel objected to."""
    checked_indices(label, indices, valid)
    raise Cause.BAD_REQUEST.error(f"{label} changed while the op ran")


def _add_axis(label: str, tuples: Array, column: int, valid: range, positions: Array) -> None:
    if tuples.dtype not in _INDEX_TYPES or not tuples.flags.c_contiguous:
        tuples, column = checked_indices(label, tuples[:, column : column + 1], valid), 0

    def task(first: int, last: int) -> None:
        if not _fold_in(tuples[first:last], column, valid.start, valid.stop, positions[first:last]):
            refuse_indices(label, tuples[first:last, column], valid)

    spread(len(positions), 0.5, task)


@kernel_for(*_INDEX_TYPES)
def _fold_in(tuples: Elements2, column: int, lowest: int, size: int, positions: Out[Ints1]) -> bool:
    """Extends each position by one more axis. Returns whether every index was valid."""
    valid = True
    for i in range(len(positions)):
        index = tuples[i, np.uint64(column)]
        valid &= (lowest <= index) & (index < size)
        positions[i] = positions[i] * size + (index + size if index < 0 else index)
    return valid
