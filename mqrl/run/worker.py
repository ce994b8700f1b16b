"""What every role starts with: the run, a place in the registry, and a heartbeat."""

import contextlib
import enum
import functools
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from mqrl.broker.connection import Broker, Denied, Deposed
from mqrl.broker.lease import LEASE_S, Lease
from mqrl.broker.registry import WORKER_TTL_S, Member, Replaced, remove_worker
from mqrl.broker.view import View, read_view
from mqrl.config.imports import pin_sources
from mqrl.config.settings import Config
from mqrl.errors import NewerFormat, Unavailable
from mqrl.run.configure import with_local_settings
from mqrl.run.record import Record, open_run
from mqrl.run.retry import Retrier
from mqrl.run.stored.code import with_shipped_code
from mqrl.store import open_store
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

BEAT_S = 0.5
GIVE_WAY_S = 30.0  # how long a learner without the store keeps a standby waiting


class Outcome(enum.Enum):
    """Why a role's loop ended."""

    FINISHED = enum.auto()  # the run has met a limit
    AGAIN = enum.auto()  # start another in its place, unless everything is stopping


@dataclass(frozen=True)
class Job:
    """All that a role's loop is given: the run, and its connections to the store and to Redis."""

    worker: str  # a random id, new for each process
    objects: RunStore
    record: Record
    broker: Broker
    retrier: Retrier
    on_working: Callable[[], None]  # tells the supervisor that this process has done something useful
    on_idle: Callable[[], None] = lambda: None  # a learner has no batch; under --debug, the collector's turn

    @property
    def config(self) -> Config:
        return self.record.config

    def is_outdated(self, view: View) -> bool:
        """Returns whether a learner has led the run under newer settings than this process has."""
        return int(view.state.get("revision", 0)) > self.record.revision


def open_job(role: str, request: dict[str, Any], retrier: Retrier, tell_working: Callable[[], None]) -> Job:
    """Opens the run that a supervisor's request names, and waits for the store if that is down."""
    store = open_store(request["store"])
    objects, record = retrier.retry("The store", lambda: open_run(store, request["run"]))
    if shipped := record.shipped:
        record = retrier.retry("The store", functools.partial(with_shipped_code, objects, record))
        if role != "gateway":  # it runs no environment, and the path of its keys may be relative
            shipped.enter()
    if request["overrides"]:
        record = replace(record, config=with_local_settings(record.config, request["overrides"]))
    pin_sources(record.code or (), request.get("sources", {}), objects.run, strict=role != "learner")
    # A learner must notice a dead Redis in time to save within honcho's five seconds.
    broker = Broker(request["redis"], objects.run, record.id, 2.0 if role == "learner" else 10.0, role)
    return Job(request["worker"], objects, record, broker, retrier, functools.cache(tell_working))


class Heartbeat:
    """Keeps a worker in the registry, and a learner's lease alive, however long the loop's steps take."""

    def __init__(self, job: Job, role: str, lowest_slot: int | None = None) -> None:
        self.member = Member(job.broker, job.worker, lowest_slot)
        self.lease: Lease | None = None
        self.gave_way = False  # it has handed the lease to a standby
        self.state = "starting"
        self.version: int | None = None
        self.waited_s = 0.0  # the total time spent waiting for credits
        self.rate = 0.0  # steps a second while it collects, waits for credit aside
        self.census: Callable[[], tuple[int, float]] | None = None  # its copies: alive, and stepping
        self._busy = 0.0  # the recent mean of the second
        self._job = job
        self._identity = {"role": role, "host": socket.gethostname(), "pid": os.getpid()}
        self._replaced: Replaced | None = None
        self._store_failed_at: float | None = None  # since when the store has been down with the lease held
        self._done = threading.Event()
        self._beating = threading.Lock()
        self._last_beat = (time.monotonic(), 0.0, 0.0)  # its time, `waited_s` then, and the share of waiting

    def __enter__(self) -> "Heartbeat":
        self._job.retrier.retry("Redis", self._beat)
        threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        with self._beating, contextlib.suppress(Unavailable, Denied, NewerFormat):
            if "Redis" not in self._job.retrier.problems:
                remove_worker(self._job.broker, self._job.worker)

    def check(self) -> None:
        """Raises Replaced if the run has given this worker up."""
        if self._replaced:
            raise self._replaced

    def _keep_beating(self) -> None:
        while not self._done.wait(min(BEAT_S, LEASE_S / 4)):
            # The role's own loop gets the same errors, and reports them.
            with self._beating, contextlib.suppress(Unavailable, Denied, Deposed, NewerFormat):
                try:
                    if not self._done.is_set() and self._beat_is_due():
                        self._beat()
                except Replaced as error:
                    self._replaced = error
                    return
                self._give_way_if_cut_off()
                if lease := self.lease:
                    lease.renew()

    def _beat_is_due(self) -> bool:
        """Returns whether to beat now. In a large fleet, all but learners keep the pace that Redis sets."""
        slowed = self._identity["role"] != "learner" and self.member.pace_s > BEAT_S
        return not slowed or time.monotonic() >= self._last_beat[0] + self.member.pace_s

    def _give_way_if_cut_off(self) -> None:
        """Hands the lease to a healthy standby, if this learner has long been without the store.

        It frees the lease, since one that only ran out would be revived by the loop's next report.
        """
        job, now = self._job, time.monotonic()
        if not self.lease or job.retrier.stopping or "The store" not in job.retrier.problems:
            self._store_failed_at = None
        elif self._store_failed_at is None:
            self._store_failed_at = now
        elif now > self._store_failed_at + GIVE_WAY_S and any(
            worker != job.worker and about.get("role") == "learner" and not about.get("problem")
            for worker, about in read_view(job.broker).workers.items()
        ):
            self.gave_way = True
            remove_worker(job.broker, job.worker)
            self._store_failed_at = None
            self._beat()

    def _beat(self) -> None:
        now, (then, waited_s, share) = time.monotonic(), self._last_beat
        share += 0.3 * (min((self.waited_s - waited_s) / max(now - then, 1e-3), 1.0) - share)
        self._last_beat = (now, self.waited_s, share)
        about: dict[str, Any] = {"state": self.state, "version": self.version, "waiting": round(share, 2)}
        about["rate"] = round(self.rate, 3)
        if self.census:
            about["copies"], busy = self.census()
            self._busy += 0.3 * (busy - self._busy)
            about["busy"] = round(self._busy, 2)
        about["slot"] = self.member.slot if self.member.slot >= 0 else None
        about["problem"] = " ".join(self._job.retrier.problems.copy().values())[:500] or None
        self.member.beat({**self._identity, **about})


def lowest_spare_slot(config: Config) -> int:
    """Returns the lowest slot for a worker that does not collect. Lockstep needs the first for collectors."""
    return (config.collector.count or 0) if config.staleness.lockstep else 0


@contextlib.contextmanager
def temporary_slot(broker: Broker | None, config: Config, role: str) -> Iterator[int]:
    """Holds a slot for a command that builds environments beside a live run.

    That keeps the `index` that a factory gets unique. Unlike a role, a command never waits for Redis: it
    takes slot 0 instead.
    """
    about = {"role": role, "host": socket.gethostname(), "pid": os.getpid(), "state": "playing"}
    member = _join(broker, config, about) if broker else None
    if member is None:
        yield 0
        return
    done = threading.Event()

    def keep_beating() -> None:
        with contextlib.suppress(Replaced):
            while not done.wait(WORKER_TTL_S / 10):
                with contextlib.suppress(Unavailable):
                    member.beat({**about, "slot": member.slot})

    heartbeat = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    heartbeat.start()
    try:
        yield member.slot
    finally:
        done.set()
        heartbeat.join()
        with contextlib.suppress(Unavailable):
            remove_worker(member.broker, member.worker)


def _join(broker: Broker, config: Config, about: dict[str, object]) -> Member | None:
    """Registers a command with a live run. Returns None if the run has no workers, or Redis is down."""
    try:
        if not read_view(broker).workers:
            return None
        member = Member(broker, secrets.token_hex(4), lowest_spare_slot(config))
        member.beat(about)
    except Unavailable as error:
        log.warning("%s Going on as if the run were not live.", error)
        return None
    return member
