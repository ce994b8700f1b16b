"""The loop of a tracker's process, which reads the store and sends on what the tracker lacks.

It keeps no state of its own. The tracker says up to which step it has each role's charts, and only later
steps are sent. So the process may be killed at any time, and steps that a learner repeats are left out.
"""

import contextlib
import importlib
import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from mqrl.config.packages import require_tracker
from mqrl.config.tables import without_credentials
from mqrl.errors import MqrlError
from mqrl.run.pacing import paced
from mqrl.run.record import Record, open_run, read_record
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.events import Row, read_recent_events
from mqrl.store import open_store
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

POLL_S = 3.0

# As in a checkpoint's summary. A run that is over and still "running" has lost its learner.
RunState = Literal["running", "stopped", "finished"]


class Tracker(Protocol):
    """A run in a tracker. Each module that has one makes it with `open_tracker(settings, name, identity)`."""

    place: str  # where the user finds the run
    sent: dict[str, int]  # by role, the last step that it had when it was opened

    def configure(self, table: dict[str, Any]) -> None:
        """Sends the config, which may differ from the one sent before."""

    def send(self, role: str, rows: Sequence[Row]) -> None:
        """Sends rows in the order of their steps, and with them the last step, for a later `sent`."""

    def close(self, state: RunState) -> None:
        """Waits until all has arrived, and marks the run as ended."""


class Sender:
    """Keeps one tracker up to date with one run."""

    def __init__(self, name: str, objects: RunStore, record: Record) -> None:
        require_tracker(name)
        self._name, self._objects = name, objects
        # A copy of the run under another name has the same id, and goes its own way.
        identity = f"{record.id}{zlib.crc32(objects.run.encode()):08x}"
        with self._explaining():
            module = importlib.import_module(f"mqrl.tracking.{name}")
            settings = getattr(record.config.track, name)
            self._tracker: Tracker = module.open_tracker(settings, objects.run, identity)
            self._tracker.configure(record.config.shared_table())
        self.place: str = without_credentials(self._tracker.place)
        self._sent, self._edition = dict(self._tracker.sent), record.edition
        self._state: RunState = "stopped"

    def catch_up(self) -> int:
        """Sends the settings if they have changed, and the new rows. Returns the number of those."""
        # The checkpoint has the rows that no file had when it was taken. Read first, it leaves no gap.
        saved = newest_state(self._objects)
        charts = read_recent_events(self._objects, self._sent)
        if saved:
            self._state = saved["summary"]["state"]
            charts["learner"] = [*charts.get("learner", ()), *saved["charts"]["rows"]]
            edition = saved["summary"]["revision"], saved["summary"].get("changes", 0)
            if edition > self._edition and (record := read_record(self._objects)):
                with self._explaining():
                    self._tracker.configure(record.config.shared_table())
                self._edition = record.edition
        count = 0
        for role, rows in charts.items():
            if new := _after(rows, self._sent.get(role, -1)):
                with self._explaining():
                    self._tracker.send(role, new)
                self._sent[role], count = new[-1]["step"], count + len(new)
        return count

    def close(self) -> None:
        with self._explaining():
            self._tracker.close(self._state)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns whatever the tracker's library raises into one line, without a URL's credentials."""
        try:
            yield
        except Exception as error:
            cause = " ".join(without_credentials(str(error)).split())[:400] or type(error).__name__
            raise MqrlError(f"Cannot send to {self._name}: {cause.rstrip('.')}.") from None


def answers(request: dict[str, Any], retrier: Retrier) -> Iterator[tuple[str, None]]:
    """Sends until it is told to stop, and then once more. It tells its supervisor how far it has come."""
    yield "started", None  # from here on, a signal does not cost the last rows
    store, name = open_store(request["store"]), request["tracker"]
    objects, record = retrier.retry("The store", lambda: open_run(store, request["run"]))
    if name in record.config.track.names:
        sender = Sender(name, objects, record)
        log.info("Sending to %s at %s", name, sender.place)
        while not retrier.stopping:
            if retrier.retry("The store", sender.catch_up):
                yield "sending", None
            with contextlib.suppress(Stopped):
                retrier.sleep(paced(store, POLL_S))
        retrier.retry("The store", sender.catch_up)
        sender.close()
    yield "done", None


def _after(rows: Sequence[Row], step: int) -> list[Row]:
    """Returns one row for each step after `step`, in order.

    Values are rounded as in an event file, so that a row is the same whether it came from one or not.
    """
    by_step: dict[int, Row] = {}
    for row in (row for row in rows if row["step"] > step):
        merged = by_step.setdefault(row["step"], Row(step=row["step"], time=row["time"], scalars={}))
        merged["scalars"] |= {tag: float(str(np.float32(value))) for tag, value in row["scalars"].items()}
    return [by_step[step] for step in sorted(by_step)]
