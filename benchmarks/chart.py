"""Draws docs/performance.svg from the ratios in the first table of docs/performance.md.

uv run python benchmarks/chart.py
"""

import math
import re
from pathlib import Path
from xml.sax.saxutils import escape

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
LEFT, WIDTH, ROW, MOST = 400, 320, 28, 40


def get_x_position(ratio):
    return LEFT + WIDTH * math.log(max(ratio, 1)) / math.log(MOST)


def draw_shapes(rows):
    bottom = ROW * len(rows) + 34
    yield '<text x="12" y="20" font-weight="bold">Times as fast as the peer; a notch marks the target</text>'
    for tick in (1, 2, 5, 10, 20):
        yield f'<path d="M{get_x_position(tick):.0f} 32V{bottom}" stroke="#ddd"/>'
        yield f'<text x="{get_x_position(tick):.0f}" y="{bottom + 16}" text-anchor="middle">{tick}x</text>'
    for number, (work, peer, ratio, goal) in enumerate(rows):
        top, end = 38 + number * ROW, get_x_position(float(ratio))
        label = escape(f"{work} ({peer})")
        yield f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{label}</text>'
        yield f'<rect x="{LEFT}" y="{top}" width="{end - LEFT:.0f}" height="17" fill="#5b9bd5"/>'
        yield f'<path d="M{get_x_position(float(goal)):.0f} {top - 3}v23" stroke="#222" stroke-width="2"/>'
        yield f'<text x="{max(end, get_x_position(float(goal))) + 6:.0f}" y="{top + 13}">{ratio}x</text>'


if __name__ == "__main__":
    row = r"(?m)^\| ([^|]+) \| [^|]+ \| [^|]+, (\w+) \| ([\d.]+) \| ([\d.]+) \|$"
    rows = re.findall(row, PAGE.read_text())
    size = f'width="{LEFT + WIDTH + 30}" height="{ROW * len(rows) + 60}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="#fff"/>',
        *draw_shapes(rows),
        "</svg>\n",
    ]
    PAGE.with_suffix(".svg").write_text("\n".join(lines))
