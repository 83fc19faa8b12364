"""Geometry of boxes, each held as four numbers: along an array's last axis, or in a tuple within a kernel."""

from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Floats2, Single
from tensorpier_server.ops.kernels.kernel import routine

# The low corner, the high corner and the area.
Box: TypeAlias = tuple[Single, Single, Single, Single, Single]

_ZERO = np.float32(0)


def corners_from_centres(boxes: Array) -> Array:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([centre - half, centre + half], axis=-1)


def sorted_corners(boxes: Array) -> Array:
    """Any two opposite corners, as the low corner and then the high one."""
    first, second = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


@routine
def box_at(boxes: Floats2, row: int, offset: Single, paddle: bool) -> Box:
    """`offset` is added to each side: 1 where the corners are pixels that both belong to the box, else 0."""
    x1, y1, x2, y2 = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    inverted = paddle & ((x2 < x1) | (y2 < y1))
    return x1, y1, x2, y2, _ZERO if inverted else (x2 - x1 + offset) * (y2 - y1 + offset)


@routine
def iou(a: Box, b: Box, offset: Single, paddle: bool) -> Single:
    """Intersection over union. Paddle asks whether boxes meet before it adds the offset, and lets 0 / 0 be NaN."""
    width = _lesser(a[2], b[2]) - _greater(a[0], b[0]) + offset
    height = _lesser(a[3], b[3]) - _greater(a[1], b[1]) + offset
    shared = width * height
    ratio = shared / (a[4] + b[4] - shared)
    touch = (b[0] <= a[2]) & (b[2] >= a[0]) & (b[1] <= a[3]) & (b[3] >= a[1])
    overlap = (_lesser(width, height) > _ZERO) & (ratio > _ZERO)
    return ratio if (touch if paddle else overlap) else _ZERO


@routine
def _lesser(a: Single, b: Single) -> Single:
    return a if a < b else b


@routine
def _greater(a: Single, b: Single) -> Single:
    return a if a > b else b
