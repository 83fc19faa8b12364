"""Finding the scores above a threshold, and putting them in order: one list for each image and class."""

from typing import NamedTuple, Self

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.ranking import position_of, ranking_key
from tensorpier_server.ops.kernels.arguments import Floats1, Floats3, Ints1, Longs1, Longs2, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread

_SCORES_PER_SCAN = 1 << 18
_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)


class Detections(NamedTuple):
    """Columns of equal length. `row` counts boxes through all images: with M in each, it is image * M + box."""

    image: Array
    label: Array
    row: Array
    score: Array

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))

    def take(self, positions: Array) -> Self:
        return type(self)(*[column[positions] for column in self])


class Scores(NamedTuple):
    """A score for each box and class. There is at least one, and there are fewer than 2**31."""

    table: Array  # [outer, classes, inner], where a box's row is outer * inner + its place along `inner`
    image_of_row: Array
    images: int

    @classmethod
    def class_major(cls, scores: Array) -> Self:
        """From float32 [N, C, M]."""
        images, _, boxes = scores.shape
        return cls(scores, np.arange(images, dtype=np.int32).repeat(boxes), images)

    @classmethod
    def box_major(cls, scores: Array) -> Self:
        """From float32 [N, M, C]."""
        images, boxes, classes = scores.shape
        return cls.ragged(scores.reshape(-1, classes), np.full(images, boxes))

    @classmethod
    def ragged(cls, scores: Array, counts: Array) -> Self:
        """From float32 [R, C], and the number of consecutive rows that each image has."""
        return cls(scores[:, :, None], np.arange(len(counts), dtype=np.int32).repeat(counts), len(counts))

    @property
    def classes(self) -> int:
        return int(self.table.shape[1])

    def keys_above(self, floor: float, background: int = -1) -> Array:
        """A ranking key for each score above the floor, in any order. Its position is label * rows + row."""
        flat, parts = self.table.reshape(-1), []
        outers, classes, inners = self.table.shape

        def scan(first: int, last: int) -> None:
            keys = np.empty(min(last - first, _SCORES_PER_SCAN), np.int64)
            marks = np.empty(len(keys) // len(_BITS) + 1, np.int64)
            for start in range(first, last, len(keys)):
                some = flat[start : min(start + len(keys), last)]
                count = _scan(some, start, outers, classes, inners, floor, background, marks, keys)
                parts.append(keys[:count].copy())

        spread(len(flat), 0.15, scan)
        return np.concatenate(parts)

    def rows_of(self, keys: Array) -> Array:
        return np.remainder(position_of(keys), len(self.image_of_row))  # type: ignore[arg-type, no-any-return]

    def lists_of(self, keys: Array) -> Array:
        """The list of each key, which is image * classes + label."""
        lists = np.empty(len(keys), np.int64)
        _find_lists(keys, self.image_of_row, self.classes, lists)
        return lists

    def ranked(self, sorted_keys: Array, top_k: int | None) -> tuple[Detections, Array]:
        """The best `top_k` of each list by image, class and score, and where each list starts."""
        order, starts = grouped(self.lists_of(sorted_keys), self.images * self.classes, top_k)
        numbers, score = np.empty((3, len(order)), np.int64), np.empty(len(order), np.float32)
        _locate(sorted_keys, order, self.table, self.image_of_row, numbers, score)
        return Detections(numbers[0], numbers[1], numbers[2], score), starts


def grouped(groups: Array, count: int, limit: int | None = None) -> tuple[Array, Array]:
    """The positions of the first `limit` members of each group, group after group, and where each group starts."""
    order, starts = np.empty(len(groups), np.int64), np.zeros(count + 1, np.int64)
    _deal(groups, len(groups) if limit is None else limit, np.empty(count, np.int64), starts, order)
    return order[: starts[-1]], starts


@kernel
def _scan(
    scores: Floats1,
    start: int,
    outers: int,
    classes: int,
    inners: int,
    floor: Single,
    background: int,
    marks: Out[Longs1],
    keys: Out[Longs1],
) -> int:
    """Few scores pass. So a vector loop first marks them as bits, and lists the runs that have any, with no branch."""
    marked = count = 0
    for first in range(0, len(scores), len(_BITS)):
        bits = np.uint32(0)
        for bit in range(min(len(_BITS), len(scores) - first)):
            bits = np.uint32(bits | _BITS[bit] * (scores[np.uint64(first + bit)] > floor))
        marks[np.uint64(marked)] = first << 32 | int(bits)
        marked += bits != 0
    for mark in marks[:marked]:
        left = mark & 0xFFFFFFFF
        while left:
            place = (mark >> 32) + _lowest_bit(left)
            lane, inner = _divided(start + place, inners)
            outer, label = _divided(lane, classes)
            keys[count] = ranking_key(scores[place], (label * outers + outer) * inners + inner)
            count += label != background
            left &= left - 1
    return count


@kernel
def _find_lists(keys: Longs1, image_of_row: Ints1, classes: int, lists: Out[Longs1]) -> None:
    for at in range(len(keys)):
        label, row = _divided(position_of(keys[at]), len(image_of_row))
        lists[at] = image_of_row[row] * classes + label


@kernel
def _locate(
    keys: Longs1, order: Longs1, table: Floats3, image_of_row: Ints1, numbers: Out[Longs2], score: Out[Floats1]
) -> None:
    for at in range(len(order)):
        label, row = _divided(position_of(keys[order[at]]), len(image_of_row))
        outer, inner = _divided(row, table.shape[2])
        numbers[0, at], numbers[1, at], numbers[2, at] = image_of_row[row], label, row
        score[at] = table[outer, label, inner]


@kernel
def _deal(groups: Longs1, limit: int, free: Out[Longs1], starts: Out[Longs1], order: Out[Longs1]) -> None:
    for group in groups:
        starts[group + 1] += 1
    for group in range(len(free)):
        free[group] = starts[group]
        starts[group + 1] = starts[group] + min(starts[group + 1], limit)
    for position, group in enumerate(groups):
        if free[group] < starts[group + 1]:
            order[free[group]] = position
            free[group] += 1


@routine
def _divided(number: int, divisor: int) -> tuple[int, int]:
    """`divmod` below 2**32, without its care for signs."""
    quotient = int(np.int64(np.uint32(number) // np.uint32(divisor)))
    return quotient, number - quotient * divisor


@routine
def _lowest_bit(bits: int) -> int:
    """Read from the exponent of that bit alone as a float."""
    return int((np.float32(bits & -bits).view(np.int32) >> 23 & 0xFF) - 127)
