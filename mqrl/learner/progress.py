"""What the learner measures: how far the run has come, whether that meets a limit, and the charts."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from mqrl.broker.versions import announced_best
from mqrl.config.settings import Config
from mqrl.envs.metrics import EpisodeMetrics, Numbers
from mqrl.learner.curriculum import why_over
from mqrl.learner.intake import Accepted
from mqrl.run.ledger import Ledger
from mqrl.run.record import Record
from mqrl.run.stored.best import judged_mean
from mqrl.run.stored.events import Row, event_keys, events_key, write_events
from mqrl.run.worker import Job
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

WINDOW_EPISODES = 100
TARGET_POLL_S = 0.05
STAGES = ("wait", "decode", "update", "publish", "checkpoint")
RATE_WINDOW_S = 5.0


class Progress:
    """The run's counts, recent episodes and clock. A checkpoint stores its public attributes by name."""

    def __init__(self, record: Record) -> None:
        self._clock_from, self._config = record.clock_from or record.revision, record.config
        self.task = ""  # the one that the returns are of
        self.task_from = 0  # the first version of the present task, whose episodes are the first to count
        self.stage = 0  # of the curriculum, by its index
        self.stage_from = [0, 0]  # the updates and the steps before it
        self.best_mean: float | None = None  # the evaluator's
        self.revision = record.revision
        self.updates = self.episodes = self.max_lag = 0
        self.returns: deque[float] = deque(maxlen=WINDOW_EPISODES)
        self.lengths: deque[float] = deque(maxlen=WINDOW_EPISODES)
        self._metrics = EpisodeMetrics(record.config.env.episode_metrics)
        self.metrics: deque[Numbers] = deque(maxlen=WINDOW_EPISODES)  # of the same episodes
        self.metric_kinds = self._metrics.kinds
        self.metric_means: Numbers = {}  # of each metric that an episode has ever given
        self.lags: deque[int] = deque(maxlen=200)
        self.earlier_s = 0.0  # under earlier revisions
        self.first_batch_s: float | None = None
        self.last_update_s = 0.0
        self.resume_clock(0.0)

    @property
    def seconds(self) -> float:
        """The time for which learners have led the run since its limit of minutes was given."""
        return time.monotonic() - self._zero

    def resume_clock(self, seconds: float) -> None:
        self._zero = time.monotonic() - seconds

    def scores(self, accepted: Accepted) -> bool:
        """Returns whether a segment's episodes are of the present task and stage."""
        # A version's update says which stage it names, also when a learner repeats lost updates.
        return accepted.segment.version >= self.task_from and accepted.entry.update >= self.stage_from[0]

    def count(self, batch: Sequence[Accepted], started_s: float) -> None:
        """Counts one update, which began at `started_s` on the run's clock."""
        self.updates += 1
        self.last_update_s = self.seconds
        if self.first_batch_s is None:
            self.first_batch_s = started_s
        for accepted in batch:
            episodes = accepted.segment.arrays["episodes"]
            self.episodes += len(episodes)
            if self.scores(accepted):
                rows = episodes[:, 1].nonzero()[0][-WINDOW_EPISODES:]  # the others are only counted
                returns, lengths = episodes[rows].T.tolist()
                self.returns.extend(returns)
                self.lengths.extend(lengths)
                self.metrics.extend(self._metrics.decode(accepted.segment.arrays, rows.tolist()))
            self.lags.append(accepted.lag)
            self.max_lag = max(self.max_lag, accepted.lag)
        if self.metric_means or any(self.metrics):
            self.metric_means = self._metrics.means(self.metrics, self.metric_means)

    def apply_settings(self, config: Config) -> None:
        self._config, self.stage = config, min(self.stage, config.curriculum.last)

    def leave_stage_if_over(self, steps: int) -> str | None:
        """Goes on to the next stage if this one has met a condition, and then returns what met it."""
        if not self._config.curriculum.stages:  # one that is added later begins then
            self.stage_from = [0, steps]
        if self.stage >= self._config.curriculum.last:
            return None
        stage, episodes = (
            self._config.curriculum.stages[self.stage],
            (self.returns, self.lengths, self.metrics),
        )
        if why := why_over(stage, steps - self.stage_from[1], episodes, self._metrics):
            self.stage, self.stage_from = self.stage + 1, [self.updates, steps]
        return why

    @property
    def curriculum(self) -> dict[str, int] | None:
        """Its part of the status, in which stages count from 1."""
        stages = len(self._config.curriculum.stages)
        return {"stage": self.stage + 1, "stages": stages} if stages else None

    def forget_returns(self) -> None:
        self.metrics.clear()
        self.metric_means = {}
        self.returns.clear()
        self.lengths.clear()

    def reached(self) -> bool | None:
        """Returns whether the target return is met, or None if the run has none."""
        if (target := self._config.stop.target_return) is None:
            return None
        if self._config.judged:  # by the evaluator, since training episodes explore
            return self.best_mean is not None and self.best_mean >= target
        if self.stage < self._config.curriculum.last:
            return False
        return len(self.returns) == WINDOW_EPISODES and sum(self.returns) / WINDOW_EPISODES >= target

    def limit_met(self, consumed: int) -> bool:
        stop = self._config.stop
        out_of_steps = stop.steps is not None and consumed >= stop.steps
        out_of_time = stop.minutes is not None and self.seconds >= 60 * stop.minutes
        return out_of_steps or out_of_time or bool(self.reached())

    def summary(self) -> dict[str, Any]:
        lags = sorted(self.lags) or [0]
        return {
            "updates": self.updates,
            "episodes": self.episodes,
            "return_mean": _mean(self.returns),
            "info": self.metric_means,
            "recent_episodes": len(self.metrics),
            "best_mean": self.best_mean,
            "task": self.task,
            "task_from": self.task_from,
            "curriculum": self.curriculum,
            "lag": {"p50": lags[len(lags) // 2], "p95": lags[len(lags) * 95 // 100], "max": self.max_lag},
            "learner_seconds": self.seconds,
            "train_seconds": 0.0 if self.first_batch_s is None else self.last_update_s - self.first_batch_s,
            "reached": self.reached(),
        }

    def save(self) -> dict[str, Any]:
        fields = {k: list(v) if isinstance(v, deque) else v for k, v in vars(self).items() if k[0] != "_"}
        return {**fields, "seconds": self.seconds}

    def restore(self, state: dict[str, Any]) -> None:
        self.updates, self.episodes, self.max_lag = state["updates"], state["episodes"], state["max_lag"]
        for name in ("returns", "lengths", "lags"):
            getattr(self, name).extend(state[name])
        if state.get("metric_kinds") == self.metric_kinds:
            self.metrics.extend(state["metrics"])
            self.metric_means = state["metric_means"]
        self.task, self.task_from = state.get("task", ""), state.get("task_from", 0)
        self.stage = min(state.get("stage", 0), self._config.curriculum.last)
        self.stage_from = state.get("stage_from", [0, 0])
        self.earlier_s = state["earlier_s"]
        if self._clock_from <= state["revision"] <= self.revision:
            self.first_batch_s, self.last_update_s = state["first_batch_s"], state["last_update_s"]
            self.resume_clock(state["seconds"])
        else:
            self.earlier_s += state["seconds"]


class TargetWatcher:
    """Passes on the evaluator's best mean return, in a run whose target the evaluator judges.

    That is so where training episodes explore, or are played against past selves.
    """

    def __init__(self, job: Job, on_change: Callable[[float | None], None]) -> None:
        self._job, self._on_change = job, on_change
        self._record: Record | None = None
        self._due_at = math.inf
        self._heard: bytes | None = None

    def poll(self, record: Record) -> None:
        """`record` has the learner's present settings."""
        if record is not self._record:
            is_needed = record.config.judged and record.config.stop.target_return is not None
            self._record, self._due_at = record, -math.inf if is_needed else math.inf
            self._heard = b""  # no announcement equals this, so the store is read once
        if time.monotonic() < self._due_at:
            return
        job, self._due_at = self._job, time.monotonic() + TARGET_POLL_S
        if (announced := job.retrier.retry("Redis", lambda: announced_best(job.broker))) != self._heard:
            self._on_change(job.retrier.retry("The store", lambda: judged_mean(job.objects, record.task)))
            self._heard = announced


class Stopwatch:
    """Measures where the loop's time goes. Each lap counts for the stage that has just ended."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(STAGES, 0.0)
        self._last = time.monotonic()
        self._marks: deque[tuple[float, int, float]] = deque()  # time, steps consumed, time spent waiting

    def lap(self, stage: str) -> None:
        now = time.monotonic()
        self.totals[stage] += now - self._last
        self._last = now

    def restart(self) -> None:
        """Leaves out the time since the last lap: a pause belongs to no stage and to no rate."""
        self._last = time.monotonic()
        self._marks.clear()

    def rates(self, consumed: int) -> tuple[float, float]:
        """Returns the steps a second and the share of time spent waiting, over the last few seconds."""
        now, marks = time.monotonic(), self._marks
        if not marks or (consumed > marks[-1][1] and now > marks[-1][0] + 0.1):
            marks.append((now, consumed, self.totals["wait"]))
        while len(marks) > 2 and marks[1][0] < now - RATE_WINDOW_S:
            marks.popleft()
        seconds = max(now - marks[0][0], 1e-3)
        return (consumed - marks[0][1]) / seconds, min((self.totals["wait"] - marks[0][2]) / seconds, 1.0)


class Charts:
    """Gathers rows of scalars for TensorBoard.

    Rows travel in checkpoints until they are written, so a restart leaves no gap and no repeat.
    """

    def __init__(self, progress: Progress, info_fields: Sequence[str]) -> None:
        self.rows: list[Row] = []
        self.files = 0  # written so far
        self.stopwatch = Stopwatch()
        self._progress, self._info_fields = progress, info_fields
        self._info = np.zeros((len(info_fields), 2))
        self._training: Mapping[str, SupportsFloat] = {}
        self._stages = dict(self.stopwatch.totals)
        self._row_at, self._skipped = -math.inf, 0.0

    def observe(self, batch: Sequence[Accepted], training: Mapping[str, SupportsFloat]) -> None:
        """Notes an update's batch and its trainer's numbers, for the next row."""
        self._training = training
        for accepted in batch:
            self._info += accepted.segment.arrays["info"]

    def add_row(self, ledger: Ledger, steps: int, *, force: bool = False) -> None:
        """Adds a row if one is due. They thin out as the run grows: from ten a second to one in ten."""
        progress, seconds = self._progress, self._progress.earlier_s + self._progress.seconds
        if not self._training or not (force or seconds >= self._row_at + min(max(seconds / 200, 0.1), 10)):
            return
        spent = {stage: total - self._stages[stage] for stage, total in self.stopwatch.totals.items()}
        info = zip(self._info_fields, self._info, strict=True)
        scalars = {
            "episodes/return": _mean(progress.returns),
            "episodes/length": _mean(progress.lengths),
            **{f"episodes/{key}": mean for key, mean in progress.metric_means.items()},
            "curriculum/stage": progress.curriculum and progress.stage + 1,
            "pipeline/seconds": seconds,
            "pipeline/steps_per_s": self.stopwatch.rates(steps)[0],
            "pipeline/lag": _mean(progress.lags),
            **{f"steps/{fate}": getattr(ledger, fate) for fate in ("dropped", "quarantined", "lost")},
            **{f"stages/{stage}": part / (sum(spent.values()) or 1) for stage, part in spent.items()},
            **{_tag(name): _as_float(value) for name, value in self._training.items()},
            **{f"info/{name}": total / n for name, (total, n) in info if n},
        }
        finite = {tag: float(x) for tag, x in scalars.items() if x is not None and abs(x) < 3e38}
        self.rows.append(Row(step=steps, time=time.time(), scalars=finite))
        skipped = max(self._skipped, sum(count for tag, count in finite.items() if tag.endswith("/skipped")))
        if skipped > self._skipped:
            log.warning("Gradient steps skipped so far because they were not finite: %d.", skipped)
        self._row_at, self._skipped = seconds, skipped
        self._stages, self._training = dict(self.stopwatch.totals), {}
        self._info[:] = 0

    def file_is_due(self) -> bool:
        """Returns whether to write the rows. Files thin out too, from one in 5 s to one in 10 minutes."""
        wait_s = min(max((self._progress.earlier_s + self._progress.seconds) / 20, 5), 600)
        return bool(self.rows) and time.time() > self.rows[0]["time"] + wait_s

    def note_written(self, rows: int) -> None:
        """Forgets so many of the oldest rows, which an event file now has."""
        if rows:
            self.rows, self.files = self.rows[rows:], self.files + 1

    def rewind_files(self, objects: RunStore) -> None:
        """Makes the event files end where the checkpoint does, whether its learner wrote them or not."""
        first_unwritten = events_key(objects, "learner", self.files + bool(self.rows))
        objects.store.delete([key for key in event_keys(objects, "learner") if key >= first_unwritten])
        if self.rows:
            write_events(objects, "learner", self.files, self.rows)
            self.note_written(len(self.rows))

    def save(self) -> dict[str, Any]:
        return {"rows": list(self.rows), "files": self.files}

    def restore(self, state: dict[str, Any]) -> None:
        self.rows, self.files = state["rows"], state["files"]


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _tag(name: str) -> str:
    return name if name.startswith(("policies/", "league/", "demos/")) else f"train/{name}"


def _as_float(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)
