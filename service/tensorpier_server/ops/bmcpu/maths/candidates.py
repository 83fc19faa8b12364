"""Finding the scores above a threshold, and putting them in order for each image and class."""

from typing import NamedTuple, Self

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.ranking import position_of, ranking_key
from tensorpier_server.ops.kernels.arguments import Floats1, Floats3, Ints1, Longs1, Longs2, Out
from tensorpier_server.ops.kernels.kernel import kernel


class Detections(NamedTuple):
    """Columns of equal length. `row` counts boxes through all images: with M in each, it is image * M + box."""

    image: Array
    label: Array
    row: Array
    score: Array

    def take(self, positions: Array) -> Self:
        return self._make(column.take(positions) for column in self)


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

    def keys_above(self, floor: float, background: int) -> Array:
        """A ranking key for each score above the floor. Of equal scores the lower class ranks first, then the row."""
        places = np.flatnonzero(self.table > np.float32(floor))
        return places[: _to_keys(self.table, background, places)]

    def located(self, keys: Array) -> Detections:
        numbers, score = np.empty((3, len(keys)), np.int64), np.empty(len(keys), np.float32)
        _locate(keys, self.table, self.image_of_row, numbers, score)
        return Detections(numbers[0], numbers[1], numbers[2], score)


def grouped(groups: Array, count: int, limit: int | None = None) -> tuple[Array, Array]:
    """The positions of the first `limit` members of each group, group after group, and where each group starts."""
    sizes = np.bincount(groups, minlength=count)
    starts = np.zeros(count + 1, np.int64)
    np.cumsum(sizes if limit is None else np.minimum(sizes, limit), out=starts[1:])
    order = np.empty(starts[-1], np.int64)
    _deal(groups, starts[1:], starts[:-1].copy(), order)
    return order, starts


@kernel
def _to_keys(table: Floats3, background: int, places: Out[Longs1]) -> int:
    outers, classes, inners = table.shape
    count = 0
    for place in places:
        lane, inner = divmod(place, inners)
        outer, label = divmod(lane, classes)
        places[count] = ranking_key(table[outer, label, inner], (label * outers + outer) * inners + inner)
        count += label != background
    return count


@kernel
def _locate(keys: Longs1, table: Floats3, image_of_row: Ints1, numbers: Out[Longs2], score: Out[Floats1]) -> None:
    for at in range(len(keys)):
        label, row = divmod(position_of(keys[at]), len(image_of_row))
        outer, inner = divmod(row, table.shape[2])
        numbers[0, at], numbers[1, at], numbers[2, at] = image_of_row[row], label, row
        score[at] = table[outer, label, inner]


@kernel
def _deal(groups: Longs1, ends: Longs1, free: Out[Longs1], order: Out[Longs1]) -> None:
    for position in range(len(groups)):
        group = groups[position]
        if free[group] < ends[group]:
            order[free[group]] = position
            free[group] += 1
