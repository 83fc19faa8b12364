"""Working memory for the convolutions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.kernel import LANES
from tensorpier_server.ops.operands import FP32


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def rounded_up(size: int, multiple: int) -> int:
    return pieces(size, multiple) * multiple


def even_piece(size: int, most: int, multiple: int) -> int:
    """The length that cuts `size` into the fewest pieces of at most `most`, as evenly as `multiple` allows."""
    return rounded_up(pieces(size, pieces(size, max(most // multiple, 1) * multiple)), multiple)


def aligned_floats(count: int) -> Array:
    """They start on a cache line, so that no vector straddles two."""
    memory = np.empty(count + LANES, FP32)
    start = -memory.ctypes.data // FP32.itemsize % LANES
    return memory[start : start + count]


@dataclass(slots=True)
class Bench:
    """One thread's arrays, and the block of the input that they were last filled from."""

    arrays: list[Array]
    block: int = -1


class Benches:
    """Made on the calling thread, whose heap keeps the pages for the next call."""

    def __init__(self, threads: int, *sizes: int) -> None:
        *starts, total = accumulate((rounded_up(size, LANES) for size in sizes), initial=0)
        self._idle = [
            Bench([memory[start : start + size] for start, size in zip(starts, sizes, strict=True)])
            for memory in aligned_floats(threads * total).reshape(threads, total)
        ]

    @contextmanager
    def borrowed(self) -> Iterator[Bench]:
        bench = self._idle.pop()
        try:
            yield bench
        finally:
            self._idle.append(bench)
