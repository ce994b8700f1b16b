"""The results as a picture: a panel of bars for each figure."""

from pathlib import Path

import matplotlib.figure
from matplotlib.axes import Axes

from benchmarks.comparisons import LIBRARIES, MEMORY, MQRL, START, W1, W2, W3, W4, W5, W6, Row
from benchmarks.results import Results, figure
from benchmarks.table import number

PANELS = {
    W1: ("Train on CartPole", "steps a second"),
    W4: ("Train on Pong from pixels", "steps a second"),
    W2: ("Solve CartPole", "seconds"),
    W3: ("Solve Pendulum with SAC", "seconds"),
    W5: ("Train plain SAC on HalfCheetah", "gradient steps a second"),
    W6[0]: ("Score 5,000 on HalfCheetah", "seconds, mqrl untuned"),
    W6[1]: ("Score 2,500 on Walker2d", "seconds, mqrl untuned"),
    MEMORY: ("Memory while training on CartPole", "MB in all processes"),
    START: ("Command to first update", "seconds"),
}
OURS, THEIRS, INK, FAINT = "#2f6fde", "#b4bcc8", "#1f2328", "#59636e"


def draw(results: Results, file: Path) -> None:
    """Draws nothing if the results are only of back ends."""
    if not (rows := [row for row in PANELS if row.workload in results]):
        return
    lines = [rows[n : n + 2] for n in range(0, len(rows), 2)]
    bars = [max(max(_bars(results, row) for row in line), 1) for line in lines]
    picture = matplotlib.figure.Figure((10, 0.4 + sum(0.75 + 0.32 * n for n in bars)), layout="constrained")
    picture.get_layout_engine().set(h_pad=0.12, w_pad=0.15)
    panels = picture.subplots(len(lines), 2, squeeze=False, height_ratios=bars)
    for line, count, pair in zip(lines, bars, panels, strict=True):
        for row, axes in zip(line, pair, strict=False):
            _panel(axes, results, row, count)
    for axes in panels.flat[len(rows) :]:
        axes.set_visible(False)
    machines = " and ".join(
        sorted({", ".join(results[row.workload].hardware.split(", ")[:2]) for row in rows})
    )
    picture.supxlabel(f"Medians and ranges of runs that took turns on {machines}.", size=9, color=FAINT)
    picture.savefig(file, dpi=150, facecolor="white")


def _bars(results: Results, row: Row) -> int:
    return sum(figure(results, row, library) is not None for library in LIBRARIES)


def _panel(axes: Axes, results: Results, row: Row, slots: int) -> None:
    shown = {library: found for library in LIBRARIES if (found := figure(results, row, library))}
    for y, (library, found) in enumerate(shown.items()):
        color, label = OURS if library == MQRL else THEIRS, number(row, found.median)
        if found.is_lower_bound:
            axes.barh(y, found.median, 0.68, color="white", edgecolor=color, hatch="////")
            label = f"over {found.median:.0f}"
        else:
            axes.barh(y, found.median, 0.68, color=color)
            axes.plot([found.low, found.high], [y, y], color=INK, linewidth=0.8)
        weight = "bold" if library == MQRL else "normal"
        axes.annotate(label, (found.high, y), (5, 0), textcoords="offset points", va="center", weight=weight)
    title, unit = PANELS[row]
    axes.set_title(title, loc="left", weight="bold", size=12, color=INK, pad=19)
    subtitle = f"{unit}; {'more' if row.more_is_better else 'less'} is better"
    axes.annotate(subtitle, (0, 1), (0, 5), "axes fraction", "offset points", size=9, color=FAINT)
    axes.set_yticks(range(len(shown)), list(shown), color=INK)
    axes.set(xticks=[], ylim=(slots - 0.5, -0.5))
    axes.set_xlim(0, 1.22 * max((found.high for found in shown.values()), default=1))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
