"""A supervisor's own use of Redis: joining the run's home, staying in it, and keeping its workers registered.

All of it runs on threads of its own, so that an outage delays no restart. See also `mqrl.run.home`.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mqrl.broker.cluster import with_spare_nodes
from mqrl.broker.connection import Broker
from mqrl.broker.home import Admission, CheckIn, check_in, check_out, confirm_note
from mqrl.broker.registry import keep_alive, remove_worker
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.embedded import USERS, EmbeddedServer, refuse_other_hosts
from mqrl.fleet.location import READ_TIMEOUT_S, RunLocation, running_shared_url, shared_url
from mqrl.fleet.process import logging_thread
from mqrl.fleet.shared_server import SharedServer
from mqrl.fleet.supervisor import Supervisor
from mqrl.run import home
from mqrl.run.record import Record
from mqrl.run.retry import Stopped
from mqrl.run.stored.epochs import current_epoch
from mqrl.store.layout import RunStore

RETRY_S = 0.25
READ_ONLY_S = 5.0  # after a failed write, a host leaves the notes to others for this long
LEAVING_S = 1.0

TICK_S = 0.25


@dataclass(frozen=True)
class Home:
    """The Redis that a supervisor has been admitted to."""

    ensure_server: Callable[[], str]  # gives its URL, and starts the embedded server if that is not running
    broker: Broker
    membership: "Membership"


def enter_home(
    resources: contextlib.ExitStack,
    location: RunLocation,
    objects: RunStore,
    record: Record,
    pause: Callable[[float], None],
    supervisor: Supervisor | None = None,
    *,
    learns: bool,
) -> Home:
    """Connects to the run's Redis, and joins the supervisors that use it.

    Raises BadInput if the run is live from another store or, for a learner, on another Redis.
    """
    ensure_server = _server_ensurer(resources, location, objects, supervisor, learns=learns)
    broker = Broker(ensure_server(), objects.run, record.id, READ_TIMEOUT_S)
    resources.callback(broker.close)
    membership = Membership(objects, broker, learns=learns)
    resources.callback(membership.leave)
    membership.enter(pause)
    return Home(ensure_server, broker, membership)


def _server_ensurer(
    resources: contextlib.ExitStack,
    location: RunLocation,
    objects: RunStore,
    supervisor: Supervisor | None,
    *,
    learns: bool,
) -> Callable[[], str]:
    """Returns a function that gives the Redis URL, and starts mqrl's own server if that is not running."""
    if url := location.redis:
        return lambda: with_spare_nodes(url)
    assert location.store.path
    folder = location.store.path / objects.run
    if learns and location.shared is not None:
        resources.callback((shared := SharedServer(folder, location.shared)).release)
        return shared.ensure
    if not learns and (location.shared is not None or running_shared_url(folder)):
        return lambda: shared_url(folder)
    refuse_other_hosts(folder)
    server = EmbeddedServer(folder)
    resources.callback(server.release)
    if supervisor:
        supervisor.guard_server(folder / USERS)
    return server.ensure


class Membership:
    """Checks a supervisor in with Redis regularly, and writes the note to the store when Redis asks it to.

    `learns` is True for a supervisor that runs a learner. Only such a one may bring a run to a Redis.
    """

    def __init__(self, objects: RunStore, broker: Broker, *, learns: bool) -> None:
        self._objects, self._broker, self._learns = objects, broker, learns
        self._name, self._mark = home.member_name(), home.store_mark(objects)
        self._admission, self._pace_s = Admission(), 0.0
        self._refusal: BadInput | None = None
        self._leaving = threading.Event()
        self._writing: threading.Thread | None = None
        self._read_only_until = 0.0
        self._alone = False
        self._thread = threading.Thread(target=self._keep_checking_in, name="membership", daemon=True)

    def enter(self, pause: home.Pause) -> None:
        """Checks in for the first time, and goes on doing so on a thread. It raises as `enter_home` does."""
        if self._learns:
            home.require_own_redis(self._objects, self._broker, current_epoch(self._objects), pause)
        self._check_in(pause)
        self._thread.start()
        if self._learns:
            home.forget_other_copies(self._objects, self._broker)

    @property
    def is_refused(self) -> bool:
        return self._refusal is not None

    def check(self) -> None:
        """Raises if the run has since gone live on this Redis from another store."""
        if self._refusal:
            raise self._refusal

    def leave(self) -> None:
        """Checks out. If Redis or the store is down, it waits only briefly."""
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join(LEAVING_S)

    def _keep_checking_in(self) -> None:
        """Checks in until it leaves or is refused. The last member to leave removes the note."""
        with contextlib.suppress(Stopped):
            while not self._refusal:
                self._pause(self._pace_s)
                try:
                    self._check_in(self._pause)
                except BadInput as error:
                    self._refusal = error
                except MqrlError:  # the children report an outage
                    self._pace_s = RETRY_S
        with contextlib.suppress(MqrlError):  # without Redis, it goes by what it last heard
            self._alone = not check_out(self._broker, self._name)
        if self._alone and self._admission.redis_id and not self._refusal:
            if self._writing:
                self._writing.join()
            with contextlib.suppress(MqrlError):
                home.remove_note(self._objects, self._admission.redis_id)

    def _pause(self, seconds: float) -> None:
        if self._leaving.wait(seconds):
            raise Stopped

    def _check_in(self, pause: home.Pause) -> None:
        def ask(proven: Admission, waited_s: float) -> CheckIn:
            can_write = time.monotonic() >= self._read_only_until
            role = "learner" if self._learns else "worker" if can_write else "reader"
            admission = proven if proven.token else self._admission
            return check_in(self._broker, self._name, self._mark, role, admission, waited_s)

        answer = home.await_admission(self._objects, self._broker, ask, pause)
        self._pace_s = answer.pace_s
        if answer.verdict == "in":
            self._admission = answer.admission
        if answer.members and not (self._writing and self._writing.is_alive()):
            self._alone = answer.members == [self._name]
            # On another thread, so that a store that hangs does not cost this supervisor its membership.
            self._writing = threading.Thread(
                target=self._write_note, args=(answer,), name="note", daemon=True
            )
            self._writing.start()

    def _write_note(self, answer: CheckIn) -> None:
        try:
            home.write_note(self._objects, self._broker, answer, self._mark)
        except MqrlError:
            self._read_only_until = time.monotonic() + READ_ONLY_S
            return
        with contextlib.suppress(MqrlError):
            confirm_note(self._broker, answer.now_ms, home.NOTE_EVERY_S[home.store_kind(self._objects)])


class RegistryUpdater:
    """Keeps a supervisor's living workers in the registry, and removes those that end.

    It also calls `on_tick` a few times a second.
    """

    def __init__(self, broker: Broker, living: Callable[[], list[str]], on_tick: Callable[[], None]) -> None:
        self._broker, self._living, self._on_tick = broker, living, on_tick
        self._ended: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = logging_thread("registry", self._serve)
        self._thread.start()

    def ended(self, worker: str) -> None:
        """Frees a worker's slot, credit and lease now, and not only when they expire."""
        self._ended.put(worker)

    def close(self) -> None:
        self._ended.put(None)
        self._thread.join(0.5)

    def _serve(self) -> None:
        refreshed_at = 0.0
        while True:
            with contextlib.suppress(MqrlError):  # the children report an outage
                try:
                    if (worker := self._ended.get(timeout=TICK_S)) is None:
                        return
                    remove_worker(self._broker, worker)
                except queue.Empty:
                    if time.monotonic() > refreshed_at + 1:
                        refreshed_at = time.monotonic()
                        keep_alive(self._broker, self._living())
                    self._on_tick()
