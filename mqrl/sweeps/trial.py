"""One trial: an ordinary run, supervised on a thread of the sweep's process, with its curve and its result.

If that process is killed, the run's workers save and end, as they do under a killed `mqrl train`.
"""

import contextlib
import math
import signal
import time
from collections.abc import Callable
from typing import Any

from mqrl.api.logs import logging_as, progress_parts
from mqrl.broker.home import forget_run
from mqrl.broker.versions import current_version
from mqrl.config.tables import Table
from mqrl.errors import MqrlError, Unavailable, user_traceback
from mqrl.fleet import launch
from mqrl.fleet.location import RunLocation
from mqrl.fleet.process import logging_thread
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.run.catalog import latest_revision
from mqrl.run.pacing import COMMANDS_S, paced
from mqrl.run.record import Record, read_record
from mqrl.run.reports.status import Status, read_status, read_status_and_summary, training_figures
from mqrl.run.stored.best import scores
from mqrl.run.stored.orders import give_order
from mqrl.store.layout import RunStore
from mqrl.sweeps.comparing import figure_of
from mqrl.sweeps.leases import Lease
from mqrl.sweeps.scoring import Edited, with_score
from mqrl.sweeps.stored import Plan, Result

RUNGS = (1 / 8, 1 / 4, 1 / 2)  # the shares of its limit at which a trial is compared with the others
SAFE_FROM = 3 / 4  # pruning it later would save too little
LEAST_EPISODES = 10  # the mean of fewer says too little, and short episodes end first
CURVE_SPACING = 1.05  # the least ratio between the steps of two points


class Trial:
    """Trains or resumes one run. `config` makes its settings, and `wake` tells the sweep's loop of news."""

    def __init__(
        self,
        location: RunLocation,
        plan: Plan,
        lease: Lease,
        config: Callable[[], Table],
        wake: Callable[[], object],
    ) -> None:
        self.name, self.lease = str(location.run), lease
        self.result: Result | None = None  # it stays None if the trial is left for later
        self.error: Exception | None = None  # a failure of this host, which says nothing of the trial
        self.has_ended = self.is_scoring = False
        self.rung: float | None = None  # the steps at which it is to be compared now
        self.progress_text = "starting"
        self._location, self._plan, self._config, self._wake = location, plan, config, wake
        self._objects, self._supervisor = RunStore(location.store, self.name), Supervisor()
        self._record: Record | None = None  # from when this host has recorded or resumed the run
        self._is_admitted = False  # to the run's Redis
        self._is_ordered_to_stop, self._news = False, (0, False)
        self._scored_version, self._scores_due = -1, 0.0

    def start(self) -> None:
        logging_thread(self.name, self._work).start()

    @property
    def is_interrupted(self) -> bool:
        return bool(self._supervisor.signals)

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        """Has the run save and stop, as that signal would have `mqrl train`."""
        self._supervisor.signals.append(number)

    def prune(self) -> None:
        """Finishes the run, as `mqrl stop` would. Before the run is recorded, it does nothing."""
        if self._record and not self._is_ordered_to_stop:
            broker = self._location.live_broker(self._objects, self._record)
            with contextlib.closing(broker) if broker else contextlib.nullcontext():
                give_order(self._objects, broker, "stop", revision=latest_revision(self._objects))
            self._is_ordered_to_stop = True

    def _work(self) -> None:
        try:
            with logging_as(None, progress=False, quiet=True, prefix=lambda: f"[{self.name}] "):
                self.result = self._outcome()
        except Interrupted:
            pass
        except Exception as error:
            self.error = error
        finally:
            self.has_ended = True
            self._wake()

    def _outcome(self) -> Result | None:
        """Returns the trial's result, or None if it was interrupted. Raises where this host is at fault."""
        stored, progress = read_record(self._objects), self.lease.progress
        try:
            if not progress.pruned:
                self._train(stored)
            elif not stored:  # its config was pruned under another seed
                return Result("pruned")
            return None if self.is_interrupted else self._result()
        except (Interrupted, Unavailable, Edited):
            raise
        except Exception as error:
            if self.is_interrupted:
                return None
            if (stored or self._record) and not (self._is_admitted or self.is_scoring):  # its settings passed
                raise
            self._location.check("learner")
            problem = str(error) if isinstance(error, MqrlError) else user_traceback(error)
            steps = int(progress.curve[-1][0]) if progress.curve else 0
            return Result("failed", steps=steps, curve=progress.curve, problem=problem[-4000:])

    def _train(self, stored: Record | None) -> None:
        if stored and read_status(self._objects, stored, None)["state"] == "finished":
            return
        overrides = {} if stored else self._config()

        def note_record(_: RunStore, record: Record) -> None:
            self._record = record

        def note_admission() -> None:
            self._is_admitted = True

        launch.train(
            self._location,
            None if stored else overrides["env"]["target"],
            overrides,
            self._watch,
            time.monotonic(),
            supervisor=self._supervisor,
            on_recorded=note_record,
            on_admitted=note_admission,
            as_recorded=bool(stored),
        )

    def _result(self) -> Result:
        self.is_scoring, self.rung = True, None
        record = read_record(self._objects)
        assert record
        status, summary = read_status_and_summary(self._objects, record, None)
        self._scores_due = 0.0
        self._extend_curve(status, summary)
        steps, reached = summary["trained_steps"], bool(summary["reached"])
        # An order to stop may come after the run has met its limit.
        is_cut = self.lease.progress.pruned and not reached and _share_done(record, summary) < 1
        if status["state"] == "finished":
            self._free_redis(record)
        curve = self.lease.progress.curve
        so_far = curve[-1][1] if is_cut and curve else None  # for want of an evaluator's score
        result = Result("pruned" if is_cut else "finished", so_far, steps=steps, reached=reached, curve=curve)
        return with_score(result, self._location, self._objects, record)

    def _free_redis(self, record: Record) -> None:
        """Empties a finished run's keys, or a long sweep would fill the user's Redis with cached weights."""
        if self._location.redis and (broker := self._location.live_broker(self._objects, record)):
            with contextlib.closing(broker), contextlib.suppress(MqrlError):
                if version := current_version(broker):
                    forget_run(broker, version.bundle.epoch)

    def _watch(self, record: Record, status: Status, summary: dict[str, Any]) -> None:
        """Follows the live run, a few times a second. It wakes the loop when there is a new rung to judge."""
        self.progress_text = " | ".join(progress_parts(record, status, summary))
        if status["state"] != "running" or not (share := _share_done(record, summary)):
            self.rung = None
            return
        self._extend_curve(status, summary)
        passed, curve = [rung for rung in RUNGS if rung <= share < SAFE_FROM], self.lease.progress.curve
        self.rung = summary["trained_steps"] * passed[-1] / share if passed else None
        news = len(passed), bool(self.rung and curve and curve[-1][0] >= self.rung)
        if news[1] and news != self._news:
            self._wake()
        self._news = news

    def _extend_curve(self, status: Status, summary: dict[str, Any]) -> None:
        metric, points = self._plan.metric, []
        if self._plan.curves == "training":
            figures = training_figures(status)
            if status["episodes"] >= LEAST_EPISODES:
                points = [(summary["trained_steps"], figures.get(metric.removeprefix("-")))]
        elif time.monotonic() >= self._scores_due:
            self._scores_due = time.monotonic() + paced(self._objects.store, 0.5, COMMANDS_S)
            new = scores(self._objects, range(self._scored_version + 1, 2**62))
            self._scored_version = max(new, default=self._scored_version)
            points = [(score["steps"], figure_of(score, metric)) for score in new.values()]
        curve = list(self.lease.progress.curve)  # a copy, as the loop's thread reads it
        for steps, value in points:
            if value is not None and math.isfinite(value) and (not curve or steps > curve[-1][0]):
                if len(curve) > 1 and curve[-1][0] < CURVE_SPACING * curve[-2][0]:
                    curve.pop()
                curve.append([steps, value])
        self.lease.progress.curve = curve


def _share_done(record: Record, summary: dict[str, Any]) -> float:
    """Returns how far a run has come towards the nearer of its limits of steps and of time."""
    stop = record.config.stop
    by_time = summary["learner_seconds"] / (60 * (stop.minutes or math.inf))
    return float(max(summary["trained_steps"] / (stop.steps or math.inf), by_time))
