"""Marks on a plot, where a run's settings or its stage changed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqrl.cli.output import one_line
from mqrl.run.reports.changes import read_changes
from mqrl.run.stored.events import read_events
from mqrl.store.layout import RunStore

LABEL_GAP = 0.022  # of the axis, which a label needs to itself
MOST_LABELS = 12


@dataclass(frozen=True)
class Mark:
    run: str
    x: float
    label: str


def read_marks(objects: RunStore, *, seconds: bool) -> list[Mark]:
    """Returns a mark for each change in the run's history, at its steps or at the learner's seconds."""
    changes = read_changes(objects)
    places = [change["steps"] for change in changes]
    if changes and seconds:
        rows = [(row["step"], row["scalars"]["pipeline/seconds"]) for row in read_events(objects, "learner")]
        steps, times = np.array([(0, 0.0), *sorted(rows)]).T
        places = np.interp(places, steps, times).tolist()
    return [Mark(objects.run, x, _label(change)) for x, change in zip(places, changes, strict=True)]


def draw_marks(axes: Any, marks: Sequence[Mark], colour_of: Callable[[str], str]) -> None:
    """Draws a line for each, with its label where that has room."""
    labelled_at, gap = -math.inf, LABEL_GAP * axes.get_xlim()[1]
    for mark in sorted(marks, key=lambda mark: mark.x):
        colour = colour_of(mark.run)
        axes.axvline(mark.x, color=colour, linewidth=0.8, linestyle=(0, (4, 3)), alpha=0.7, zorder=1)
        if len(marks) <= MOST_LABELS and mark.x >= labelled_at + gap:
            labelled_at = mark.x
            axes.annotate(
                mark.label, (mark.x, 0.02), xycoords=axes.get_xaxis_transform(), xytext=(3, 0),
                textcoords="offset points", rotation=90, va="bottom", fontsize=7.5, color=colour,
                parse_math=False,
            )  # fmt: skip


def _label(change: dict[str, Any]) -> str:
    if "stage" in change:
        return f"stage {change['stage']}"
    named = [
        key if isinstance(new, dict | list) else f"{key} = {'none' if new is None else new}"
        for key, (_, new) in change["settings"].items()
    ]
    return one_line(", ".join(named) or "a new task", 60)
