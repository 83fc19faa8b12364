"""Suppression that lowers the scores of overlapping boxes: Gaussian soft NMS, and matrix NMS."""

import math

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.boxes import box_at, box_in, greater, iou, lesser, put_box
from tensorpier_server.ops.bmcpu.maths.ranking import position_of, ranking_key
from tensorpier_server.ops.bmcpu.maths.scalars import exp
from tensorpier_server.ops.kernels.arguments import Bytes1, Doubles1, Floats1, Floats2, Ints1, Longs1, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import checkpoint, stop_flag

_ZERO, _ONE, _DROPPED = np.float32(0), np.float32(1), np.float32(np.nan)
_BLOCK = 16


def soft_nms(
    boxes: Array, scores: Array, threshold: float, sigma: float, floor: float, limit: int
) -> tuple[Array, Array]:
    """The positions of the boxes selected, in that order, and their scores by then. Of equal scores the first wins.

    A selected box drops those whose IoU with it is at least `threshold`, and decays the others, which are dropped once
    they are no longer above `floor`.
    """
    room = min(limit, len(boxes))
    heap, seen, squares = np.empty(len(boxes), np.int64), np.zeros(len(boxes), np.int32), np.zeros(len(boxes))
    scratch = heap, seen, squares, np.zeros((6, room + _BLOCK), np.float32)
    selected, recorded = np.empty(room, np.int64), np.empty(room, np.float32)
    count = _select_softly(boxes, scores, threshold, sigma, floor, *scratch, stop_flag(), selected, recorded)
    checkpoint()
    return selected[:count], recorded[:count]


def matrix_decay(boxes: Array, starts: Array, offset: int, sigma: float | None) -> Array:
    """The factor for each box's score, in lists that are in score order. Without `sigma` the decay is linear."""
    lengths = starts[1:] - starts[:-1]
    longest = int(lengths.max())
    factors = np.empty(len(boxes), np.float32)

    def decay(first: int, last: int) -> None:
        columns, gaussian = np.empty((6, longest), np.float32), sigma is not None
        _decay(boxes, starts[first : last + 1], offset, gaussian, sigma or 0.0, columns, stop_flag(), factors)

    spread(len(lengths), (lengths * (20 + lengths / 4)).mean(), decay)
    return factors


@kernel
def _select_softly(
    boxes: Floats2,
    scores: Floats1,
    threshold: Single,
    sigma: float,
    floor: Single,
    heap: Out[Longs1],
    seen: Out[Ints1],
    squares: Out[Doubles1],
    columns: Out[Floats2],
    flag: Bytes1,
    selected: Out[Longs1],
    recorded: Out[Floats1],
) -> int:
    """Scores only fall, so a box is brought up to date only when it is on top of the heap.

    `squares` is the sum of its squared IoUs with the selected boxes that it has `seen`.
    """
    size, count, terms = len(boxes), 0, columns[5]
    for row in range(size - 1, -1, -1):
        _sink(heap, size, row, ranking_key(scores[row], row))
    while size and count < len(selected) and not stopped(flag):
        row = position_of(heap[0])
        box, total = box_at(boxes, row, _ZERO, False), squares[row]
        for first in range(seen[row], count, _BLOCK):
            for lane in range(_BLOCK):
                overlap = iou(box, box_in(columns, first + lane), _ZERO, False)
                terms[lane] = overlap * overlap if overlap < threshold else _DROPPED
            for lane in range(min(_BLOCK, count - first)):
                total += terms[lane]
            if math.isnan(total):
                break
        seen[row], squares[row] = count, total
        score = np.float32(scores[row] * math.exp(-total / (2 * sigma)))
        key = ranking_key(score, row)
        if score > floor and key == heap[0]:
            put_box(columns, count, box)
            selected[count], recorded[count] = row, score
            count += 1
        if not score > floor or key == heap[0]:
            size -= 1
            key = heap[size]
        _sink(heap, size, 0, key)
    return count


@routine
def _sink(heap: Longs1, size: int, hole: int, key: int) -> None:
    """Puts the key into the hole or below it, in a binary heap whose least key is on top."""
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        child += heap[min(child + 1, size - 1)] < heap[child]
        if key <= heap[child]:
            break
        heap[hole], hole = heap[child], child
    heap[hole] = key


@kernel
def _decay(
    boxes: Floats2,
    starts: Longs1,
    offset: Single,
    gaussian: bool,
    sigma: Single,
    columns: Out[Floats2],
    flag: Bytes1,
    factors: Out[Floats1],
) -> None:
    """Each box in turn updates the later ones' largest IoU and least factor, so the matrix itself is never held."""
    for group in range(len(starts) - 1):
        largest, least = columns[5], factors[starts[group] : starts[group + 1]]
        for place in range(len(least)):
            put_box(columns, place, box_at(boxes, starts[group] + place, offset, True))
            # The least Gaussian factor is found through its exponent.
            largest[place], least[place] = _ZERO, _ZERO if gaussian else _ONE
        for place in range(len(least)):
            if stopped(flag):
                return
            box, own = box_in(columns, place), largest[place]
            for later in range(place + 1, len(least)):
                at, overlap = np.uint64(later), iou(box, box_in(columns, later), offset, True)
                factor = (own * own - overlap * overlap) * sigma if gaussian else (_ONE - overlap) / (_ONE - own)
                largest[at], least[at] = greater(overlap, largest[at]), lesser(factor, least[at])
            if gaussian:
                least[place] = exp(least[place])
