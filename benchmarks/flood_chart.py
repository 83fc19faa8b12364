"""The flood's latencies as an SVG: a row for each figure, on a log axis."""

import math
from html import escape
from typing import NamedTuple

_TITLE = "A light tenant's latency, alone and under a flood"
_WIDTH, _MARGIN = 760, 24
_AXIS_LEFT, _AXIS_RIGHT, _PLOT_TOP = 330, 690, 76
_ROW, _GAP = 22, 20
# The chart has its own background, so it reads the same on a light page and on a dark one.
_PAPER, _INK, _FAINT_INK, _GRID = "#ffffff", "#1f2328", "#59636e", "#d8dee4"
_SERIES = (("alone, p50", "#0072b2"), ("flooded, p50", "#e69f00"), ("flooded, p99", "#c43c00"))


class Latency(NamedTuple):
    """In milliseconds."""

    p50_alone: float
    p50_flooded: float
    p99_flooded: float
    flooded_samples: int


class _LogAxis:
    def __init__(self, values):
        self._low, self._high = math.ceil(math.log10(min(values))) - 1, math.ceil(math.log10(max(values)))
        self.ticks = [10**power for power in range(self._low, self._high + 1)]

    def x(self, value):
        return _AXIS_LEFT + (_AXIS_RIGHT - _AXIS_LEFT) * (math.log10(value) - self._low) / (self._high - self._low)


def draw(subtitle, latencies):
    """`latencies` holds a Latency for each server's name."""
    axis = _LogAxis([value for latency in latencies.values() for value in latency[: len(_SERIES)]])
    group_height = len(_SERIES) * _ROW + _GAP
    bottom = _PLOT_TOP + len(latencies) * group_height - _GAP
    height = bottom + 56
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
        ' role="img" font-family="Helvetica, Arial, sans-serif">',
        f"<title>{escape(_TITLE)}</title>",
        f'<rect x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="8" fill="{_PAPER}" stroke="{_GRID}"/>',
        _text(_MARGIN, 28, _TITLE, size=17, weight="bold"),
        _text(_MARGIN, 50, subtitle, colour=_FAINT_INK),
        _text((_AXIS_LEFT + _AXIS_RIGHT) / 2, bottom + 38, "log scale; shorter is better", _FAINT_INK, "middle"),
    ]
    for tick in axis.ticks:
        parts.append(f'<path d="M{axis.x(tick):.1f} {_PLOT_TOP}V{bottom + 4}" stroke="{_GRID}"/>')
        parts.append(_text(axis.x(tick), bottom + 16, _duration(tick), _FAINT_INK, "middle"))
    for index, (name, latency) in enumerate(latencies.items()):
        parts += _group(name, latency, axis, _PLOT_TOP + index * group_height + _ROW / 2)
    return "\n".join([*parts, "</svg>\n"])


def _group(name, latency, axis, top):
    *values, samples = latency
    yield _text(_MARGIN, top, name, weight="bold")
    yield _text(_MARGIN, top + _ROW, f"{samples} samples under the flood", _FAINT_INK, size=12)
    for row, ((label, colour), value) in enumerate(zip(_SERIES, values, strict=True)):
        y = top + row * _ROW
        yield _text(_AXIS_LEFT - 8, y, label, _FAINT_INK, "end", size=12)
        yield f'<path d="M{_AXIS_LEFT} {y:.1f}H{axis.x(value):.1f}" stroke="{colour}" stroke-width="{_ROW - 6}"/>'
        yield _text(axis.x(value) + 6, y, _duration(value))


def _duration(milliseconds):
    rounded = float(f"{milliseconds:.2g}")
    return f"{rounded:g} ms" if rounded < 1000 else f"{rounded / 1000:g} s"


def _text(x, middle, words, colour=_INK, anchor="start", size=13, weight="normal"):
    style = f'fill="{colour}" text-anchor="{anchor}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{middle + 0.35 * size:.1f}" {style}>{escape(words)}</text>'
