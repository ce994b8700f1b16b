"""Learning curves: from a run's event files to a picture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mqrl.errors import BadInput, nearest
from mqrl.run.stored.events import read_events
from mqrl.store.layout import RunStore

TRAINING, EVALUATION, SECONDS = "episodes/return", "eval/return", "pipeline/seconds"
RATING = "league/rating"
MAX_POLICIES = 21  # that colours and dashes tell apart

_LEGENDS = {TRAINING: "training (last 100 episodes)", EVALUATION: "evaluator (fixed seeds)"}
_AXES = {RATING: "Elo rating of the champion"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.")


@dataclass(frozen=True)
class Curve:
    run: str
    tag: str
    x: list[float]
    y: list[float]


def read_curves(runs: Sequence[RunStore], tags: Sequence[str], *, seconds: bool) -> list[Curve]:
    """Those that have points. Seconds are the learner's own, so a pause between resumes takes none."""
    curves, known = [], set[str]()
    for objects in runs:
        rows = [row for role in ("learner", "evaluator") for row in read_events(objects, role)]
        known.update(tag for row in rows for tag in row["scalars"])
        clock = [(0, 0.0), *((r["step"], r["scalars"][SECONDS]) for r in rows if SECONDS in r["scalars"])]
        for tag in tags:
            if points := sorted((r["step"], r["scalars"][tag]) for r in rows if tag in r["scalars"]):
                x, y = np.array(points).T
                if seconds:
                    times = np.array(sorted(clock)).T
                    x = np.interp(x, times[0], times[1])
                curves.append(Curve(objects.run, tag, x.tolist(), y.tolist()))
    if curves:
        return curves
    names = ", ".join(repr(objects.run) for objects in runs)
    if not known:
        raise BadInput(f"There are no charts of {names} yet. They come after a few seconds of training.")
    why = "No episode has ended yet; choose a --tag. " if tags[0] == TRAINING else ""
    hint = nearest("" if why else tags[0], sorted(known))
    raise BadInput(f"There is no {tags[0]!r} in the charts of {names}. {why}{hint}")


def draw(curves: Sequence[Curve], file: Path, title: str, *, seconds: bool) -> None:
    """A colour a run. The evaluator's few scores are dots, and everything else is a line."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    by_policy = all(c.tag.startswith("policies/") for c in curves) and len({c.tag for c in curves}) > 1
    if by_policy:  # drawn as if each were a run
        curves = [
            replace(c, run=c.tag.removeprefix("policies/").rpartition("/")[0], tag=TRAINING) for c in curves
        ]
    runs, tags = (list(dict.fromkeys(getattr(curve, key) for curve in curves)) for key in ("run", "tag"))
    figure = Figure(figsize=(8, 4.8), dpi=150, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)  # type: ignore[union-attr, call-arg]
    axes = figure.subplots()

    def style(tag: str, run: int | None) -> dict[str, object]:
        colour = "#555555" if run is None else _COLOURS[run % len(_COLOURS)]
        if tag in (EVALUATION, RATING):
            dots = {"marker": "o", "markersize": 4.5, "markerfacecolor": "white", "markeredgewidth": 1.3}
            return {"color": colour, "linestyle": ":", "linewidth": 0.9, "zorder": 3, **dots}
        return {"color": colour, "linestyle": _DASHES[(run or 0) // len(_COLOURS) % 3], "linewidth": 1.8}

    for curve in curves:
        look = {"marker": "." if len(curve.x) == 1 else "", "markevery": max(len(curve.x) // 60, 1)}
        axes.add_line(Line2D(curve.x, curve.y, **look | style(curve.tag, runs.index(curve.run))))  # type: ignore[arg-type]
    axes.autoscale()

    keys = {run: style("", n) for n, run in enumerate(runs)} if len(runs) > 1 else {}
    keys |= {_LEGENDS[tag]: style(tag, None if len(runs) > 1 else 0) for tag in tags if tag in _LEGENDS}
    if keys:
        handles = [Line2D([], [], **look) for look in keys.values()]  # type: ignore[arg-type]
        columns = min(len(keys), max(100 // (max(map(len, keys)) + 8), 1))
        figure.legend(handles, list(keys), loc="outside lower center", ncols=columns, frameon=False)
    axes.set_title(title, loc="left", fontweight="bold", parse_math=False, wrap=True)
    axes.set_xlabel("seconds of training" if seconds else "environment steps")
    axes.set_ylabel("return" if tags[0] in _LEGENDS else _AXES.get(tags[0], tags[0]), parse_math=False)
    if not seconds:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(color="#E4E4E4", linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)
