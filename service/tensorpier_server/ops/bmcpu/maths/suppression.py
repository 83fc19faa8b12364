"""Greedy non-maximum suppression, in tiles, so that its memory grows only with the number of boxes."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.run_context import checkpoint

# Given boxes [A, 4] and [B, 4], whether each of the first would suppress each of the second.
OverlapTest: TypeAlias = Callable[[Array, Array], Array]

_CANDIDATES_PER_TILE = 96
_KEPT_PER_TILE = 256
_SCORES_PER_PASS = 1 << 18


def nms_per_class(boxes: Array, scores: Array, floor: np.float32, limit: int, suppresses: OverlapTest) -> Array:
    """Rows of (image, class, box) that survive among boxes [N, B, 4] whose scores [N, C, B] are above `floor`.

    `scores` is not empty.
    """
    _, classes, box_count = scores.shape
    lanes = scores.reshape(-1, box_count)
    lanes_per_pass = max(1, _SCORES_PER_PASS // box_count)
    rows = []
    for first_lane in range(0, len(lanes), lanes_per_pass):
        some_scores = lanes[first_lane : first_lane + lanes_per_pass].ravel()
        candidates = np.flatnonzero(some_scores > floor)
        order = np.lexsort((-some_scores[candidates], candidates // box_count))
        lane, box = np.divmod(candidates[order] + first_lane * box_count, box_count)
        kept = greedy_nms(boxes[lane // classes, box], lane, limit, suppresses)
        rows.append(np.stack([*np.divmod(lane[kept], classes), box[kept]], axis=1, dtype=np.int32))
    return np.concatenate(rows)


def greedy_nms(boxes: Array, groups: Array, limit: int, suppresses: OverlapTest) -> Array:
    """The positions of the boxes that no kept box before them in their group suppresses; at most `limit` a group.

    `groups` ascends. A tile may span many groups, so small groups cost no more per box than large ones.
    """
    kept = np.empty(len(boxes), np.intp)
    kept_count = start = 0
    while start < len(boxes):
        checkpoint()
        group_start, group_end = np.searchsorted(groups, [groups[start], groups[start] + 1])
        rivals = kept[np.searchsorted(kept[:kept_count], group_start) : kept_count]
        if len(rivals) >= limit:
            start = int(group_end)
            continue

        tile = slice(start, start + _CANDIDATES_PER_TILE)
        dropped = np.zeros(len(boxes[tile]), bool)
        continuing = boxes[tile][: group_end - start]
        for first in range(0, len(rivals), _KEPT_PER_TILE):
            some_rivals = boxes[rivals[first : first + _KEPT_PER_TILE]]
            dropped[: len(continuing)] |= suppresses(some_rivals, continuing).any(axis=0)

        clashes = suppresses(boxes[tile], boxes[tile]) & (groups[tile, None] == groups[tile])
        for offset in range(len(dropped)):
            if not dropped[offset]:
                kept[kept_count] = start + offset
                kept_count += 1
                dropped |= clashes[offset]
        start = tile.stop

    # A group can pass its limit within a tile.
    kept = kept[:kept_count]
    rank_in_group = np.arange(kept_count) - np.searchsorted(groups[kept], groups[kept])
    return kept[rank_in_group < limit]
