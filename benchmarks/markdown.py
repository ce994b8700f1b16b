"""Tables, and the figures in them."""

import statistics
from collections.abc import Sequence


def grid(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def spread(values: Sequence[float], spec: str = ",.0f", unit: str = "") -> str:
    """The median, and the range if there is more than one value."""
    span = f" ({min(values):{spec}} to {max(values):{spec}})" if len(values) > 1 else ""
    return f"{statistics.median(values):{spec}}{unit}{span}"
