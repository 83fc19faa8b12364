"""Sampling all channels of planes or volumes at scattered points, with zeros beyond the edges.

Points are numbered through all images, and come in chunks as pixel positions [axis, point], innermost axis first.
Their taps are worked out for a block of points at a time, and then serve every channel.
"""

import math
from collections.abc import Callable

import numpy as np

from tensorpier.protocol.errors import Cause
from tensorpier.protocol.tensors import Array, Shape
from tensorpier_server.ops.bmcpu.maths.bilinear import FARTHEST, adjacent_taps, clamped
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Floats3, Ints1, Longs1, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread
from tensorpier_server.ops.param_types import INT32_MAX

# A position from which no tap reaches the image.
OUTSIDE = np.float32(-2)

# The taps of a block stay in the fastest cache. With a power of two, its four rows of weights would collide there.
_BLOCK = 592
_NO_GAINS = np.empty(0, np.float32)


def require_addressable(name: str, shape: Shape) -> None:
    if math.prod(shape[2:]) > INT32_MAX:
        raise Cause.BAD_SHAPE.error(
            f"input {name} must have at most {INT32_MAX} pixels in a channel, but its shape is {list(shape)}"
        )


def write_samples(
    x: Array,
    locate: Callable[[int, Array], None],
    samples: Array,
    *,
    nearest: bool = False,
    gains: Array = _NO_GAINS,
) -> None:
    """Neither `x` [N, C, ...] nor `samples` [N, C, ...] is empty.

    `locate(first, positions)` fills in the positions from point `first` on. Bilinear samples are multiplied by their
    points' `gains`, if there are any.
    """
    images, channels = x.shape[:2]
    lengths = np.array(x.shape[:1:-1], np.int64)
    x, samples = x.reshape(images, channels, -1), samples.reshape(images, channels, -1)

    def sample_chunk(first: int, last: int) -> None:
        positions, pixels = np.empty((len(lengths), last - first), np.float32), np.empty(_BLOCK, np.int32)
        locate(first, positions)
        if nearest:
            _pick(x, lengths, positions, first, pixels, samples)
        else:
            weights = np.empty(4 * _BLOCK, np.float32)
            _interpolate(x, lengths, positions, gains[first:last], first, pixels, weights, samples)

    spread(images * samples.shape[2], 3 + channels * (len(lengths) - 1), sample_chunk)


@routine
def next_run(point: int, left: int, points_in_line: int) -> tuple[int, int, int]:
    """The line (an image or a row) that a point is in, its place there, and how many of those `left` share the line."""
    line, start = divmod(point, points_in_line)
    return line, start, min(left, points_in_line - start)


@kernel
def _pick(
    x: Floats3, lengths: Longs1, positions: Floats2, first: int, pixels: Out[Ints1], samples: Out[Floats3]
) -> None:
    done = 0
    while done < positions.shape[1]:
        image, start, count = next_run(first + done, min(positions.shape[1] - done, _BLOCK), samples.shape[2])
        for i in range(count):
            pixels[i] = 0
        for axis in range(len(lengths) - 1, -1, -1):
            along, length = positions[axis][done:], np.int32(lengths[axis])
            for i in range(count):
                pixel = np.int32(round_away(clamped(along[i], OUTSIDE, FARTHEST)))
                inside = (pixels[i] >= 0) & (pixel >= 0) & (pixel < length)
                pixels[i] = np.int32(pixels[i] * length + pixel) if inside else np.int32(-1)
        for channel in range(x.shape[1]):
            plane, picked = x[image, channel], samples[image, channel][start:]
            for i in range(count):
                picked[i] = plane[np.uint32(pixels[i])] if pixels[i] >= 0 else np.float32(0)
        done += count


@kernel
def _interpolate(
    x: Floats3,
    lengths: Longs1,
    positions: Floats2,
    gains: Floats1,
    first: int,
    pixels: Out[Ints1],
    weights: Out[Floats1],
    samples: Out[Floats3],
) -> None:
    width, height = lengths[0], lengths[1]
    steps = np.uint64(width > 1), np.uint64(width if height > 1 else 0)
    layers = 2 if len(lengths) == 3 and lengths[2] > 1 else 1
    done = 0
    while done < positions.shape[1]:
        image, start, count = next_run(first + done, min(positions.shape[1] - done, _BLOCK), samples.shape[2])
        for layer in range(layers):
            _find_taps(lengths, positions, gains, done, count, layer, pixels, weights)
            _apply_taps(x[image], pixels, weights, steps, layer > 0, start, count, samples[image])
        # Zero weights stand in for the taps outside, which is right unless they meet a NaN or an infinity.
        for channel in range(x.shape[1]):
            line = samples[image, channel][start:]
            if _holds_nan(line, count):
                for i in range(count):
                    if line[i] != line[i]:
                        gain = gains[done + i] if len(gains) else np.float32(1)
                        line[i] = gain * _careful_sample(x[image, channel], lengths, positions, done + i)
        done += count


@routine
def _find_taps(
    lengths: Array, positions: Array, gains: Array, first: int, count: int, layer: int, pixels: Array, weights: Array
) -> None:
    """Each point's square of four pixels, as its first pixel and four weights. In a volume, a point has two layers."""
    width, height = lengths[0], lengths[1]
    xs, ys = positions[0][first:], positions[1][first:]
    for i in range(count):
        column, left, right = adjacent_taps(xs[i], width)
        row, upper, lower = adjacent_taps(ys[i], height)
        pixels[i] = row * width + column
        weights[i], weights[i + _BLOCK] = upper * left, upper * right
        weights[i + 2 * _BLOCK], weights[i + 3 * _BLOCK] = lower * left, lower * right
    if len(lengths) == 3:
        zs, depth = positions[2][first:], lengths[2]
        for i in range(count):
            plane, front, back = adjacent_taps(zs[i], depth)
            pixels[i] += (plane + layer) * width * height
            _scale_weights(weights, i, back if layer else front)
    if len(gains):
        for i in range(count):
            _scale_weights(weights, i, gains[np.uint64(first + i)])


@routine
def _scale_weights(weights: Array, point: int, factor: Single) -> None:
    for corner in range(4):
        weights[point + corner * _BLOCK] *= factor


@routine
def _apply_taps(
    planes: Array,
    pixels: Array,
    weights: Array,
    steps: tuple[np.uint64, np.uint64],
    add: bool,
    start: int,
    count: int,
    samples: Array,
) -> None:
    # Three channels share the loading of each point's taps. More would not fit in the registers.
    in_threes = len(planes) - len(planes) % 3
    for channel in range(0, in_threes, 3):
        a, b, c = planes[channel], planes[channel + 1], planes[channel + 2]
        to_a, to_b, to_c = samples[channel][start:], samples[channel + 1][start:], samples[channel + 2][start:]
        for i in range(count):
            of_a = _square_sum(a, pixels, weights, steps, i)
            of_b = _square_sum(b, pixels, weights, steps, i)
            of_c = _square_sum(c, pixels, weights, steps, i)
            to_a[i], to_b[i], to_c[i] = (to_a[i] + of_a, to_b[i] + of_b, to_c[i] + of_c) if add else (of_a, of_b, of_c)
    for channel in range(in_threes, len(planes)):
        a, to_a = planes[channel], samples[channel][start:]
        for i in range(count):
            of_a = _square_sum(a, pixels, weights, steps, i)
            to_a[i] = to_a[i] + of_a if add else of_a


@routine
def _square_sum(plane: Array, pixels: Array, weights: Array, steps: tuple[np.uint64, np.uint64], point: int) -> Single:
    pixel, (right, down) = np.uint64(np.uint32(pixels[point])), steps
    return (
        plane[pixel] * weights[point]
        + plane[pixel + right] * weights[point + _BLOCK]
        + plane[pixel + down] * weights[point + 2 * _BLOCK]
        + plane[pixel + down + right] * weights[point + 3 * _BLOCK]
    )


@routine
def _holds_nan(values: Array, count: int) -> bool:
    found = False
    for i in range(count):
        found |= values[i] != values[i]
    return found


@routine
def _careful_sample(plane: Array, lengths: Array, positions: Array, point: int) -> Single:
    """Reads only the taps that are inside."""
    total = np.float32(0)
    for corner in range(1 << len(lengths)):
        index, weight, inside = 0, np.float32(1), True
        for axis in range(len(lengths) - 1, -1, -1):
            position, high = clamped(positions[axis, point], OUTSIDE, FARTHEST), corner >> axis & 1
            fraction = position - np.floor(position)
            pixel = int(np.floor(position)) + high
            inside &= 0 <= pixel < lengths[axis]
            index, weight = index * lengths[axis] + pixel, weight * (fraction if high else np.float32(1) - fraction)
        if inside:
            total += plane[index] * weight
    return total
