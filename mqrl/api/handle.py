"""`mqrl.Run`, the handle of a run that can be watched, changed, stopped and waited for, and `mqrl.attach`."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mqrl.api.background import Training, going_on, passed_on
from mqrl.api.changing import change_settings
from mqrl.api.logs import showing_logs
from mqrl.api.objects import named_settings
from mqrl.api.steering import RunSnapshot, order_stop, snapshot_for_steering, take_snapshot
from mqrl.api.terminal import say
from mqrl.errors import BadInput, Unavailable, nearest
from mqrl.fleet.launch import last_status
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted
from mqrl.run.catalog import find_run
from mqrl.run.pacing import paced
from mqrl.run.record import open_run
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.events import read_events
from mqrl.run.stored.orders import read_orders
from mqrl.store.layout import RunStore

POLL_S = 0.25

_COME_LATER = ("episodes/", "eval/")  # the charts that begin with the first episode, or the first score


@dataclass(frozen=True)
class Result:
    """How a call to `train` ended. `status` is all that `mqrl train --json` prints."""

    run: str
    version: int
    steps: int  # consumed
    return_mean: float | None
    reached: bool | None  # None with no target return
    seconds: float
    status: dict[str, Any] = field(repr=False)  # which would fill a notebook's cell


def result_of(status: dict[str, Any]) -> Result:
    numbers = (status["steps"]["consumed"], status["return_mean"], status["reached"], status["seconds"])
    return Result(status["run"], status["version"], *numbers, status)


def attach(
    run: str | None = None, *, store: str | os.PathLike[str] | None = None, redis: str | None = None
) -> "Run":
    """Returns the handle of a run, live or not, whatever started it. The defaults are the commands'."""
    location = RunLocation.of(run, redis, store)
    here = [training for training in list(going_on) if training.location.store.url == location.store.url]
    for training in here:
        if location.run is None or training.name in (None, location.run):
            training.recorded.wait()
    location = replace(location, run=find_run(location.store, location.run).run)
    own = next((training for training in here if training.name == location.run), None)
    return Run(own.location if own else location, own)


class Run:
    """A run's handle. Dropping it does nothing to the run."""

    def __init__(self, location: RunLocation, training: Training | None) -> None:
        self._given, self._training = location, training
        self._since = time.monotonic()

    def __repr__(self) -> str:
        name = self._training.name if self._training else self._given.run
        return f"<mqrl.Run {repr(name) if name else 'yet to be named'} in {self._given.store.url}>"

    @property
    def name(self) -> str:
        return self._training.await_record() if self._training else str(self._given.run)

    def status(self) -> dict[str, Any]:
        """Returns what `mqrl status --json` prints."""
        return self._snapshot().status

    def history(self, tag: str = "episodes/return") -> tuple[np.ndarray, np.ndarray]:
        """Returns one chart as two arrays, its steps and its values, as far as the last checkpoint.

        They are empty until the chart has a point.
        """
        objects = find_run(self._given.store, self.name)
        state = newest_state(objects)  # first, as its rows may be moving into a file
        rows = [*(state["charts"]["rows"] if state else ()), *read_events(objects, "learner")]
        rows += read_events(objects, "evaluator")
        points = {row["step"]: row["scalars"][tag] for row in rows if tag in row["scalars"]}
        known = {name for row in rows for name in row["scalars"]}
        awaited = tuple(kind for kind in _COME_LATER if not any(name.startswith(kind) for name in known))
        if known and not points and not (str(tag).startswith(awaited) or _may_come(objects, str(tag))):
            raise BadInput(
                f"The run {objects.run!r} has no chart {tag!r}. {nearest(str(tag), sorted(known))}"
            )
        steps = sorted(points)
        # Event files have float32, and a point must not change as it moves into one.
        return np.array(steps, np.int64), np.array([points[n] for n in steps], np.float32).astype(np.float64)

    def set(self, settings: Mapping[str, Any]) -> None:
        """Changes settings, by the dotted keys of `mqrl set`. It returns once a living learner has them."""
        if not isinstance(settings, Mapping):
            raise BadInput(f'Give settings by their keys, as in {{"algo.lr": 1e-4}}, not {settings!r:.60}.')
        location = replace(self._given, run=self.name)
        with contextlib.closing(snapshot_for_steering(location)) as snapshot, showing_logs():
            # Under debug=True, the learner goes on only once this call returns.
            waits = not (self._training and self._training.is_on_this_thread)
            try:
                change_settings(location, snapshot, named_settings(settings), waits=waits)
            except Interrupted as stop:
                raise passed_on(stop.signal) from None

    def stop(self) -> None:
        """Finishes the run as a limit would, on every host, and returns once it has saved."""
        if self._training:
            self._training.order_stop()
            if not self._training.is_on_this_thread:
                self._training.ended.wait()
            return
        snapshot = snapshot_for_steering(self._given)
        try:
            if snapshot.status["state"] != "finished" and not order_stop(snapshot):
                say(f"No learner of {snapshot.name!r} has answered. The order stands.{snapshot.redis_hint}")
        finally:
            snapshot.close()

    def wait(self, timeout: float | None = None) -> Result:
        """Returns the result once the run has finished or stopped. Raises TimeoutError after so many seconds.

        For a run that this process started, it raises what `mqrl.train` would, and Ctrl-C saves and stops it.
        """
        if self._training and self._training.wait(timeout):
            return result_of(self._training.result())
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._training:
            if _has_ended(snapshot := self._snapshot()):
                if snapshot.may_be_live:
                    say(f"This is the last checkpoint.{snapshot.redis_hint}")
                return result_of(last_status(*open_run(self._given.store, self.name), self._since))
            if (left_s := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(paced(self._given.store, POLL_S), left_s))
        raise TimeoutError(f"The run is still going on after {timeout} s.")

    def _snapshot(self) -> RunSnapshot:
        location = replace(self._given, run=self.name)
        try:
            snapshot = take_snapshot(location)
        except Unavailable:
            if location.redis:
                raise
            snapshot = take_snapshot(location)  # an embedded server ends with its run
        snapshot.close()
        return snapshot


def _may_come(objects: RunStore, tag: str) -> bool:
    """Whether the chart is of an episode metric or of sampled play, which may begin at any time."""
    metrics = open_run(objects.store, objects.run)[1].config.env.episode_metrics
    return tag.startswith("eval/sampled/") or tag in {kind + key for kind in _COME_LATER for key in metrics}


def _has_ended(run: RunSnapshot) -> bool:
    """Whether the run has finished and has its last score, or has no worker and is not about to start."""
    if run.status["state"] == "finished":
        return all(worker["role"] != "evaluator" for worker in run.status["workers"])
    revision = run.raw_record.revision
    if run.status["state"] not in ("created", "stopped"):
        return False
    return run.summary["revision"] >= revision or read_orders(run.objects).stop(revision)
