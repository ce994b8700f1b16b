"""Finds a run for an admin command: its store, its Redis if that is in sight, and its status."""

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
    head: RawRecord
    broker: Broker | None
    view: View | None
    status: Status
    summary: dict[str, Any]

    @property
    def name(self) -> str:
        return self.objects.run

    @property
    def may_be_live(self) -> bool:
        """It was running at its last checkpoint, and may still be, on a Redis that was not named."""
        return self.broker is None and self.summary["state"] == "running"

    @property
    def redis_hint(self) -> str:
        """A sentence to end a message with, or nothing."""
        return " If the run is live on a Redis of yours, name that with --redis." if self.may_be_live else ""


def find(place: RunLocation) -> RunSnapshot:
    """A finished run needs no Redis, so one that is gone is no failure."""
    objects, head = open_raw_run(place.store, place.run)
    broker = place.live_broker(objects, head)
    try:
        view = read_view(broker) if broker else None
    except Unavailable as error:
        status, summary = status_of(objects, head, None, None)
        if status["state"] != "finished":
            raise
        say(f"{error} The run has finished, so this is from the store.")
        return RunSnapshot(objects, head, None, None, status, summary)
    return RunSnapshot(objects, head, broker, view, *status_of(objects, head, broker, view))


def snapshot_for_reading(place: RunLocation) -> RunSnapshot:
    found = find(place)
    if found.may_be_live:
        say(f"This is the last checkpoint.{found.redis_hint}")
    return found


def snapshot_for_steering(place: RunLocation) -> RunSnapshot:
    found = find(place)
    if found.broker:
        from mqrl.run.home import require_own_store  # commands that only look start sooner without it

        found.broker.check_steering()
        require_own_store(found.objects, found.broker)
    return found
