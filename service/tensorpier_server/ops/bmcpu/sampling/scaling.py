"""Scaling images one axis at a time: input rows are scaled once and kept, and output rows blend two of them."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorpier.protocol.tensors import Array
from tensorpier_server.ops.bmcpu.maths.bilinear import clamped_taps
from tensorpier_server.ops.bmcpu.maths.scalars import round_away
from tensorpier_server.ops.kernels.arguments import Floats1, Floats2, Longs1, Longs2, Out, Single
from tensorpier_server.ops.kernels.kernel import kernel, routine
from tensorpier_server.ops.kernels.threads import spread

_NO_ROW = -1


class Rule(IntEnum):
    """What becomes of a position among the input pixels. SAME skips it, since float32 miscounts past 2**24."""

    BLEND = 0
    FLOOR = 1
    ROUND = 2
    SAME = 3


class Placement(NamedTuple):
    """Output pixel i lies at `i * scale`, or if `centred`, its centre lies at `(i + 0.5) * scale`."""

    rule: Rule
    scale: float = 1
    centred: bool = False

    def taps(self, length: int, stride: int, out_length: int) -> tuple[Array, Array]:
        """For each output pixel, the offsets of its two input pixels, and the weight of the second."""
        offsets, weights = np.empty((2, out_length), np.int64), np.empty(out_length, np.float32)
        _place(self.rule.value, self.scale, self.centred, length, stride, offsets, weights)
        return offsets, weights


def write_scaled(x: Array, rows: Placement, columns: Placement, y: Array, channels_last: bool) -> None:
    """`x` is a view [N, C, H, W] of a dense tensor in either layout. The kernel's strides do any transposing."""
    images, channels, height, width = x.shape
    image_stride, channel_stride, row_stride, column_stride = (stride // x.itemsize for stride in x.strides)
    starts = np.arange(images) * image_stride
    if channels_last:
        out_height, out_width = y.shape[1:3]
    else:
        out_height, out_width = y.shape[2:]
        starts = np.add.outer(starts, np.arange(channels) * channel_stride).ravel()
    row_taps, column_taps = rows.taps(height, row_stride, out_height), columns.taps(width, column_stride, out_width)
    flat, lines = x.ravel("K"), y.reshape(len(starts) * out_height, -1)
    blend = rows.rule is Rule.BLEND

    def scale_lines(first: int, last: int) -> None:
        kept = np.empty((2, lines.shape[1]), np.float32)
        _scale_lines(flat, starts, channel_stride, *row_taps, *column_taps, blend, first, kept, lines[first:last])

    spread(len(lines), 10 + lines.shape[1] * (0.15 + min(height / out_height, 2)), scale_lines)


@kernel
def _place(
    rule: int, scale: Single, centred: bool, length: int, stride: int, offsets: Out[Longs2], weights: Out[Floats1]
) -> None:
    half = np.float32(0.5 if centred else 0)
    for i in range(len(weights)):
        position = (np.float32(i) + half) * scale
        if rule == Rule.BLEND:
            position -= half
        elif rule == Rule.ROUND:
            position = round_away(position)
        low, high, _, weights[i] = clamped_taps(position, length)
        offsets[0, i], offsets[1, i] = (i if rule == Rule.SAME else low) * stride, high * stride


@kernel
def _scale_lines(
    x: Floats1,
    starts: Longs1,
    channel_stride: int,
    rows: Longs2,
    row_weights: Floats1,
    columns: Longs2,
    column_weights: Floats1,
    blend: bool,
    first: int,
    kept: Out[Floats2],
    lines: Out[Floats2],
) -> None:
    """A line is an output row, with all its channels if they come last. `starts` tells where each plane is in `x`."""
    plane, row = divmod(first, len(row_weights))
    upper, lower = kept[0], kept[1]
    upper_start = lower_start = _NO_ROW
    for number in range(len(lines)):
        line, weight = lines[number], row_weights[row]
        top, bottom = starts[plane] + rows[0, row], starts[plane] + rows[1, row] if blend else _NO_ROW
        # Moving down an image, the lower row often becomes the upper one.
        if top == lower_start:
            upper, lower, upper_start, lower_start = lower, upper, lower_start, upper_start
        for start, held, scaled in (top, upper_start, upper), (bottom, lower_start, lower):
            if start != held:
                _scale_row(x[start:], channel_stride, columns, column_weights, blend, scaled)
        upper_start, lower_start = top, bottom
        for i in range(len(line)):
            line[i] = _blended(upper[i], lower[i], weight) if blend else upper[i]
        plane, row = (plane, row + 1) if row + 1 < len(row_weights) else (plane + 1, 0)


@routine
def _scale_row(x: Array, channel_stride: int, columns: Array, weights: Array, blend: bool, scaled: Array) -> None:
    lows, highs = columns[0], columns[1]
    if len(scaled) == len(weights):
        for i in range(len(scaled)):
            low = x[np.uint64(lows[i])]
            scaled[i] = _blended(low, x[np.uint64(highs[i])], weights[i]) if blend else low
        return
    channels = len(scaled) // len(weights)
    for i in range(len(weights)):
        low_start, high_start, weight = lows[i], highs[i], weights[i]
        for channel in range(channels):
            low = x[np.uint64(low_start + channel * channel_stride)]
            value = _blended(low, x[np.uint64(high_start + channel * channel_stride)], weight) if blend else low
            scaled[np.uint64(i * channels + channel)] = value


@routine
def _blended(low: Single, high: Single, high_weight: Single) -> Single:
    return low * (np.float32(1) - high_weight) + high * high_weight
