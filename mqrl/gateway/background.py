"""Does a gateway's Redis and store calls on a thread, so that they never delay a client's reply."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mqrl.broker.queue import Credit
from mqrl.broker.versions import Version
from mqrl.broker.view import read_view
from mqrl.errors import MqrlError
from mqrl.run.queue_client import STOP_GRACE_S, QueueClient
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.versions import load_version
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.wire.tensors import Tensors

FOLLOW_S = 0.5  # between looks for a newer version, while no credit brings one


@dataclass(frozen=True)
class Exchange:
    """A job for the thread: push these segments, and then claim a credit if one is wanted."""

    segments: Sequence[tuple[Version, Tensors]]
    claim: tuple[int, float] | None  # the steps and the time to live of a credit to claim


@dataclass(frozen=True)
class Exchanged:
    """The result of an `Exchange`."""

    credit: Credit | None
    acting: Tensors | None  # the credit's weights, unless they are those of the last credit
    too_late: bool | None  # whether the last segment will be past the lag limit; None if none was pushed


@dataclass(frozen=True)
class NewVersion:
    """A newer version, which the thread found without a credit."""

    number: int
    acting: Tensors


class BackgroundIO:
    """Carries out exchanges and watches the run. `ready_fd` is readable while it has an event to report."""

    def __init__(self, job: Job, heartbeat: Heartbeat) -> None:
        self._job, self._heartbeat = replace(job, retrier=Retrier(job.retrier)), heartbeat
        self._queue_client = QueueClient(self._job, heartbeat, self._follow_if_due)
        self._exchanges: queue.SimpleQueue[Exchange | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Exchanged | NewVersion | Outcome | BaseException] = (
            queue.SimpleQueue()
        )
        self.ready_fd, self._signal_fd = os.pipe()
        self._held: Version | None = None
        self._uses = 0
        self._newest: int | None = None
        self._follow_at = 0.0
        self._thread = threading.Thread(target=self._work, name="background", daemon=True)
        self._thread.start()

    def submit(self, exchange: Exchange) -> None:
        self._exchanges.put(exchange)

    def next_event(self) -> Exchanged | NewVersion | Outcome:
        """Returns the next event, or raises the error that ended the thread."""
        os.read(self.ready_fd, 1)
        if isinstance(event := self._events.get(), BaseException):
            raise event
        return event

    def close(self, segments: Sequence[tuple[Version, Tensors]]) -> None:
        """Stops the thread and pushes these last segments, unless the run accepts none for a while."""
        self._job.retrier.stop()
        self._exchanges.put(None)
        self._thread.join(STOP_GRACE_S)
        if not self._thread.is_alive():
            os.close(self.ready_fd)
            os.close(self._signal_fd)
            with contextlib.suppress(Stopped):
                self._push(segments)

    def _work(self) -> None:
        try:
            self._follow()
            self._start_from_the_store()
            while True:
                try:
                    exchange = self._exchanges.get(timeout=FOLLOW_S)
                except queue.Empty:
                    self._follow()
                    continue
                if exchange is None:
                    return
                self._emit(self._run(exchange))
        except BaseException as error:
            self._emit(error)

    def _run(self, exchange: Exchange) -> Exchanged | Outcome:
        self._follow_at = time.monotonic() + FOLLOW_S
        self._push(exchange.segments)
        too_late = self._queue_client.too_late if exchange.segments else None
        while exchange.claim:
            credit = self._queue_client.claim(*exchange.claim, self._held, self._uses)
            if isinstance(credit, Outcome):
                return credit
            if credit.version == self._held:
                self._uses += 1
                return Exchanged(credit, None, too_late)
            if acting := self._queue_client.fetch(credit.version):
                self._held, self._uses, self._newest = credit.version, 1, credit.version.number
                return Exchanged(credit, acting, too_late)
        return Exchanged(None, None, too_late)

    def _push(self, segments: Sequence[tuple[Version, Tensors]]) -> None:
        for version, arrays in segments:
            steps = self._job.record.schema.steps(arrays)
            self._queue_client.push(arrays, steps, version, self._heartbeat.member.slot)

    def _follow_if_due(self) -> None:
        """Follows the run while waiting for credit, since a pause may be long and include a rollback."""
        if time.monotonic() >= self._follow_at:
            self._follow_at = time.monotonic() + FOLLOW_S
            self._follow()

    def _follow(self) -> None:
        """Reports a new version, a revised record or the run's end, even if no client needs a credit."""
        job = self._job
        self._heartbeat.check()
        view = job.retrier.retry("Redis", lambda: read_view(job.broker))
        if job.is_outdated(view):
            self._emit(Outcome.AGAIN)
        elif view.finished(job.record.revision):
            self._emit(Outcome.FINISHED)
        elif view.version and view.version.number != self._newest:
            self._offer(view.version.number, self._queue_client.fetch(view.version))

    def _start_from_the_store(self) -> None:
        """Offers the store's latest version if Redis has none, so that clients can play with no learner."""
        if self._newest is None:
            with contextlib.suppress(MqrlError):  # it has no version yet, most likely
                self._offer(*load_version(self._job.objects, "latest"))

    def _offer(self, number: int, acting: Tensors | None) -> None:
        if acting:
            self._newest = number
            self._emit(NewVersion(number, acting))

    def _emit(self, event: Exchanged | NewVersion | Outcome | BaseException) -> None:
        self._events.put(event)
        os.write(self._signal_fd, b".")
