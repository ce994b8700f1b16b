"""A number that changes with the steps consumed."""

import math
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_serializer, model_validator

from mqrl.config.section import Settings, means_unset
from mqrl.config.tables import Table

OPEN_ENDED_STEPS = 1_000_000  # the length of a preset's decay where nothing else gives it one


class Schedule(Settings):
    """A schedule: a plain number, or a table such as `{kind = "linear", start = 3e-4, end = 0}`."""

    kind: Literal["constant", "linear", "cosine", "piecewise"] = "constant"
    start: float | None = Field(None, ge=0, description="The first value.")
    end: float = Field(0.0, ge=0, description="The value from `steps` on.")
    steps: int | None = Field(None, gt=0, description="The length of the decay; by default, `--steps`.")
    points: list[tuple[NonNegativeFloat, NonNegativeFloat]] = Field(
        [], description="[steps, value] pairs, joined by straight lines."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        if means_unset(value):
            raise ValueError("should be a number or a schedule")
        return value if isinstance(value, dict | Schedule) else {"start": value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "piecewise":
            if not self.points or any(a[0] >= b[0] for a, b in pairwise(self.points)):
                raise ValueError("a piecewise schedule needs `points`: [steps, value] pairs in rising order")
            if self.start is not None or self.end or self.steps:
                raise ValueError("a piecewise schedule takes `points` only, not `start`, `end` or `steps`")
        elif self.points:
            raise ValueError('`points` goes with kind = "piecewise"')
        elif self.start is None:
            raise ValueError(f"a {self.kind} schedule needs `start`")
        elif self.kind == "constant" and (self.end or self.steps):
            raise ValueError('`end` and `steps` go with kind = "linear" or "cosine"')
        elif self.kind != "constant" and self.steps is None:
            raise ValueError(f"a {self.kind} schedule needs `steps`, or a run with --steps")
        return self

    @model_serializer
    def _as_written(self) -> Any:
        if self.kind == "constant":
            return self.start
        if self.kind == "piecewise":
            return {"kind": self.kind, "points": [list(point) for point in self.points]}
        return {"kind": self.kind, "start": self.start, "end": self.end, "steps": self.steps}

    def at(self, steps: int) -> float:
        """Returns the value after so many consumed steps."""
        if self.kind == "piecewise":
            for (x0, y0), (x1, y1) in pairwise(self.points):
                if steps < x1:
                    return y0 + (y1 - y0) * max(steps - x0, 0) / (x1 - x0)
            return self.points[-1][1]
        assert self.start is not None
        done = min(steps / self.steps, 1.0) if self.steps else 0.0
        if self.kind == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start + (self.end - self.start) * done


def default_decays(settings: type[Settings]) -> dict[str, Schedule]:
    """Returns, by name, the defaults of these settings that are linear or cosine schedules."""
    defaults = {name: field.default for name, field in settings.model_fields.items()}
    return {name: value for name, value in defaults.items() if isinstance(value, Schedule) and value.steps}


def with_length(value: Any, steps: int | None) -> Any:
    """Gives this length to a decay that has none of its own. Any other value is left as it is."""
    return {"steps": steps, **value} if steps and _is_decay(value) else value


def with_decays(algo: Table, settings: type[Settings], preset: Table, steps: int | None) -> Table:
    """Returns a new run's `[algo]` with the default decays in it, and with a length for each decay.

    That length is `steps`, the run's. Without them, a decay that ends above 0 is as long as the default one.
    `preset` is the preset's part of `algo`.
    """
    defaults = default_decays(settings)
    lengths = dict.fromkeys((name for name, value in preset.items() if _is_decay(value)), OPEN_ENDED_STEPS)
    lengths |= {name: default.steps or OPEN_ENDED_STEPS for name, default in defaults.items()}
    algo = algo | {name: _laid_over(default, algo.get(name, {})) for name, default in defaults.items()}
    return {
        name: with_length(
            value, steps or (lengths.get(name) if _is_decay(value) and value.get("end") else None)
        )
        for name, value in algo.items()
    }


def _is_decay(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("kind")).strip().lower() in ("linear", "cosine")


def _laid_over(default: Schedule, value: Any) -> Any:
    """Completes a part of a decay, such as a `start` alone, from the default. A whole schedule stays."""
    if not isinstance(value, dict) or "points" in value:
        return value
    if "kind" in value and ("start" in value or not _is_decay(value)):
        return value
    start, end = value.get("start"), default.end
    if isinstance(start, int | float) and default.start is not None:
        # A start beyond the default's end must not turn a fall into a rise, or a rise into a fall.
        end = min(start, end) if end < default.start else max(start, end)
    return {"kind": default.kind, "start": default.start, "end": end, **value}
