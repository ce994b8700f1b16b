"""Charts made of characters."""

from collections.abc import Sequence
from itertools import pairwise

from mqrl.cli.terminal import number

_BARS = "▁▂▃▄▅▆▇█"
_BLANK_BRAILLE = 0x2800
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # by row and column within a character


def sparkline(values: Sequence[float], width: int) -> str:
    """The last `width` values, from zero up."""
    shown = list(values)[-width:]
    top = max(shown, default=0) or 1
    return "".join(_BARS[round(max(value, 0) / top * (len(_BARS) - 1))] for value in shown).ljust(width)


def curve(points: Sequence[tuple[float, float]], width: int, height: int) -> list[str]:
    """`height` lines, of which the last names the ends of the x axis, in steps."""
    xs, ys = zip(*points, strict=True)
    rows, low, high = height - 1, min(ys), max(ys)
    labels = [number(high), *[""] * (rows - 2), number(low)]
    margin = max(map(len, labels))
    columns = max(width - margin - 2, 1)
    dots = [(_scaled(x, 0, max(xs), 2 * columns), _scaled(-y, -high, -low, 4 * rows)) for x, y in points]
    cells = [[0] * columns for _ in range(rows)]
    for (x0, y0), (x1, y1) in pairwise([dots[0], *dots]):
        for n in range((length := max(abs(x1 - x0), abs(y1 - y0), 1)) + 1):
            x, y = round(x0 + (x1 - x0) * n / length), round(y0 + (y1 - y0) * n / length)
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    drawn = ("".join(chr(_BLANK_BRAILLE + cell) if cell else " " for cell in row) for row in cells)
    lines = [
        f"{label:>{margin}} {'┤' if label else '│'}{row}" for label, row in zip(labels, drawn, strict=True)
    ]
    return [*lines, f"{'':>{margin}}  0{f'{max(xs):,.0f} steps':>{max(columns - 1, 1)}}"]


def _scaled(value: float, low: float, high: float, count: int) -> int:
    return round((value - low) / (high - low) * (count - 1)) if high > low else count // 2
