"""Reads a run as it is now, and waits for its learner to follow an order, for commands and handles alike.

`mqrl status` needs this module, so it imports no NumPy or pydantic.
"""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mqrl.api.terminal import say
from mqrl.broker.connection import Broker
from mqrl.broker.steering import mark_finished
from mqrl.broker.view import View, read_view
from mqrl.errors import Unavailable
from mqrl.fleet.location import RunLocation
from mqrl.run.catalog import RawRecord, open_raw_run
from mqrl.run.reports.status import Status, status_of
from mqrl.run.stored.orders import give_order
from mqrl.store.layout import RunStore

ANSWER_S = 30.0  # how long a living learner is waited for
POLL_S = 0.1


@dataclass(frozen=True)
class RunSnapshot:
    """A run as it was when the command began."""

    objects: RunStore
    raw_record: RawRecord
    broker: Broker | None
    view: View | None
    status: Status
    summary: dict[str, Any]

    @property
    def name(self) -> str:
        return self.objects.run

    @property
    def may_be_live(self) -> bool:
        """Whether it was running at its last checkpoint, and may still be, on a Redis not named."""
        return self.broker is None and self.summary["state"] == "running"

    @property
    def redis_hint(self) -> str:
        """A sentence about --redis to end a message with, or an empty string."""
        return " If the run is live on a Redis of yours, name that with --redis." if self.may_be_live else ""

    def close(self) -> None:
        if self.broker:
            self.broker.close()


def take_snapshot(location: RunLocation) -> RunSnapshot:
    """Reads a run. A finished run needs no Redis, so there a Redis that is gone is no failure."""
    objects, raw_record = open_raw_run(location.store, location.run)
    broker = location.live_broker(objects, raw_record)
    try:
        view = read_view(broker) if broker else None
        return RunSnapshot(objects, raw_record, broker, view, *status_of(objects, raw_record, broker, view))
    except Unavailable as error:
        status, summary = status_of(objects, raw_record, None, None)
        if status["state"] != "finished":
            raise
        say(f"{error} The run has finished, so this is from the store.")
        return RunSnapshot(objects, raw_record, None, None, status, summary)


def snapshot_for_steering(location: RunLocation) -> RunSnapshot:
    """Reads a run, and raises unless this Redis user and this store may give it orders."""
    snapshot = take_snapshot(location)
    if snapshot.broker:
        from mqrl.run.home import require_own_store  # commands that only look start sooner without it

        snapshot.broker.check_steering()
        require_own_store(snapshot.objects, snapshot.broker)
    return snapshot


def order_stop(run: RunSnapshot) -> bool:
    """Tells the run to finish, and returns whether its learner has saved and done so."""
    give_order(run.objects, run.broker, "stop", revision=run.raw_record.revision)
    finished = await_learner(run, lambda status, _: status["state"] == "finished")
    with contextlib.suppress(Unavailable):  # the order is in the store, and stands without Redis
        if not finished and run.broker and not has_a_learner(read_view(run.broker)):
            mark_finished(run.broker, run.raw_record.revision)
    return finished


def await_learner(
    run: RunSnapshot, is_done: Callable[[Status, dict[str, Any]], bool], *, restarts: bool = False
) -> bool:
    """Polls the run's status until `is_done`. Returns False if time runs out or no learner is alive.

    Where the order `restarts` a living learner, it waits for the next one.
    """
    deadline, broker = time.monotonic() + ANSWER_S, run.broker
    while broker and time.monotonic() < deadline:
        try:
            view = read_view(broker)
            status, summary = status_of(run.objects, run.raw_record, broker, view)
        except Unavailable:  # an embedded server ends with its run
            return is_done(*status_of(run.objects, run.raw_record, None, None))
        if is_done(status, summary):
            return True
        if not has_a_learner(run.view if restarts else view):
            break
        time.sleep(POLL_S)
    return False


def has_a_learner(view: View | None) -> bool:
    """Whether a learner leads, stands by or is starting."""
    return bool(view and (view.has_learner or any(w.get("role") == "learner" for w in view.workers.values())))
