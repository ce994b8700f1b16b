"""A supervisor's place in its run's home, which it keeps on a thread of its own. See `mqrl.run.home`.

The supervisor's dealings with Redis, on a thread of their own so that an outage delays no restart.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mqrl.broker.connection import Broker
from mqrl.broker.home import Admission, CheckIn, check_in, check_out, confirm_note
from mqrl.broker.registry import keep_alive, remove_worker
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.embedded import USERS, EmbeddedServer, refuse_other_hosts
from mqrl.fleet.location import LOOK_TIMEOUT_S, RunLocation
from mqrl.fleet.supervisor import Supervisor
from mqrl.run import home
from mqrl.run.record import Record
from mqrl.run.retry import Stopped
from mqrl.run.stored.epochs import current_epoch
from mqrl.store.layout import RunStore

RETRY_S = 0.25
READ_ONLY_S = 5.0  # for which a host whose note failed leaves the notes to others
LEAVING_S = 1.0


class Membership:
    """`learns` is for a supervisor that runs a learner. Only that may bring a run to a Redis."""

    def __init__(self, objects: RunStore, broker: Broker, *, learns: bool) -> None:
        self._objects, self._broker, self._learns = objects, broker, learns
        self._name, self._mark = home.member_name(), home.store_mark(objects)
        self._ticket, self._pace_s = Admission(), 0.0
        self._refusal: BadInput | None = None
        self._leaving = threading.Event()
        self._writing: threading.Thread | None = None
        self._read_only_until = 0.0
        self._alone = False
        self._thread = threading.Thread(target=self._stay, name="membership", daemon=True)

    def enter(self, pause: home.Pause) -> None:
        """Raises BadInput if the run is live from another store or, for a learner, on another Redis."""
        if self._learns:
            home.require_own_redis(self._objects, self._broker, current_epoch(self._objects), pause)
        self._attend(pause)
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
        """A Redis or a store that is down holds up the end of the command only briefly."""
        self._leaving.set()
        if self._thread.is_alive():
            self._thread.join(LEAVING_S)

    def _stay(self) -> None:
        with contextlib.suppress(Stopped):
            while not self._refusal:
                self._pause(self._pace_s)
                try:
                    self._attend(self._pause)
                except BadInput as error:
                    self._refusal = error
                except MqrlError:  # the children report an outage
                    self._pace_s = RETRY_S
        with contextlib.suppress(MqrlError):  # without Redis, it goes by what it last heard
            self._alone = not check_out(self._broker, self._name)
        if self._alone and self._ticket.redis_id and not self._refusal:
            if self._writing:
                self._writing.join()
            with contextlib.suppress(MqrlError):
                home.remove_note(self._objects, self._ticket.redis_id)

    def _pause(self, seconds: float) -> None:
        if self._leaving.wait(seconds):
            raise Stopped

    def _attend(self, pause: home.Pause) -> None:
        def ask(proven: Admission, waited_s: float) -> CheckIn:
            can_write = time.monotonic() >= self._read_only_until
            role = "learner" if self._learns else "worker" if can_write else "reader"
            ticket = proven if proven.token else self._ticket
            return check_in(self._broker, self._name, self._mark, role, ticket, waited_s)

        answer = home.await_admission(self._objects, self._broker, ask, pause)
        self._pace_s = answer.pace_s
        if answer.verdict == "in":
            self._ticket = answer.admission
        if answer.members and not (self._writing and self._writing.is_alive()):
            self._alone = answer.members == [self._name]
            # Apart, so that a store that hangs does not cost this supervisor its place.
            self._writing = threading.Thread(target=self._note, args=(answer,), name="note", daemon=True)
            self._writing.start()

    def _note(self, turn: CheckIn) -> None:
        try:
            home.write_note(self._objects, self._broker, turn, self._mark)
        except MqrlError:
            self._read_only_until = time.monotonic() + READ_ONLY_S
            return
        with contextlib.suppress(MqrlError):
            confirm_note(self._broker, turn.now_ms, home.NOTE_EVERY_S[home.store_kind(self._objects)])


@dataclass(frozen=True)
class Home:
    """The Redis that a supervisor has been admitted to."""

    keep_server: Callable[[], str]  # gives its URL, and starts the embedded server if that is not running
    broker: Broker
    membership: Membership


def enter_home(
    resources: contextlib.ExitStack,
    place: RunLocation,
    objects: RunStore,
    record: Record,
    pause: Callable[[float], None],
    supervisor: Supervisor | None = None,
    *,
    learns: bool,
) -> Home:
    """Raises BadInput if the run is live from another store or, for a learner, on another Redis."""
    keep_server = _keeper_of_redis(resources, place, objects, supervisor)
    broker = Broker(keep_server(), objects.run, record.id, LOOK_TIMEOUT_S)
    resources.callback(broker.close)
    membership = Membership(objects, broker, learns=learns)
    resources.callback(membership.leave)
    membership.enter(pause)
    return Home(keep_server, broker, membership)


def _keeper_of_redis(
    resources: contextlib.ExitStack, place: RunLocation, objects: RunStore, supervisor: Supervisor | None
) -> Callable[[], str]:
    """It gives the URL, and starts the embedded server whenever that is not running."""
    if url := place.redis:
        return lambda: url
    assert place.store.path
    folder = place.store.path / objects.run
    refuse_other_hosts(folder)
    server = EmbeddedServer(folder)
    resources.callback(server.release)
    if supervisor:
        supervisor.guard_server(folder / USERS)
    return server.ensure


TICK_S = 0.25


class Steward:
    def __init__(self, broker: Broker, living: Callable[[], list[str]], on_tick: Callable[[], None]) -> None:
        self._broker, self._living, self._on_tick = broker, living, on_tick
        self._ended: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="steward", daemon=True)
        self._thread.start()

    def ended(self, worker: str) -> None:
        """Frees its slot, credit and lease now, not when they expire."""
        self._ended.put(worker)

    def close(self) -> None:
        self._ended.put(None)
        self._thread.join(0.5)

    def _serve(self) -> None:
        vouched_at = 0.0
        while True:
            with contextlib.suppress(MqrlError):  # the children report an outage
                try:
                    if (worker := self._ended.get(timeout=TICK_S)) is None:
                        return
                    remove_worker(self._broker, worker)
                except queue.Empty:
                    if time.monotonic() > vouched_at + 1:
                        vouched_at = time.monotonic()
                        keep_alive(self._broker, self._living())
                    self._on_tick()
