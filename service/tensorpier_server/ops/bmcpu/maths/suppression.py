"""Greedy non-maximum suppression of boxes that are already in score order.

Kept boxes lie in blocks, against which a candidate is tested with vector instructions. A list that keeps very
many is started again, divided into cells of nearby boxes, so that a candidate can skip the cells it does not reach.
"""

import math
from typing import NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.boxes import Box, box_at, box_in, greater, iou, lesser, put_box
from tensorpier_server.ops.bmcpu.maths.ranking import by_score
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats1, Floats2, Floats3, Ints1, Longs1, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import stop_flag

_BLOCK = 16
_LANES = np.arange(_BLOCK, dtype=np.float32)
# Up to this many kept boxes, a list is quicker as one cell.
_MOST_IN_ONE_CELL = 2048


class Overlap(NamedTuple):
    """When a kept box suppresses a later one: their IoU is above `threshold`, or also equal to it if `inclusive`.

    Boxes that do not meet have an IoU of 0, which is above a negative threshold.
    """

    threshold: float
    offset: int = 0  # added to each side of a box
    inclusive: bool = False
    eta: float = 1  # if below 1, each kept box multiplies a threshold that is above 0.5 by this
    paddle: bool = False  # Paddle's IoU, where NaN suppresses too


def greedy_nms(boxes: Array, rule: Overlap, limit: int | None = None, starts: Array | None = None) -> Array:
    """The ascending positions of the float32 corner boxes [K, 4] that no kept box before them suppresses.

    With int64 `starts`, each `boxes[starts[i] : starts[i + 1]]` is a list of its own. A list keeps at most `limit`.
    """
    edges = np.array([0, len(boxes)]) if starts is None else starts
    lengths = edges[1:] - edges[:-1]
    most = len(boxes) if limit is None else min(len(boxes), limit)
    room = min(most, _MOST_IN_ONE_CELL)
    one_cell, kept = np.zeros(len(boxes), np.int32), np.zeros(len(boxes), np.uint8)

    def in_one_cell(first: int, last: int) -> None:
        _mark_kept(boxes, edges[first : last + 1], rule, room, one_cell, 1, room // _BLOCK + 1, kept)

    spread(len(lengths), len(boxes) * (10 + min(lengths.max(initial=0), room) / 8) / max(len(lengths), 1), in_one_cell)
    if room < most:
        long_lists = [slice(*edges[group : group + 2]) for group in np.flatnonzero(lengths > room)]
        crowded = [members for members in long_lists if np.count_nonzero(kept[members]) == room]

        def again_in_cells(first: int, last: int) -> None:
            for members in crowded[first:last]:
                some, kept[members] = boxes[members], 0
                _mark_kept(some, np.array([0, len(some)]), rule, most, *_cells(some), kept[members])

        spread(len(crowded), room * room, again_in_cells)
    return kept.view(bool).nonzero()[0]


def _mark_kept(
    boxes: Array, starts: Array, rule: Overlap, limit: int, cell_of: Array, cells: int, cell_blocks: int, kept: Array
) -> None:
    threshold = np.float32(rule.threshold)
    if rule.inclusive:
        threshold = np.nextafter(threshold, np.float32(-np.inf))
    test = threshold, np.float32(rule.offset), np.float32(rule.eta), rule.paddle
    filled, hulls = np.zeros(cells, np.int64), np.zeros((cells, 4), np.float32)
    blocks = np.zeros((cells * cell_blocks, 5, _BLOCK), np.float32)
    _suppress(boxes, starts, *test, limit, cell_of, cell_blocks, filled, hulls, blocks, stop_flag(), kept)


def _cells(boxes: Array) -> tuple[Array, int, int]:
    """Each box's cell, the number of cells, and the blocks that one needs: strips along x, each cut along y."""
    # This size balances the test of every cell's hull against that of the boxes in a few cells.
    cell_blocks = 2 * math.isqrt(len(boxes)) // _BLOCK
    size = cell_blocks * _BLOCK
    strip_size = size * math.isqrt(len(boxes) // size)
    order = by_score(boxes[:, 0] + boxes[:, 2])
    across = boxes[:, 1] + boxes[:, 3]
    cell_of = np.empty(len(boxes), np.int32)
    for first in range(0, len(boxes), strip_size):
        strip = order[first : first + strip_size]
        cell_of[strip[by_score(across[strip])]] = np.arange(first, first + len(strip)) // size
    return cell_of, len(boxes) // size + 1, cell_blocks


@kernel
def _suppress(
    boxes: Floats2,
    starts: Longs1,
    first_threshold: Single,
    offset: Single,
    eta: Single,
    paddle: bool,
    limit: int,
    cell_of: Ints1,
    cell_blocks: int,
    filled: Out[Longs1],
    hulls: Out[Floats2],
    blocks: Out[Floats3],
    flag: Bytes1,
    kept: Out[Bytes1],
) -> None:
    """A cell holds `filled` kept boxes, all within its hull.

    Skipping cells would be wrong for a negative threshold, but that never keeps enough boxes for a list to get cells.
    """
    for group in range(len(starts) - 1):
        threshold, count, cells = first_threshold, 0, 0
        for row in range(starts[group], starts[group + 1]):
            if count == limit or stopped(flag):
                break
            box, own = box_at(boxes, row, offset, paddle), int(np.int64(cell_of[row]))
            cells = max(cells, own + 1)
            # Its own cell is the likeliest to suppress it.
            for step in range(own, own + cells):
                cell = step if step < cells else step - cells
                if (step == own or _reaches(box, hulls[cell], offset)) and _suppressed(
                    box, blocks[cell * cell_blocks :], filled[cell], threshold, offset, paddle
                ):
                    break
            else:
                _widen(hulls[own], box, filled[own] == 0)
                put_box(blocks[own * cell_blocks + filled[own] // _BLOCK], filled[own] % _BLOCK, box)
                filled[own] += 1
                kept[row] = 1
                count += 1
                if eta < 1 and threshold > 0.5:
                    threshold *= eta
        for cell in range(cells):
            filled[cell] = 0


@routine
def _suppressed(box: Box, blocks: Floats3, count: int, threshold: Single, offset: Single, paddle: bool) -> bool:
    for number in range((count + _BLOCK - 1) // _BLOCK):
        block, lanes, found = blocks[number], np.float32(count - number * _BLOCK), False
        for lane in range(_BLOCK):
            found |= (_LANES[lane] < lanes) & (not iou(box, box_in(block, lane), offset, paddle) <= threshold)
        if found:
            return True
    return False


@routine
def _reaches(box: Box, hull: Floats1, offset: Single) -> bool:
    gap = greater(greater(box[0] - hull[2], hull[0] - box[2]), greater(box[1] - hull[3], hull[1] - box[3]))
    return bool(gap <= offset)


@routine
def _widen(hull: Floats1, box: Box, empty: bool) -> None:
    for axis in range(2):
        hull[axis] = box[axis] if empty else lesser(box[axis], hull[axis])
        hull[axis + 2] = box[axis + 2] if empty else greater(box[axis + 2], hull[axis + 2])
