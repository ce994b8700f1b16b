"""What the learner measures about itself and the run, gathered into rows for TensorBoard."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from mqrl.learner.intake import Accepted
from mqrl.learner.progress import Progress, mean
from mqrl.run.ledger import Ledger
from mqrl.run.stored.events import Row

log = logging.getLogger(__name__)

STAGES = ("wait", "decode", "update", "publish", "checkpoint")
RATE_WINDOW_S = 5.0


class Stopwatch:
    """Where the loop's time goes. Each lap goes to the stage that has just ended."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(STAGES, 0.0)
        self._last = time.monotonic()
        self._marks: deque[tuple[float, int, float]] = deque()  # time, steps consumed, time spent waiting

    def lap(self, stage: str) -> None:
        now = time.monotonic()
        self.totals[stage] += now - self._last
        self._last = now

    def restart(self) -> None:
        """After a pause, which belongs to no stage and to no rate."""
        self._last = time.monotonic()
        self._marks.clear()

    def rates(self, consumed: int) -> tuple[float, float]:
        """Steps a second and the share of time spent waiting, over the last few seconds or batches."""
        now, marks = time.monotonic(), self._marks
        if not marks or (consumed > marks[-1][1] and now > marks[-1][0] + 0.1):
            marks.append((now, consumed, self.totals["wait"]))
        while len(marks) > 2 and marks[1][0] < now - RATE_WINDOW_S:
            marks.popleft()
        seconds = max(now - marks[0][0], 1e-3)
        return (consumed - marks[0][1]) / seconds, min((self.totals["wait"] - marks[0][2]) / seconds, 1.0)


class Charts:
    """Rows travel in checkpoints until they are written, so a restart leaves no gap and no repeat."""

    def __init__(self, info_fields: Sequence[str]) -> None:
        self.rows: list[Row] = []
        self.files = 0  # written so far
        self.stopwatch = Stopwatch()
        self._info_fields = info_fields
        self._info = np.zeros((len(info_fields), 2))
        self._training: Mapping[str, SupportsFloat] = {}
        self._stages = dict(self.stopwatch.totals)
        self._row_at = -math.inf
        self._skipped = 0.0

    def observe(self, batch: Sequence[Accepted], training: Mapping[str, SupportsFloat]) -> None:
        self._training = training
        for accepted in batch:
            self._info += accepted.segment.arrays["info"]

    def add_row(self, progress: Progress, ledger: Ledger, steps: int, *, force: bool = False) -> None:
        """Rows thin out as the run grows: from ten a second to one in ten seconds."""
        seconds = progress.earlier_s + progress.seconds
        if not self._training or not (force or seconds >= self._row_at + min(max(seconds / 200, 0.1), 10)):
            return
        spent = {stage: total - self._stages[stage] for stage, total in self.stopwatch.totals.items()}
        scalars = {
            "episodes/return": mean(progress.returns),
            "episodes/length": mean(progress.lengths),
            "pipeline/seconds": seconds,
            "pipeline/steps_per_s": self.stopwatch.rates(steps)[0],
            "pipeline/lag": mean(progress.lags),
            **{f"steps/{fate}": getattr(ledger, fate) for fate in ("dropped", "quarantined", "lost")},
            **{f"stages/{stage}": part / (sum(spent.values()) or 1) for stage, part in spent.items()},
            **{_tag(name): _as_float(value) for name, value in self._training.items()},
            **{
                f"info/{name}": total / n
                for name, (total, n) in zip(self._info_fields, self._info, strict=True)
                if n
            },
        }
        finite = {
            tag: float(value) for tag, value in scalars.items() if value is not None and abs(value) < 3e38
        }
        self.rows.append(Row(step=steps, time=time.time(), scalars=finite))
        skipped = max(self._skipped, sum(count for tag, count in finite.items() if tag.endswith("/skipped")))
        if skipped > self._skipped:
            log.warning("Gradient steps skipped so far because they were not finite: %d.", skipped)
        self._row_at, self._stages, self._training, self._skipped = (
            seconds,
            dict(self.stopwatch.totals),
            {},
            skipped,
        )
        self._info[:] = 0

    def file_is_due(self, progress: Progress) -> bool:
        """Files thin out too: from one in five seconds to one in ten minutes."""
        wait_s = min(max((progress.earlier_s + progress.seconds) / 20, 5), 600)
        return bool(self.rows) and time.time() > self.rows[0]["time"] + wait_s

    def written(self, rows: int) -> None:
        if rows:
            self.rows, self.files = self.rows[rows:], self.files + 1

    def save(self) -> dict[str, Any]:
        return {"rows": list(self.rows), "files": self.files}

    def restore(self, state: dict[str, Any]) -> None:
        self.rows, self.files = state["rows"], state["files"]


def _tag(name: str) -> str:
    return name if name.startswith(("policies/", "league/")) else f"train/{name}"


def _as_float(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)
