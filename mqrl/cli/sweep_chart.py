"""Draws a sweep as its trials' scores against each setting."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mqrl.errors import BadInput
from mqrl.sweeps.comparing import value_text
from mqrl.sweeps.stored import StoredSweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMNS = 3
LONGEST_LABEL = 24

_LOOKS: dict[str, dict[str, Any]] = {
    "finished": {"marker": "o", "color": "#0072B2", "zorder": 3},
    "pruned, with its score then": {"marker": "o", "color": "#8A8A8A", "markerfacecolor": "none"},
    "failed, or no score": {"marker": "x", "color": "#D55E00", "markeredgewidth": 1.6, "clip_on": False},
    "mean of the seeds": {"marker": "_", "color": "#000000", "markersize": 15, "zorder": 4},
    "best": {"marker": "*", "color": "#E69F00", "markeredgecolor": "#000000", "markersize": 15, "zorder": 5},
}
_FINISHED, _PRUNED, _FAILED, _MEAN, _BEST = _LOOKS


def draw_sweep(sweep: StoredSweep, file: Path) -> list[dict[str, Any]]:
    """Draws a panel for each setting. Returns the trials that are in them."""
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    ended = [trial for trial in sweep.trials if trial in sweep.results]
    if not ended:
        raise BadInput(f"No trial of the sweep {sweep.name!r} has ended yet. Its curves take a --tag.")
    space, points = sweep.plan.space, _points(sweep, ended)
    rows = math.ceil(len(space) / COLUMNS)
    columns = math.ceil(len(space) / rows)
    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.1)
    figure = Figure(figsize=(max(8, 3.8 * columns), 1.4 + 3.2 * rows), dpi=150, layout=layout)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, key in zip(panels.flat, space, strict=False):
        _draw_panel(axes, key, space[key], points)
    for axes in panels.flat[len(space) :]:
        axes.set_visible(False)
    metric = sweep.plan.metric.removeprefix("-") + (" (lower is better)" if sweep.plan.sign < 0 else "")
    for axes in panels[:, 0]:
        axes.set_ylabel(metric, parse_math=False)
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    title = f"{sweep.name}: {len(ended):,} trials of {sweep.plan.method} search"
    figure.suptitle(title, x=0.015, ha="left", fontweight="bold", parse_math=False)
    figure.savefig(file)
    results = {trial: sweep.results[trial] for trial in ended}
    return [
        {"run": sweep.run(trial), "settings": sweep.settings(trial), "score": own.score, "state": own.state}
        for trial, own in results.items()
    ]


def _points(sweep: StoredSweep, ended: list[int]) -> dict[str, list[tuple[dict[str, Any], float | None]]]:
    """Returns the settings and the score of each point, by its look."""
    points: dict[str, list[tuple[dict[str, Any], float | None]]] = {look: [] for look in _LOOKS}
    for trial in ended:
        result = sweep.results[trial]
        if result.state != "pruned" or result.steps:  # or it never ran
            look = _FAILED if result.score is None else _PRUNED if result.state == "pruned" else _FINISHED
            points[look].append((sweep.settings(trial), result.score))
    for config in sweep.ranking():
        if (standing := sweep.standing(config)).state == "finished" and standing.score is not None:
            if not points[_BEST]:
                points[_BEST].append((sweep.configs[config], standing.score))
            elif sweep.plan.seeds > 1:
                points[_MEAN].append((sweep.configs[config], standing.score))
    return {look: own for look, own in points.items() if own}


def _draw_panel(
    axes: "Axes",
    key: str,
    dimension: dict[str, Any],
    points: dict[str, list[tuple[dict[str, Any], float | None]]],
) -> None:
    choices = dimension.get("choices", [])
    are_numbers = all(type(choice) in (int, float) for choice in choices)
    ordered = sorted(choices) if are_numbers else choices
    places = {json.dumps(choice, sort_keys=True): n for n, choice in enumerate(ordered)}
    if dimension.get("log"):
        axes.set_xscale("log")
    for look, own in points.items():
        x = [places[json.dumps(s[key], sort_keys=True)] if choices else s[key] for s, _ in own]
        if look == _FAILED:  # on the panel's floor
            where: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "scaley": False}
            axes.plot(x, [0] * len(x), linestyle="", label=look, **where, **_LOOKS[look])
        else:
            axes.plot(x, [score or 0.0 for _, score in own], linestyle="", label=look, **_LOOKS[look])
    if choices:
        labels = [value_text(choice)[:LONGEST_LABEL] for choice in ordered]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("  ".join(labels)) > 36 else {}
        axes.set_xticks(range(len(labels)), labels, parse_math=False, **slant)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    else:
        axes.update_datalim([(dimension["low"], 0), (dimension["high"], 0)], updatey=False)
        axes.autoscale_view()
        if isinstance(dimension["low"], int) and not dimension["log"]:
            axes.locator_params(axis="x", integer=True)
    axes.set_xlabel(key, parse_math=False)
    axes.grid(color="#E4E4E4", linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
