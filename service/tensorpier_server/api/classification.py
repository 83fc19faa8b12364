"""Triton's classification extension: the k largest values of an output, as `value:index[:label]`."""

import math
from collections.abc import Sequence

import numpy as np

from tensorpier.protocol.element_types import ElementType
from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import MAX_STRINGS, Array, Shape
from tensorpier_server.spec.tensors import result_too_large
from tensorpier_server.tenants.in_flight import ByteReservation
from tensorpier_server.tenants.offloading import off_loop_if
from tensorpier_server.tenants.turns import next_turn

# A sort takes many times the memory of what it sorts, so it is given this many values at a time.
_SORTED_VALUES = 1 << 18
_LOOP_VALUES = 4096  # more are sorted on a thread
_PIECE_STRINGS = 1024  # about a millisecond of formatting
_LENGTH_BYTES = 4


def result_shape(label: str, scores: Array, count: int, by_rows: bool) -> Shape:
    """The shape of the classification, if the output can have one. A row's values are indexed flat."""
    element = ElementType.of(scores.dtype)
    if not element.in_open_protocol or element in (ElementType.BYTES, ElementType.BOOL):
        raise Cause.BAD_DTYPE.error(f"{label} is {element.name}, but classification needs real numbers")
    rows = scores.shape[: int(by_rows)]
    shape = (*rows, min(count, math.prod(scores.shape[len(rows) :])))
    if math.prod(shape) > MAX_STRINGS:
        raise Cause.TOO_LARGE.error(
            f"the classification of {label} would be {math.prod(shape)} strings; the limit is {MAX_STRINGS}"
        )
    return shape


async def classify(
    scores: Array, shape: Shape, labels: Sequence[str], spent: int, limit: int, reservation: ByteReservation
) -> Array:
    """The strings, whose bytes are added to the `reservation`. Other outputs have `spent` bytes of the `limit`."""
    classes = np.empty(math.prod(shape), np.object_)
    if not classes.size:
        return classes.reshape(shape)
    table = scores.reshape(math.prod(shape[:-1]), -1)
    form = "%d:%d" if table.dtype.kind in "iu" else "%f:%d"
    step, done = max(1, _SORTED_VALUES // table.shape[1]), 0
    for start in range(0, len(table), step):
        rows = table[start : start + step]
        values, indices = await off_loop_if(rows.size > _LOOP_VALUES, reservation.caller, _largest, rows, shape[-1])
        for first in range(0, values.size, _PIECE_STRINGS):
            if done:
                await next_turn()
            piece, size = slice(first, first + _PIECE_STRINGS), 0
            for value, index in zip(values.flat[piece].tolist(), indices.flat[piece].tolist(), strict=True):
                text = form % (value, index)
                string = (f"{text}:{labels[index]}" if index < len(labels) and labels[index] else text).encode()
                classes[done] = string
                done += 1
                size += classes.itemsize + len(string)
                spent += _LENGTH_BYTES + len(string)
                if spent > limit:
                    raise result_too_large(f"at least {spent}", limit)
            reservation.grow(size, has_run=True)
    return classes.reshape(shape)


def _largest(rows: Array, count: int) -> tuple[Array, Array]:
    """The values and their indices, best first. Of equal ones the lower index wins, and NaN comes last."""
    best = np.empty((len(rows), 0), np.intp)
    each_row = np.arange(len(rows))[:, None]
    step = max(count, _SORTED_VALUES)
    for start in range(0, rows.shape[1], step):
        fresh = np.arange(start, min(start + step, rows.shape[1]))
        candidates = np.hstack([best, np.broadcast_to(fresh, (len(rows), len(fresh)))])
        values = rows[each_row, candidates]
        # Negating the lowest integer, or an unsigned one, would wrap.
        keys = ~values if values.dtype.kind in "iu" else -values.astype(np.float64)
        best = candidates[each_row, np.argsort(keys, kind="stable")[:, :count]]
    return rows[each_row, best], best
