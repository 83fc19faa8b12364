"""Geometry of boxes, each held as four numbers along the last axis."""

import numpy as np

from tensorpier.protocol.tensors import Array


def corners_from_centres(boxes: Array) -> Array:
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return np.concatenate([centre - half, centre + half], axis=-1)


def sorted_corners(boxes: Array) -> Array:
    """Any two opposite corners, as the low corner and then the high one."""
    first, second = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


def iou(first: Array, second: Array) -> Array:
    """Intersection over union [A, B] of boxes [A, 4] and [B, 4] given by low and high corners."""
    # numpy's loops are several times faster along contiguous coordinates.
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None, :]
    shared = _area(np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:]))
    return np.where(shared > 0, shared / (_area(a[:2], a[2:]) + _area(b[:2], b[2:]) - shared), 0)


def _area(low: Array, high: Array) -> Array:
    sides = np.maximum(high - low, 0)
    area: Array = sides[0] * sides[1]
    return area
