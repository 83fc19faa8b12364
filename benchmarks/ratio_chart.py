"""Our speed over Triton's as an SVG: a bar for each case."""

import math

from benchmarks.svg import BLUE, FAINT_INK, GRID, MARGIN, ORANGE, document, line, text

_TITLE = "tensorpier's speed over that of Triton with batching"
_SUBTITLE = "Stock clients. Longer is better; an orange bar is slower than Triton."
_AXIS_LEFT, _AXIS_RIGHT, _PLOT_TOP, _ROW = 330, 690, 76, 24


def draw(cases):
    """`cases` holds names and ratios."""
    halves = math.ceil(2 * max(ratio for _, ratio in cases))
    bottom = _PLOT_TOP + len(cases) * _ROW

    def x(ratio):
        return _AXIS_LEFT + (_AXIS_RIGHT - _AXIS_LEFT) * 2 * ratio / halves

    parts = []
    for tick in (half / 2 for half in range(halves + 1)):
        parts.append(line((x(tick), _PLOT_TOP), (x(tick), bottom + 4), FAINT_INK if tick == 1 else GRID))
        parts.append(text(x(tick), bottom + 16, f"{tick:g}x", FAINT_INK, "middle"))
    for row, (name, ratio) in enumerate(cases):
        y = _PLOT_TOP + (row + 0.5) * _ROW
        parts += text(MARGIN, y, name), text(_AXIS_RIGHT + 16, y, f"{ratio:.2f}")
        parts.append(line((x(0), y), (x(ratio), y), ORANGE if ratio < 1 else BLUE, _ROW - 10))
    return document(_TITLE, _SUBTITLE, bottom + 36, parts)
