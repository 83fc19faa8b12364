"""Anchors repeated over the cells of a map, each with a score and deltas."""

from tensorpier_server.ops.bmcpu.maths.decoding import Four, four_at
from tensorpier_server.ops.kernels.arguments import Floats1, Floats3
from tensorpier_server.ops.kernels.kernel import routine


@routine
def anchor_and_deltas(position: int, anchors: Floats1, xs: Floats1, ys: Floats1, deltas: Floats3) -> tuple[Four, Four]:
    """`position` counts over anchors, rows and columns. `xs` and `ys` say where each column and row lies."""
    line, column = divmod(position, len(xs))
    anchor, row = divmod(line, len(ys))
    x1, y1, x2, y2 = four_at(anchors, anchor)
    x, y, moves = xs[column], ys[row], deltas[4 * anchor :]
    return (x1 + x, y1 + y, x2 + x, y2 + y), four_at(moves[:, row, column], 0)


def at_most(count: int, *limits: int) -> int:
    """A limit of 0 or less is no limit."""
    return min(count, *(limit if limit > 0 else count for limit in limits))
