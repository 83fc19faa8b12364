"""What the charts have in common."""

from html import escape

WIDTH, MARGIN = 760, 24
# A chart has its own background, so it reads the same on a light page and on a dark one.
_PAPER, INK, FAINT_INK, GRID = "#ffffff", "#1f2328", "#59636e", "#d8dee4"
BLUE, ORANGE, RED = "#0072b2", "#e69f00", "#c43c00"


def document(title, subtitle, height, parts):
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
        ' role="img" font-family="Helvetica, Arial, sans-serif">',
        f"<title>{escape(title)}</title>",
        f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="8" fill="{_PAPER}" stroke="{GRID}"/>',
        text(MARGIN, 28, title, size=17, weight="bold"),
        text(MARGIN, 50, subtitle, colour=FAINT_INK),
    ]
    return "\n".join([*frame, *parts, "</svg>\n"])


def text(x, middle, words, colour=INK, anchor="start", size=13, weight="normal"):
    style = f'fill="{colour}" text-anchor="{anchor}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{middle + 0.35 * size:.1f}" {style}>{escape(words)}</text>'


def line(start, end, colour, width=1):
    points = "M{:.1f} {:.1f}L{:.1f} {:.1f}".format(*start, *end)
    return f'<path d="{points}" stroke="{colour}" stroke-width="{width}"/>'
