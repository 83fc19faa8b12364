"""Greedy non-maximum suppression of boxes that are already in score order."""

from typing import NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.boxes import Box, box_at, iou
from tensorpier_server.ops.kernels.arguments import Bytes1, Floats2, Floats3, Longs1, Out, Single
from tensorpier_server.ops.kernels.intrinsics import stopped
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.run_context import stop_flag

_BLOCK = 16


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
    bounds = np.array([0, len(boxes)]) if starts is None else starts
    lengths = bounds[1:] - bounds[:-1]
    room = int(lengths.max(initial=0))
    room = room if limit is None else min(room, limit)
    threshold = np.float32(rule.threshold)
    if rule.inclusive:
        threshold = np.nextafter(threshold, np.float32(-np.inf))
    kept = np.zeros(len(boxes), np.uint8)

    def suppress(first: int, last: int) -> None:
        blocks = np.zeros((room // _BLOCK + 1, 5, _BLOCK), np.float32)
        some = bounds[first : last + 1]
        _suppress(boxes, some, threshold, rule.offset, rule.eta, rule.paddle, room, blocks, stop_flag(), kept)

    spread(len(lengths), len(boxes) * (10 + room / 16) / max(len(lengths), 1), suppress)
    return kept.view(bool).nonzero()[0]


@kernel
def _suppress(
    boxes: Floats2,
    starts: Longs1,
    first_threshold: Single,
    offset: Single,
    eta: Single,
    paddle: bool,
    limit: int,
    blocks: Out[Floats3],
    flag: Bytes1,
    kept: Out[Bytes1],
) -> None:
    for group in range(len(starts) - 1):
        threshold, count = first_threshold, 0
        for row in range(starts[group], starts[group + 1]):
            if count == limit or stopped(flag):
                break
            box = box_at(boxes, row, offset, paddle)
            if _suppressed(box, blocks, count, threshold, offset, paddle):
                continue
            for part in range(5):
                blocks[count // _BLOCK, part, count % _BLOCK] = box[part]
            kept[row] = 1
            count += 1
            if eta < 1 and threshold > 0.5:
                threshold *= eta


@routine
def _suppressed(box: Box, blocks: Floats3, count: int, threshold: Single, offset: Single, paddle: bool) -> bool:
    for number in range((count + _BLOCK - 1) // _BLOCK):
        block, filled, found = blocks[number], np.int32(count - number * _BLOCK), False
        for lane in range(_BLOCK):
            rival = block[0, lane], block[1, lane], block[2, lane], block[3, lane], block[4, lane]
            found |= (np.int32(lane) < filled) & (not iou(box, rival, offset, paddle) <= threshold)
        if found:
            return True
    return False
