"""How far a run has come, and whether that meets one of its limits."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from mqrl.config.sections import StopSettings
from mqrl.learner.intake import Accepted

WINDOW_EPISODES = 100


class Progress:
    def __init__(self, revision: int, *, judged: bool = False, clock_from: int = 0) -> None:
        self._clock_from = clock_from or revision
        self.task = ""  # the one that the returns are of
        self.task_from = 0  # the first version of the present task, whose episodes are the first to count
        self._judged = judged  # by the evaluator, since training episodes explore
        self.best_mean: float | None = None
        self.revision = revision
        self.updates = 0
        self.episodes = 0
        self.returns: deque[float] = deque(maxlen=WINDOW_EPISODES)
        self.lengths: deque[float] = deque(maxlen=WINDOW_EPISODES)
        self.lags: deque[int] = deque(maxlen=200)
        self.max_lag = 0
        self.earlier_s = 0.0  # under earlier revisions
        self.first_batch_s: float | None = None
        self.last_update_s = 0.0
        self.resume_clock(0.0)

    @property
    def seconds(self) -> float:
        """For how long a learner has led the run since its limit of minutes was given."""
        return time.monotonic() - self._zero

    def resume_clock(self, seconds: float) -> None:
        self._zero = time.monotonic() - seconds

    def count(self, batch: Sequence[Accepted], started_s: float) -> None:
        self.updates += 1
        self.last_update_s = self.seconds
        if self.first_batch_s is None:
            self.first_batch_s = started_s
        for accepted in batch:
            returns, lengths = accepted.segment.arrays["episodes"].T.tolist()
            self.episodes += len(returns)
            if accepted.segment.version >= self.task_from:
                self.returns.extend(returns)
                self.lengths.extend(lengths)
            self.lags.append(accepted.lag)
            self.max_lag = max(self.max_lag, accepted.lag)

    def reached(self, stop: StopSettings) -> bool | None:
        if stop.target_return is None:
            return None
        if self._judged:
            return self.best_mean is not None and self.best_mean >= stop.target_return
        return (
            len(self.returns) == WINDOW_EPISODES and sum(self.returns) / WINDOW_EPISODES >= stop.target_return
        )

    def limit_met(self, stop: StopSettings, consumed: int) -> bool:
        out_of_steps = stop.steps is not None and consumed >= stop.steps
        out_of_time = stop.minutes is not None and self.seconds >= 60 * stop.minutes
        return out_of_steps or out_of_time or bool(self.reached(stop))

    def summary(self) -> dict[str, Any]:
        lags = sorted(self.lags) or [0]
        return {
            "updates": self.updates,
            "episodes": self.episodes,
            "return_mean": mean(self.returns),
            "best_mean": self.best_mean,
            "task": self.task,
            "task_from": self.task_from,
            "lag": {"p50": lags[len(lags) // 2], "p95": lags[len(lags) * 95 // 100], "max": self.max_lag},
            "learner_seconds": self.seconds,
            "train_seconds": 0.0 if self.first_batch_s is None else self.last_update_s - self.first_batch_s,
        }

    def save(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, deque) else v for k, v in vars(self).items() if k[0] != "_"}
        return {**fields, "seconds": self.seconds}

    def restore(self, state: dict[str, Any]) -> None:
        self.updates, self.episodes, self.max_lag = state["updates"], state["episodes"], state["max_lag"]
        for name in ("returns", "lengths", "lags"):
            getattr(self, name).extend(state[name])
        self.task, self.task_from = state.get("task", ""), state.get("task_from", 0)
        self.earlier_s = state["earlier_s"]
        if self._clock_from <= state["revision"] <= self.revision:
            self.first_batch_s, self.last_update_s = state["first_batch_s"], state["last_update_s"]
            self.resume_clock(state["seconds"])
        else:
            self.earlier_s += state["seconds"]


def mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
