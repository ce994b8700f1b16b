"""Reads a run for an admin command: its record, its Redis if one is known, and its status."""

from dataclasses import dataclass
from typing import Any

from mqrl.api.terminal import say
from mqrl.broker.connection import Broker
from mqrl.broker.view import View, read_view
from mqrl.errors import Unavailable
from mqrl.fleet.location import RunLocation
from mqrl.run.catalog import RawRecord, open_raw_run
from mqrl.run.reports.status import Status, status_of
from mqrl.store.layout import RunStore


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


def take_snapshot(location: RunLocation) -> RunSnapshot:
    """Reads a run. A finished run needs no Redis, so there a Redis that is gone is no failure."""
    objects, raw_record = open_raw_run(location.store, location.run)
    broker = location.live_broker(objects, raw_record)
    try:
        view = read_view(broker) if broker else None
    except Unavailable as error:
        status, summary = status_of(objects, raw_record, None, None)
        if status["state"] != "finished":
            raise
        say(f"{error} The run has finished, so this is from the store.")
        return RunSnapshot(objects, raw_record, None, None, status, summary)
    return RunSnapshot(objects, raw_record, broker, view, *status_of(objects, raw_record, broker, view))


def snapshot_for_reading(location: RunLocation) -> RunSnapshot:
    """Reads a run, and says so if the last checkpoint is all that can be seen of it."""
    snapshot = take_snapshot(location)
    if snapshot.may_be_live:
        say(f"This is the last checkpoint.{snapshot.redis_hint}")
    return snapshot


def snapshot_for_steering(location: RunLocation) -> RunSnapshot:
    """Reads a run, and raises unless this Redis user and this store may give it orders."""
    snapshot = take_snapshot(location)
    if snapshot.broker:
        from mqrl.run.home import require_own_store  # commands that only look start sooner without it

        snapshot.broker.check_steering()
        require_own_store(snapshot.objects, snapshot.broker)
    return snapshot
