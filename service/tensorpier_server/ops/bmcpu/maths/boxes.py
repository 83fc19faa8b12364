"""Geometry of boxes, each held as four numbers: along an array's last axis, or in a tuple within a kernel."""

from typing import TypeAlias

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.kernels.arguments import Floats2, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine

# The low corner, the high corner and the area.
Box: TypeAlias = tuple[Single, Single, Single, Single, Single]

_ZERO = np.float32(0)


def corners_from_centres(boxes: Array) -> Array:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([centre - half, centre + half], axis=-1)


@kernel
def sort_corners(boxes: Out[Floats2]) -> None:
    """Turns any two opposite corners into the low corner and then the high one."""
    for row in range(len(boxes)):
        for axis in range(2):
            first, second = boxes[row, axis], boxes[row, axis + 2]
            boxes[row, axis], boxes[row, axis + 2] = lesser(first, second), greater(first, second)


@routine
def box_at(boxes: Floats2, row: int, offset: Single, paddle: bool) -> Box:
    """`offset` is added to each side: 1 where the corners are pixels that both belong to the box, else 0."""
    x1, y1, x2, y2 = boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]
    inverted = paddle & ((x2 < x1) | (y2 < y1))
    return x1, y1, x2, y2, _ZERO if inverted else (x2 - x1 + offset) * (y2 - y1 + offset)


@routine
def box_in(columns: Floats2, place: int) -> Box:
    """From five rows of coordinates and areas, a layout in which a loop over boxes vectorizes."""
    at = np.uint64(place)
    return columns[0, at], columns[1, at], columns[2, at], columns[3, at], columns[4, at]


@routine
def put_box(columns: Floats2, place: int, box: Box) -> None:
    columns[0, place], columns[1, place], columns[2, place], columns[3, place], columns[4, place] = box


@routine
def iou(a: Box, b: Box, offset: Single, paddle: bool) -> Single:
    """Intersection over union. Paddle asks whether boxes meet before it adds the offset, and lets 0 / 0 be NaN."""
    width = lesser(a[2], b[2]) - greater(a[0], b[0]) + offset
    height = lesser(a[3], b[3]) - greater(a[1], b[1]) + offset
    shared = width * height
    ratio = shared / (a[4] + b[4] - shared)
    touch = (b[0] <= a[2]) & (b[2] >= a[0]) & (b[1] <= a[3]) & (b[3] >= a[1])
    overlap = (lesser(width, height) > _ZERO) & (ratio > _ZERO)
    return ratio if (touch if paddle else overlap) else _ZERO


@routine
def lesser(a: Single, b: Single) -> Single:
    """`b` if either is NaN, as one machine instruction has it."""
    return a if a < b else b


@routine
def greater(a: Single, b: Single) -> Single:
    return a if a > b else b
