"""A flood's latencies as an SVG: a row for each figure, on a log axis."""

import itertools
import math
from typing import NamedTuple

from benchmarks.svg import BLUE, FAINT_INK, GRID, MARGIN, ORANGE, RED, document, line, text

_TITLE = "A light tenant's latency, alone and under a flood"
_AXIS_LEFT, _AXIS_RIGHT, _PLOT_TOP = 330, 690, 76
_ROW, _GAP = 22, 20
_SERIES = (("alone, p50", BLUE), ("flooded, p50", ORANGE), ("flooded, p99", RED))


class Latency(NamedTuple):
    """In milliseconds."""

    p50_alone: float
    p50_flooded: float
    p99_flooded: float
    flooded_samples: int


class Group(NamedTuple):
    """Bars under one name."""

    name: str
    note: str
    bars: list  # a label, a colour and milliseconds for each


class _LogAxis:
    def __init__(self, values):
        self._low, self._high = math.ceil(math.log10(min(values))) - 1, math.ceil(math.log10(max(values)))
        self.ticks = [10**power for power in range(self._low, self._high + 1)]

    def x(self, value):
        return _AXIS_LEFT + (_AXIS_RIGHT - _AXIS_LEFT) * (math.log10(value) - self._low) / (self._high - self._low)


def draw(subtitle, latencies):
    """`latencies` holds a Latency for each server's name."""
    groups = []
    for name, (*values, samples) in latencies.items():
        bars = [(*series, value) for series, value in zip(_SERIES, values, strict=True)]
        groups.append(Group(name, f"{samples} samples under the flood", bars))
    return draw_groups(_TITLE, subtitle, groups)


def draw_groups(title, subtitle, groups):
    axis = _LogAxis([value for group in groups for _, _, value in group.bars])
    *tops, end = itertools.accumulate((len(group.bars) * _ROW + _GAP for group in groups), initial=_PLOT_TOP)
    bottom = end - _GAP
    parts = [text((_AXIS_LEFT + _AXIS_RIGHT) / 2, bottom + 38, "log scale; shorter is better", FAINT_INK, "middle")]
    for tick in axis.ticks:
        parts.append(line((axis.x(tick), _PLOT_TOP), (axis.x(tick), bottom + 4), GRID))
        parts.append(text(axis.x(tick), bottom + 16, _duration(tick), FAINT_INK, "middle"))
    for group, top in zip(groups, tops, strict=True):
        parts += _group(group, axis, top + _ROW / 2)
    return document(title, subtitle, bottom + 56, parts)


def _group(group, axis, top):
    yield text(MARGIN, top, group.name, weight="bold")
    yield text(MARGIN, top + _ROW, group.note, FAINT_INK, size=12)
    for row, (label, colour, value) in enumerate(group.bars):
        y = top + row * _ROW
        yield text(_AXIS_LEFT - 8, y, label, FAINT_INK, "end", size=12)
        yield line((_AXIS_LEFT, y), (axis.x(value), y), colour, _ROW - 6)
        yield text(axis.x(value) + 6, y, _duration(value))


def _duration(milliseconds):
    rounded = float(f"{milliseconds:.2g}")
    return f"{rounded:g} ms" if rounded < 1000 else f"{rounded / 1000:g} s"
