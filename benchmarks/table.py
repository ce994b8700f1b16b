"""The results as Markdown."""

from collections.abc import Sequence

from benchmarks import comparisons
from benchmarks.comparisons import (
    BACKENDS,
    BFLOAT16,
    CEILING,
    LIBRARIES,
    MQRL,
    NATIVE,
    W1,
    W2,
    W4,
    Row,
    Target,
)
from benchmarks.markdown import grid
from benchmarks.results import Figure, Results, figure

HEADING = """# Speed

Written by `python -m benchmarks.speed`. [Performance](performance.md) has the method, and
[what was tried](performance.md#where-the-time-goes) against each miss, beside transport's share of the time.
[W7](copies.md#measured) and [the GPU](gpu.md#the-benchmark) have benchmarks of their own."""
LEGEND = "Figures are medians, with the range in brackets. A ratio is mqrl's median over the peer's."


def markdown(results: Results) -> str:
    targets = [cells for target in comparisons.TARGETS if (cells := judge(target, results))]
    sections = [
        _figures(results, comparisons.ROWS, LIBRARIES),
        grid(["figure", "against", "ratio", "target", "result"], targets),
        grid(["apart, as the work differs", "figure"], _apart(results)),
        _figures(results, comparisons.BACKEND_ROWS, BACKENDS),
        LEGEND,
        _setting(results),
    ]
    return "\n\n".join(filter(None, sections))


def judge(target: Target, results: Results) -> list[str] | None:
    row = target.row
    if row.workload not in results:
        return None
    bound = f"{target.ratio:.3g} or {'more' if row.more_is_better else 'less'}"
    ours, *theirs = figures = [figure(results, row, runner) for runner in (MQRL, *target.peers)]
    if not all(one and one.runs == one.rounds for one in figures):
        return [row.label, ", ".join(target.peers), "", bound, "runs are missing"]
    pick = max if row.more_is_better else min
    peer, best = pick(zip(target.peers, theirs, strict=True), key=lambda pair: pair[1].median)
    ratio = ours.median / best.median
    met = ratio >= target.ratio if row.more_is_better else ratio <= target.ratio
    return [
        row.label,
        f"the best of {len(theirs)} peers: {peer}" if len(theirs) > 1 else peer,
        f"{'under ' if best.is_lower_bound and not ours.unsolved else ''}{ratio:.2f}",
        bound,
        "missed: a seed is unsolved" if ours.unsolved else "met" if met else "missed",
    ]


def number(row: Row, value: float) -> str:
    return f"{value:.1f}" if row.figure == "seconds" else f"{value:,.0f}"


def cell(row: Row, found: Figure | None) -> str:
    if found is None:
        return ""
    if found.unsolved == found.runs:
        text = f"over {found.low:,.0f}{' s' if row.figure == 'seconds' else ''}"
    else:
        spread = f"{number(row, found.low)} to {'over ' if found.unsolved else ''}{number(row, found.high)}"
        text = f"{'over ' if found.is_lower_bound else ''}{number(row, found.median)}"
        text += f" ({spread})" if found.runs > 1 else ""
    if found.unsolved and row.figure == "seconds":
        text += f", {found.runs - found.unsolved} of {found.runs} solved"
    return text if found.runs == found.rounds else f"{text}, only {found.runs} of {found.rounds} runs"


def _figures(results: Results, rows: Sequence[Row], runners: Sequence[str]) -> str:
    lines = [
        [row.label, *(cell(row, figure(results, row, runner)) for runner in runners)]
        for row in rows
        if row.workload in results
    ]
    return grid(["figure", *runners], lines)


def _apart(results: Results) -> list[list[str]]:
    lines = [
        [
            "W1's ceiling, its environments alone with no learning: steps/s",
            cell(W1, figure(results, W1, CEILING)),
        ],
        ["W1 for mqrl on the native vector environment: steps/s", cell(W1, figure(results, W1, NATIVE))],
        ["W2 for mqrl on it, as the default command runs: seconds", cell(W2, figure(results, W2, NATIVE))],
        [
            "W4 for mqrl in bfloat16, its default on this CPU: steps/s",
            cell(W4, figure(results, W4, BFLOAT16)),
        ],
    ]
    return [line for line in lines if line[1]]


def _setting(results: Results) -> str:
    """Each line names its workloads, unless it holds for all that its subject took part in."""
    seen: dict[str, dict[str, list[str]]] = {}
    for workload, part in results.items():
        listed = {side: ", ".join(map(" ".join, found.items())) for side, found in part.versions.items()}
        for subject, text in {"Hardware": part.hardware, **listed}.items():
            seen.setdefault(subject, {}).setdefault(text, []).append(workload)
    return "\n".join(
        f"- {subject}: {text}" + (f" ({', '.join(workloads)})" if len(texts) > 1 else "")
        for subject, texts in seen.items()
        for text, workloads in texts.items()
    )
