"""The mean of evenly spaced bilinear samples along one axis, as weights on pixels.

A bin's samples are an arithmetic progression, so those between two pixels are counted and averaged without being
listed: the cost follows the pixels that a bin covers, whatever the number of samples.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tensorpier.protocol.tensors import Array


class Taps(NamedTuple):
    """For a run of one region's bins, the pixels [bins, taps] that they read, within `window`, and their weights."""

    bins: slice
    window: slice
    pixels: Array
    weights: Array


@dataclass(frozen=True)
class Bins:
    """Regions along an axis of some `pixels`, each cut into `count` bins. The arrays have one entry per region."""

    start: Array
    size: Array
    samples: Array
    count: int
    pixels: int

    @classmethod
    def dividing(cls, start: Array, extent: Array, count: int, sampling_ratio: int, *, pixels: int) -> Self:
        """`start` and `extent` are float32, and so is the division, since its rounding decides the sample count."""
        size = extent / np.float32(count)
        # The samples of a bin of no size coincide, so one stands for them all.
        samples = np.where(size == 0, 1, sampling_ratio) if sampling_ratio > 0 else np.ceil(size)
        sampled = np.isfinite(start + extent) & (samples > 0)
        # Any other region becomes one sample outside the plane, which reads as zero.
        start, size, samples = np.where(sampled, start, -2), np.where(sampled, size, 0), np.where(sampled, samples, 1)
        return cls(start, size, samples.astype(np.float64), count, pixels)

    def __getitem__(self, regions: slice) -> Self:
        return replace(self, start=self.start[regions], size=self.size[regions], samples=self.samples[regions])

    def near_plane(self) -> range:
        """The bins that may have a sample on the plane, with a margin for rounding. All others read as zero."""
        crossings = np.nan_to_num((np.array([[-2], [self.pixels + 1]]) - self.start) / self.size)
        return range(max(int(crossings.min()) - 2, 0), min(int(crossings.max()) + 3, self.count))

    def most_taps(self) -> int:
        return min(self.pixels, int(np.abs(self.size).max()) + 3)

    def taps(self, bins: range) -> list[Taps | None]:
        """The taps of these bins for each region, or None where no sample falls on the plane."""
        start, size, samples = (array[:, None, None] for array in (self.start, self.size, self.samples))
        progression = _Progression(
            start + np.arange(bins.start, bins.stop, dtype=np.float32)[:, None] * size, size, samples
        )
        inside = progression.count_below(-1, inclusive=False), progression.count_below(self.pixels, inclusive=True)
        live = (inside[0] < inside[1])[..., 0]

        lowest = np.floor(progression.at(inside[0]).clip(0, self.pixels - 1))
        highest = np.ceil(progression.at(inside[1] - 1).clip(lowest, self.pixels - 1))
        widths = np.where(live, (highest - lowest)[..., 0] + 1, 0).max(axis=1).astype(np.intp)
        edges = lowest + np.arange(max(widths.max(), 1) + 1)
        weights = progression.weights(edges, highest, *inside)
        pixels = np.minimum(edges[..., :-1], highest).astype(np.intp)

        firsts, ends = live.argmax(axis=1), len(bins) - live[:, ::-1].argmax(axis=1)
        return [
            _windowed(slice(bins.start + first, bins.start + end), at[first:end, :width], by[first:end, :width])
            if width
            else None
            for at, by, first, end, width in zip(pixels, weights, firsts, ends, widths, strict=True)
        ]


def _windowed(bins: slice, pixels: Array, weights: Array) -> Taps:
    low = pixels.min()
    return Taps(bins, slice(low, pixels.max() + 1), pixels - low, weights)


class _Progression:
    """The samples of many bins, numbered from the lowest up even where a bin's size is negative."""

    def __init__(self, start: Array, size: Array, samples: Array) -> None:
        self._start, self._size, self._samples = start, size, samples
        self._step = np.maximum(np.abs(size) / samples, np.finfo(np.float64).tiny)
        self._lowest = start.astype(np.float64) + np.minimum(size, 0) + self._step / 2

    def at(self, number: Array) -> Array:
        position: Array = self._lowest + number * self._step
        return position

    def count_below(self, border: int, *, inclusive: bool) -> Array:
        """Rounding decides whether a sample on a border counts, so the nearest one is placed in float32."""
        nearest = np.rint((border - self._lowest) / self._step).clip(0, self._samples - 1)
        from_start = np.where(self._size < 0, self._samples - 1 - nearest, nearest)
        position = self._start + (from_start + 0.5).astype(np.float32) * self._size / self._samples.astype(np.float32)
        count: Array = nearest + (position <= border if inclusive else position < border)
        return count

    def weights(self, edges: Array, highest: Array, first: Array, end: Array) -> Array:
        """What samples `first` to `end - 1` give to each pixel in `edges` but the last, being clamped to `highest`."""
        below = np.where(edges > highest, end, np.ceil((edges - self._lowest) / self._step).clip(first, end))
        pixels = edges[..., :-1]
        mean = self.at((below[..., :-1] + below[..., 1:] - 1) / 2)
        weights = np.diff(below)
        to_next_pixel = weights * np.where(pixels < highest, (mean - pixels).clip(0, 1), 0)
        weights -= to_next_pixel
        weights[..., 1:] += to_next_pixel[..., :-1]
        weights[..., :1] += below[..., :1] - first
        shares: Array = (weights / self._samples).astype(np.float32)
        return shares
