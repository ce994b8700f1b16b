"""The results as a Markdown table."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.comparisons import Comparison, Row
from benchmarks.workloads import Run

RunsByRunner = Mapping[str, Sequence[Run]]

HEADINGS = ("workload: figure", "mqrl", "peer", "peer's figure", "ratio", "target", "met")
LEGEND = (
    "Figures are medians, with the range in brackets; the ratio is mqrl's median over the peer's. "
    "An unsolved seed counts with the time and steps at which it was stopped."
)


def markdown(comparisons: Mapping[str, Comparison], runs: Mapping[str, RunsByRunner]) -> str:
    lines: list[Sequence[str]] = [HEADINGS, ["---"] * len(HEADINGS)]
    for name, comparison in comparisons.items():
        lines += [_cells(row, runs[name]) for row in comparison.rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + f"\n{LEGEND}"


def _cells(row: Row, runs: RunsByRunner) -> list[str]:
    ours = runs[row.ours]
    cells = [row.label, _summary(ours, row.figure)]
    if row.peer is not None:
        theirs = runs[row.peer]
        ratio = _median(ours, row.figure) / _median(theirs, row.figure)
        cells += [row.peer, _summary(theirs, row.figure), f"{ratio:.2f}x"]
        if row.target is not None:
            solved = [run.solved for run in ours if run.solved is not None]
            bound = f"{'<=' if row.target.at_most else '>='} {row.target.ratio}x"
            cells += [
                f"{bound}, every seed solved" if solved else bound,
                "yes" if row.target.is_met(ratio) and all(solved) else "no",
            ]
    return cells + [""] * (len(HEADINGS) - len(cells))


def _median(runs: Sequence[Run], figure: str) -> float:
    return float(statistics.median(getattr(run, figure) for run in runs))


def _summary(runs: Sequence[Run], figure: str) -> str:
    values = [getattr(run, figure) for run in runs]
    spec = ".1f" if figure == "seconds" else ",.0f"
    text = f"{_median(runs, figure):{spec}} ({min(values):{spec}} to {max(values):{spec}})"
    if figure == "seconds":
        text += f", {sum(bool(run.solved) for run in runs)} of {len(runs)} solved"
    return text
