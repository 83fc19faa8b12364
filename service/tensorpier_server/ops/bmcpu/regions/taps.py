"""What each bin of a region reads along one axis: its taps, which are ascending pixels with a weight each.

A cell of the output reads the taps of its row crossed with those of its column. No tap has a weight of zero, which
would not keep out a NaN or an infinity that no sample touches.
"""

from typing import NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.bilinear import clamped, clamped_taps
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.kernels.arguments import Floats1, Longs1, Longs2, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine

# How a bin reads: the mean of evenly spaced samples, all the pixels that it meets, or one sample of either kind.
AVERAGED, COVERED, INTERPOLATED, NEAREST = range(4)

_MOST_SAMPLES = 2**31
_MOST_LISTED_SAMPLES = 32


class Taps(NamedTuple):
    """Bin `b` of region `r` has the taps from `edges[r, b]` up to `edges[r, b + 1]`."""

    edges: Array
    pixels: Array
    weights: Array

    def per_region(self) -> Array:
        counts: Array = self.edges[:, -1] - self.edges[:, 0]
        return counts


class Axis(NamedTuple):
    """Regions along an axis of some `length`. Bin `b` of region `r` begins at `starts[r] + b * sizes[r]`, in float32.

    Only AVERAGED bins use `sampling_ratio`. A region that starts at NaN has no taps.
    """

    rule: int
    starts: Array
    sizes: Array
    bins: int
    length: int
    sampling_ratio: int = 0

    @property
    def most_taps(self) -> int:
        """Of one region. Its bins overlap only by rounding and by the pixels at their ends."""
        return 2 * self.length + 4 * self.bins

    def taps(self, regions: slice) -> Taps:
        starts, sizes = self.starts[regions], self.sizes[regions]
        room = len(starts) * self.most_taps + self.length
        taps = Taps(
            np.empty((len(starts), self.bins + 1), np.int64), np.empty(room, np.int64), np.empty(room, np.float32)
        )
        _list_taps(self.rule, starts, sizes, self.length, self.sampling_ratio, *taps)
        return taps


@kernel
def _list_taps(
    rule: int,
    starts: Floats1,
    sizes: Floats1,
    length: int,
    sampling_ratio: int,
    edges: Out[Longs2],
    pixels: Out[Longs1],
    weights: Out[Floats1],
) -> None:
    """The taps of one bin ascend, so there are never more than `length`."""
    count = 0
    for region in range(len(starts)):
        start, size = starts[region], sizes[region]
        edges[region, 0] = count
        for number in range(edges.shape[1] - 1):
            if count + length <= len(pixels):
                free_pixels, free_weights = pixels[count:], weights[count:]
                position = start + np.float32(number) * size
                if rule == AVERAGED:
                    count += _averaged(position, size, sampling_ratio, length, free_pixels, free_weights)
                elif rule == COVERED:
                    count += _covered(start, size, number, length, free_pixels, free_weights)
                elif 0 <= position <= length - 1:
                    point = round_away(position) if rule == NEAREST else position
                    count += _add_sample(point, np.float32(1), length, free_pixels, free_weights, 0)
            edges[region, number + 1] = count


@routine
def _covered(start: Single, size: Single, number: int, length: int, pixels: Array, weights: Array) -> int:
    first = int(clamped(np.float64(start) + np.floor(np.float32(number) * size), 0.0, float(length)))
    end = int(clamped(np.float64(start) + np.ceil(np.float32(number + 1) * size), 0.0, float(length)))
    for tap in range(end - first):
        pixels[tap], weights[tap] = first + tap, 1
    return max(end - first, 0)


@routine
def _averaged(start: Single, size: Single, sampling_ratio: int, length: int, pixels: Array, weights: Array) -> int:
    """Samples between the same two pixels weigh as their mean does, so many of them cost little more than one."""
    samples = sampling_ratio
    if samples <= 0:
        samples = int(np.ceil(clamped(size, np.float32(0), np.float32(_MOST_SAMPLES))))
    count = first = 0
    while first < samples:
        position = _position(start, size, samples, first)
        if not position <= length:
            break
        last, mean = first, position
        if samples > _MOST_LISTED_SAMPLES:
            limit, beyond = max(np.floor(position) + 1.0, -1.0), samples
            while beyond - last > 1:
                middle = (last + beyond) >> 1
                further = _position(start, size, samples, middle)
                if further < limit and further <= length:
                    last, mean = middle, position + (further - position) * np.float32(0.5)
                else:
                    beyond = middle
        if position >= -1:
            count = _add_sample(mean, np.float32((last + 1 - first) / samples), length, pixels, weights, count)
        first = last + 1
    return count


@routine
def _position(start: Single, size: Single, samples: int, rank: int) -> Single:
    """Ranks count from the lowest sample, even in a bin of negative size."""
    number = samples - 1 - rank if size < 0 else rank
    return start + np.float32(number + 0.5) * size / np.float32(samples)


@routine
def _add_sample(position: Single, weight: Single, length: int, pixels: Array, weights: Array, count: int) -> int:
    """Adds a sample that lies at or beyond all those in the first `count` taps. Returns the new count."""
    low, high, low_share, high_share = clamped_taps(position, length)
    count = _add_tap(low, low_share * weight, pixels, weights, count)
    return _add_tap(high, high_share * weight, pixels, weights, count)


@routine
def _add_tap(pixel: int, weight: Single, pixels: Array, weights: Array, count: int) -> int:
    if weight == 0:
        return count
    if count > 0 and pixel <= pixels[count - 1]:
        weights[max(count - 1 - (pixels[count - 1] - pixel), 0)] += weight
        return count
    pixels[count], weights[count] = pixel, weight
    return count + 1
