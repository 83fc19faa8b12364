"""Cutting sizes into pieces, and lining memory up with the cache."""

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.kernel import LANES, routine
from tensorpier_server.ops.operands import FP32


@routine
def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def rounded_up(size: int, multiple: int) -> int:
    return pieces(size, multiple) * multiple


def even_piece(size: int, most: int, multiple: int) -> int:
    """The length that cuts `size` into the fewest pieces of at most `most`, as evenly as `multiple` allows."""
    return rounded_up(pieces(size, pieces(size, max(most // multiple, 1) * multiple)), multiple)


@routine
def line_start(floats: Array) -> int:
    """Where its first whole cache line starts. From there on, no vector straddles two."""
    return int(-(np.int64(floats.ctypes.data) // 4) % LANES)


def aligned_floats(count: int) -> Array:
    memory = np.empty(count + LANES, FP32)
    return memory[line_start(memory) :][:count]
