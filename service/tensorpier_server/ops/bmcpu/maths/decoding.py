"""Boxes from a network's deltas.

A box is x1, y1, x2, y2, and its deltas are dx, dy, dw, dh. Arrays of them are flat, which lets loops vectorize.
`pixel` is 1 where a box includes its last row and column, and otherwise 0.
"""

from typing import TypeAlias

import numpy as np

from tensorpier_server.ops.bmcpu.maths.scalars import exp
from tensorpier_server.ops.kernels.arguments import Floats1, Single
from tensorpier_server.ops.kernels.kernel import routine

Four: TypeAlias = tuple[Single, Single, Single, Single]

_ZERO = np.float32(0)
_HALF = np.float32(0.5)
_CAFFE2_MOST_GROWTH = np.float32(np.log(1000 / 16))


@routine
def four_at(flat: Floats1, position: int) -> Four:
    at = 4 * position
    return flat[at], flat[at + 1], flat[at + 2], flat[at + 3]


@routine
def put_four(flat: Floats1, position: int, box: Four) -> None:
    at = 4 * position
    flat[at], flat[at + 1], flat[at + 2], flat[at + 3] = box


@routine
def scaled(values: Four, factors: Four) -> Four:
    return values[0] * factors[0], values[1] * factors[1], values[2] * factors[2], values[3] * factors[3]


@routine
def divided(values: Four, divisors: Four) -> Four:
    return values[0] / divisors[0], values[1] / divisors[1], values[2] / divisors[2], values[3] / divisors[3]


@routine
def centre_and_size(low: Single, high: Single, pixel: Single) -> tuple[Single, Single]:
    size = high - low + pixel
    return low + size * _HALF, size


@routine
def edges(centre: Single, size: Single) -> tuple[Single, Single]:
    return centre - size * _HALF, centre + size * _HALF


@routine
def moved(low: Single, high: Single, shift: Single, growth: Single, pixel: Single) -> tuple[Single, Single]:
    """The new centre and size. `shift` is in units of the old size, and `growth` is the logarithm of a factor."""
    centre, size = centre_and_size(low, high, pixel)
    return centre + shift * size, size * exp(growth)


@routine
def decoded_box(source: Four, deltas: Four, pixel: Single) -> Four:
    x1, x2 = edges(*moved(source[0], source[2], deltas[0], deltas[2], pixel))
    y1, y2 = edges(*moved(source[1], source[3], deltas[1], deltas[3], pixel))
    return x1, y1, x2 - pixel, y2 - pixel


@routine
def clipped(box: Four, right: Single, bottom: Single) -> Four:
    x1, x2 = min(max(box[0], _ZERO), right), min(max(box[2], _ZERO), right)
    y1, y2 = min(max(box[1], _ZERO), bottom), min(max(box[3], _ZERO), bottom)
    return x1, y1, x2, y2


@routine
def caffe2_box(source: Four, deltas: Four, pixel: Single, image_width: Single, image_height: Single) -> Four:
    """Decoded with bounded growth, and clipped to the image."""
    dx, dy, dw, dh = deltas
    box = decoded_box(source, (dx, dy, min(dw, _CAFFE2_MOST_GROWTH), min(dh, _CAFFE2_MOST_GROWTH)), pixel)
    return clipped(box, image_width - pixel, image_height - pixel)
