"""Cutting work on a tensor into tiles."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tensorpier.protocol.tensors import Shape
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import checkpoint

Tile: TypeAlias = tuple[slice, ...]


def even_part(length: int, most: int) -> int:
    """The length of each of the fewest equal parts that are no longer than `most`. At least 1."""
    return math.ceil(length / math.ceil(length / max(most, 1))) if length else 1


def parts(length: int, step: int) -> Iterator[slice]:
    """The run can be stopped between two of them."""
    for start in range(0, length, step):
        checkpoint()
        yield slice(start, min(start + step, length))


def spread_tiles(
    shape: Shape, sides: Shape, nanoseconds_each: float, task: Callable[[Tile], object], in_turn: bool = False
) -> None:
    """`in_turn` keeps them on this thread, for a task that has threads of its own."""
    counts = [math.ceil(length / side) for length, side in zip(shape, sides, strict=True)]

    def work(first: int, last: int) -> None:
        for number in range(first, last):
            checkpoint()
            tile: Tile = ()
            for length, side, count in zip(shape[::-1], sides[::-1], counts[::-1], strict=True):
                number, position = divmod(number, count)
                tile = (slice(position * side, min((position + 1) * side, length)), *tile)
            task(tile)

    if in_turn:
        work(0, math.prod(counts))
    else:
        spread(math.prod(counts), nanoseconds_each, work)
