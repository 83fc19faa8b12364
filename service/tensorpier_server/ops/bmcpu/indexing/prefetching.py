"""Asking for memory before its use. These ops wait on little else, and the processor cannot guess what is next."""

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.intrinsics import prefetch
from tensorpier_server.ops.kernels.kernel import routine

# How many rows before its use a row is prefetched.
LOOKAHEAD = 8

_CACHE_LINE = 64
# Past this many lines of a row, the processor carries on by itself.
_MOST_ROW_LINES = 8


@routine
def line_length(array: Array) -> int:
    """The elements in a cache line. It takes a division, so call it outside loops."""
    return _CACHE_LINE // array.itemsize


@routine
def prefetch_row(rows: Array, row: int, line: int) -> None:
    width = rows.shape[1]
    prefetch_span(rows, row * width, min(width, _MOST_ROW_LINES * line), line)


@routine
def prefetch_span(array: Array, start: int, length: int, line: int) -> None:
    """Any start is harmless, even one that has overflowed."""
    offset = 0
    while offset < length:
        prefetch(array, start + offset)
        offset += line
    prefetch(array, start + length - 1)
