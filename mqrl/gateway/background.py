"""A gateway's dealings with Redis and the store. On a thread, they never keep a client from its reply."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mqrl.broker.queue import Credit
from mqrl.broker.versions import Version
from mqrl.broker.view import read_view
from mqrl.errors import MqrlError
from mqrl.run.queue_client import STOP_GRACE_S, QueueClient
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.versions import load_version
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.wire.tensors import Tensors

FOLLOW_S = 0.5


@dataclass(frozen=True)
class Exchange:
    segments: Sequence[tuple[Version, Tensors]]
    claim: tuple[int, float] | None  # a credit's steps, and its time to live


@dataclass(frozen=True)
class Done:
    credit: Credit | None
    acting: Tensors | None  # if the credit's version is not the last one's
    too_late: bool | None  # None if nothing was pushed


@dataclass(frozen=True)
class Newer:
    number: int
    acting: Tensors


class BackgroundIO:
    """`bell` is readable while there is news."""

    def __init__(self, job: Job, heartbeat: Heartbeat) -> None:
        self._job, self._heartbeat = replace(job, retrier=Retrier(job.retrier)), heartbeat
        self._queue_client = QueueClient(self._job, heartbeat, self._follow_if_due)
        self._todo: queue.SimpleQueue[Exchange | None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[Done | Newer | Outcome | BaseException] = queue.SimpleQueue()
        self.bell, self._rope = os.pipe()
        self._held: Version | None = None
        self._uses = 0
        self._newest: int | None = None
        self._follow_at = 0.0
        self._thread = threading.Thread(target=self._work, name="errands", daemon=True)
        self._thread.start()

    def give(self, errand: Exchange) -> None:
        self._todo.put(errand)

    def news(self) -> Done | Newer | Outcome:
        """Raises what the thread has raised."""
        os.read(self.bell, 1)
        if isinstance(news := self._news.get(), BaseException):
            raise news
        return news

    def close(self, segments: Sequence[tuple[Version, Tensors]]) -> None:
        """Sends these last, unless the run takes none for a while."""
        self._job.retrier.stop()
        self._todo.put(None)
        self._thread.join(STOP_GRACE_S)
        if not self._thread.is_alive():
            os.close(self.bell)
            os.close(self._rope)
            with contextlib.suppress(Stopped):
                self._push(segments)

    def _work(self) -> None:
        try:
            self._follow()
            self._start_from_the_store()
            while True:
                try:
                    errand = self._todo.get(timeout=FOLLOW_S)
                except queue.Empty:
                    self._follow()
                    continue
                if errand is None:
                    return
                self._tell(self._run(errand))
        except BaseException as error:
            self._tell(error)

    def _run(self, errand: Exchange) -> Done | Outcome:
        self._follow_at = time.monotonic() + FOLLOW_S
        self._push(errand.segments)
        too_late = self._queue_client.too_late if errand.segments else None
        while errand.claim:
            credit = self._queue_client.claim(*errand.claim, self._held, self._uses)
            if isinstance(credit, Outcome):
                return credit
            if credit.version == self._held:
                self._uses += 1
                return Done(credit, None, too_late)
            if acting := self._queue_client.fetch(credit.version):
                self._held, self._uses, self._newest = credit.version, 1, credit.version.number
                return Done(credit, acting, too_late)
        return Done(None, None, too_late)

    def _push(self, segments: Sequence[tuple[Version, Tensors]]) -> None:
        for version, arrays in segments:
            steps = int(np.count_nonzero(arrays["valid"]))
            self._queue_client.push(arrays, steps, version, self._heartbeat.member.slot)

    def _follow_if_due(self) -> None:
        """A wait for credit lasts as long as a pause, and a rollback may be published meanwhile."""
        if time.monotonic() >= self._follow_at:
            self._follow_at = time.monotonic() + FOLLOW_S
            self._follow()

    def _follow(self) -> None:
        """Without a client that trains, no credit brings word of the run."""
        job = self._job
        self._heartbeat.check()
        view = job.retrier.retry("Redis", lambda: read_view(job.broker))
        if job.is_outdated(view):
            self._tell(Outcome.AGAIN)
        elif view.finished(job.record.revision):
            self._tell(Outcome.FINISHED)
        elif view.version and view.version.number != self._newest:
            self._offer(view.version.number, self._queue_client.fetch(view.version))

    def _start_from_the_store(self) -> None:
        """So that a policy can be played with no learner."""
        if self._newest is None:
            with contextlib.suppress(MqrlError):  # it has no version yet, most likely
                self._offer(*load_version(self._job.objects, "latest"))

    def _offer(self, number: int, acting: Tensors | None) -> None:
        if acting:
            self._newest = number
            self._tell(Newer(number, acting))

    def _tell(self, news: Done | Newer | Outcome | BaseException) -> None:
        self._news.put(news)
        os.write(self._rope, b".")
