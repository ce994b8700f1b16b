"""Runs a process for each tracker in `[track]`, beside the learner that leads the run.

They are apart from a supervisor's other children, since no failure of theirs may end the run, and since they
stop last, once the last charts are in the store.
"""

import contextlib
import functools
import logging
import math
import select
import threading
import time
from shlex import quote
from typing import Protocol

from mqrl.broker.connection import Broker
from mqrl.broker.view import lease_holder, read_view
from mqrl.config.sections import TrackSettings
from mqrl.errors import MqrlError
from mqrl.fleet.process import Child, logging_thread
from mqrl.fleet.spawn import Spawned
from mqrl.fleet.supervisor import LAST_EVALUATION_S
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

LAST_SEND_S = 15.0  # the longest that a command waits for its trackers as it ends
LEAD_S = 30.0  # how long they go on without a sight of this supervisor's learner in the lead
RETRY_S = (2.0, 300.0)  # the pause after a first failure, and at most
TICK_S = 0.05


class Owner(Protocol):
    """The supervisor of a learner, or what takes its place under torchrun."""

    @property
    def tag(self) -> str: ...
    @property
    def stopping(self) -> bool: ...
    @property
    def hurried(self) -> bool: ...
    def living_by_role(self) -> dict[str, list[str]]: ...


class Trackers:
    """Has a thread look after each tracker's process. On exit, they get a short time to send the rest."""

    def __init__(
        self, supervisor: Owner, objects: RunStore, broker: Broker, track: TrackSettings, *, learns: bool
    ) -> None:
        self._supervisor, self._objects, self._broker = supervisor, objects, broker
        self._track, self._learns = track, learns
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()
        self._learners: set[str] = set()  # that this supervisor has had
        self._leads_until = 0.0
        self._outranked = False  # the last learner seen in the lead is another supervisor's
        self._ending = threading.Event()
        self._deadline = math.inf

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not (self._threads or (self._learns and self._track.names)):
            return
        if not (failure or self._outranked):
            self._await_evaluator()
        self._start_threads()
        self._deadline = time.monotonic() + LAST_SEND_S
        self._ending.set()
        for thread in self._threads.values():
            while thread.is_alive():
                thread.join(TICK_S)
                if self._supervisor.hurried:
                    self._deadline = 0.0

    def follow(self, track: TrackSettings) -> None:
        """Takes the run's present settings, and looks at who leads it. Call it every second or sooner."""
        self._track = track
        if not (self._learns and track.names) or self._ending.is_set():
            return
        holder = lease_holder(self._broker)
        self._learners.update(self._supervisor.living_by_role().get("learner", ()))
        if holder:
            self._outranked = holder not in self._learners
            self._leads_until = 0.0 if self._outranked else time.monotonic() + LEAD_S
        self._start_threads()

    def _start_threads(self) -> None:
        with self._lock:
            for name in set(self._track.names) - self._threads.keys():
                self._threads[name] = logging_thread(name, functools.partial(self._keep, name))
                self._threads[name].start()

    def _await_evaluator(self) -> None:
        """Waits for an evaluator under another supervisor to score the last version."""
        deadline = time.monotonic() + LAST_EVALUATION_S
        with contextlib.suppress(MqrlError):
            while not self._supervisor.stopping and time.monotonic() < deadline:
                if all(
                    about.get("role") != "evaluator" for about in read_view(self._broker).workers.values()
                ):
                    return
                time.sleep(TICK_S)

    def _keep(self, name: str) -> None:
        """Starts a tracker's process whenever one is wanted, ever more rarely while they fail."""
        due, delay_s, told, settings = 0.0, RETRY_S[0], False, None
        while not self._ending.wait(TICK_S):
            if (now := getattr(self._track, name)) != settings:
                due, delay_s, told, settings = 0.0, RETRY_S[0], False, now
            if not (settings and due <= time.monotonic() < self._leads_until):
                continue
            has_sent, problem = self._run(name)
            if self._ending.is_set():
                break
            if has_sent:
                delay_s, told = RETRY_S[0], False
            if problem and not told:
                log.warning("%s Training goes on, and %s will get what it misses.", problem, name)
                told = True
            due, delay_s = time.monotonic() + delay_s, min(2 * delay_s, RETRY_S[1])
        else:  # no process was there to send the last rows
            problem = self._run(name)[1] if getattr(self._track, name) and not self._outranked else ""
        if problem:
            log.warning("%s To send the rest later: mqrl track --run %s", problem, quote(self._objects.run))

    def _run(self, name: str) -> tuple[bool, str]:
        """Runs one process to its end. Returns whether it sent any rows, and what went wrong, if anything."""
        settings, child = getattr(self._track, name), Child(Spawned("tracker", self._supervisor.tag))
        child.send_request({"store": self._objects.store.url, "run": self._objects.run, "tracker": name})
        has_sent, stop_by = False, math.inf
        try:
            while child.status is None and not child.report.keys() & {"result", "error"}:
                now, ending = time.monotonic(), self._ending.is_set()
                if self._outranked or (now > self._leads_until and not ending):
                    return has_sent, ""  # another supervisor goes on, so the run must not be marked as ended
                if now > min(self._deadline, stop_by):
                    return has_sent, f"Sending to {name} takes too long to wait for."
                is_over = ending or getattr(self._track, name) != settings
                if is_over and stop_by == math.inf and "so_far" in child.report:
                    child.ask_to_stop()
                    stop_by = now + LAST_SEND_S
                _listen(child)
                has_sent |= child.report.get("so_far") == "sending"
        finally:
            child.reap()
        if "outcome" in child.report:  # it was stopped while it waited for the store
            return has_sent, f"The charts for {name} could not be read."
        return has_sent, "" if "result" in child.report else child.cause_of_death


def _listen(child: Child) -> None:
    """Waits a moment for the child's reports and output, and reads them."""
    poller = select.poll()
    for descriptor in child.streams:
        poller.register(descriptor, select.POLLIN)
    for descriptor, _ in poller.poll(1000 * TICK_S):
        child.receive(descriptor)
