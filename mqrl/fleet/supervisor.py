"""Owns the local processes: starts them, restarts them with back-off, and leaves none behind."""

import logging
import math
import os
import select
import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mqrl.config.shipped import Shipped
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.process import Child, ReaperLink, Restarts, delay_after
from mqrl.fleet.spawn import TAG_VARIABLE, Spawned, take_early_children

log = logging.getLogger(__name__)

LEARNER_GRACE_S = 20.0  # the time that a learner gets to save and stop
GRACE_S = 3.0  # the same for the other roles
DRAIN_S = 10.0  # the same for a child that leaves while the run goes on, and so holds nobody up
LAST_EVALUATION_S = 20.0  # and the time of so many steps more, up to a limit
EVALUATION_STEPS, LONGEST_EVALUATION_S = 3000, 600.0
FIRST_UPDATE_S = 5.0  # the longest that an evaluator's start is held back


class Interrupted(Exception):
    """A signal came before the run had started."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


def stop_signals() -> list[int]:
    """Returns the signals that stop a run.

    Under nohup, SIGHUP stays ignored. A program that has a use of its own for SIGUSR1 keeps that.
    """
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    numbers += [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return numbers + ([] if callable(signal.getsignal(signal.SIGUSR1)) else [signal.SIGUSR1])


class Supervisor:
    """Runs children while it is entered, and stops them all when it is left."""

    in_process = False  # whether it runs the user's code itself, for `--debug`

    def __init__(self) -> None:
        if TAG_VARIABLE in os.environ:
            raise BadInput(
                "mqrl was started from inside one of its own workers. If a file holds an environment and "
                'a call to mqrl.train, put the call under `if __name__ == "__main__":`.'
            )
        self.signals: list[int] = []
        self.on_end: Callable[[str], None] = lambda worker: None
        self.is_optional: Callable[[str], bool] = lambda role: False  # may it run with fewer copies?
        self.restarts = Counter[str]()  # after a failure, by role
        self.last_tick_at = time.monotonic()
        self.step_s = 0.0  # of one copy, by which the wait for the last evaluation grows
        self.run_has_finished = False  # for a supervisor whose children cannot tell it so
        self.shipped: Shipped | None = None  # unpacked code, in which `ask` has a config tried
        self._tag, early = take_early_children()
        self._children = [Child(spawned) for spawned in early]
        self._wanted: Mapping[str, int] = {}
        self._starts: list[tuple[float, str]] = []  # when, and which role
        self._surplus: dict[Child, float] = {}  # the deadlines of children asked to stop for good
        self._finished = False
        self._patient_signals = 1  # so many ask for an orderly stop, and one more for an end to all waiting
        self._evaluator_due = 0.0
        self._reaper = ReaperLink(self._tag)
        self._handlers: dict[int, Any] = {}
        self._parent = os.getppid()

    def __enter__(self) -> "Supervisor":
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self._handlers[number] = signal.signal(number, lambda got, _: self.signals.append(got))
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_children()
        self._reaper.dismiss()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def stopping(self) -> bool:
        return self.stopped_by is not None

    @property
    def stopped_by(self) -> int | None:
        """The first stop signal that came, or None."""
        # SIGHUP kills honcho without a word to its children.
        orphaned = "HONCHO_PROCESS_NAME" in os.environ and os.getppid() != self._parent
        return next(iter(self.signals), signal.SIGHUP if orphaned else None)

    @property
    def hurried(self) -> bool:
        """Whether a second signal has come, during `stop_children` or after it."""
        return len(self.signals) > self._patient_signals

    @property
    def tag(self) -> str:
        """The tag by which the reaper finds the children."""
        return self._tag

    def living(self) -> list[str]:
        """Returns the worker ids of the running children."""
        return [child.worker for child in list(self._children) if child.is_running]

    def living_by_role(self) -> dict[str, list[str]]:
        """Returns the running workers of each role that it should be running."""
        running = [child for child in list(self._children) if child.is_running]
        roles = [role for role, count in self._wanted.items() if count]
        return {role: [child.worker for child in running if child.role == role] for role in roles}

    def working_pids(self, role: str) -> list[int]:
        """Returns the pids of a role's children that have reported useful work."""
        return [c.pid for c in list(self._children) if c.role == role and c.report.get("working")]

    def spawn_early(self, role: str) -> None:
        """Spawns a role's first child now, so that it imports while the run is being prepared."""
        if not any(child.role == role for child in self._children):
            self.spawn(role)

    def spawn(self, role: str) -> Child:
        self._children.append(Child(Spawned(role, self._tag)))
        self._update_reaper()
        return self._children[-1]

    def guard_server(self, users_lock: Path) -> None:
        """Has the reaper hold the embedded server's lock, and stop that server if it is left behind."""
        self._reaper.server_lock = users_lock
        self._update_reaper()

    def pause(self, seconds: float) -> None:
        """Relays the children's output for up to `seconds`, and raises Interrupted after a signal."""
        self._listen(seconds)
        if number := self.stopped_by:
            raise Interrupted(number)

    def ask(
        self, role: str, request: dict[str, Any], headline: str = "The environment could not be started."
    ) -> Any:
        """Runs one child with a request, and returns its result.

        If the child fails or is late after it has sent a provisional result, that one is returned.
        """
        child, deadline = self.spawn(role), math.inf
        child.send_request(request | {"shipped": self.shipped and asdict(self.shipped)})
        while (
            child.status is None
            and not child.report.keys() & {"result", "error"}
            and time.monotonic() < deadline
        ):
            self.pause(0.05)
            if (within_s := child.report.pop("within_s", None)) is not None:
                deadline = time.monotonic() + within_s
        self._reap(child)
        if (result := child.report.get("result", child.report.get("so_far"))) is None:
            raise child.failure(headline)
        return result

    def run(
        self,
        counts: Callable[[], Mapping[str, int]],
        request: dict[str, Any],
        each_second: Callable[[], object],
    ) -> None:
        """Keeps `counts()` children of each role running, until the run finishes or a signal comes."""
        history = defaultdict[str, Restarts](Restarts)
        next_second = 0.0
        self._evaluator_due = time.monotonic() + (FIRST_UPDATE_S if "learner" in counts() else 0)
        while not (self.stopping or self.run_has_finished):
            now, self._wanted = time.monotonic(), counts()
            for role, count in self._wanted.items():
                self._resize(role, count)
            for due in [due for due in self._starts if due[0] <= now and not self._is_held_back(due[1])]:
                self._starts.remove(due)
                self.spawn(due[1])
            for child in list(self._children):
                if not child.has_request and child not in self._surplus:
                    child.send_request(request)
                has_ended = child.status is not None
                if has_ended and child.report.get("outcome") == "FINISHED":
                    self._reap(child)
                    self._finished = True
                    return self._await_last_evaluation()
                if child in self._surplus:
                    if has_ended or now > self._surplus[child]:
                        self._reap(child)
                elif has_ended:
                    self._reap(child)
                    self._restart_later(child, history[child.role])
            if now >= next_second:
                next_second = now + 1
                each_second()
                self._update_reaper()
            self._listen(0.1)
        return None

    def stop_children(self) -> MqrlError | None:
        """Stops all children at once, as honcho would, and returns the learner's failure, if any.

        A second signal kills them without waiting any longer. SIGUSR1 is not counted: a scheduler sends it
        as a warning, and SIGTERM after it.
        """

        def received() -> int:
            return len(self.signals) - self.signals.count(signal.SIGUSR1)

        started, signals, failure = time.monotonic(), max(received(), 1), None
        for child in self._children:
            child.ask_to_stop()
        while self._children:
            # A terminal or a wrapper script may deliver one Ctrl-C twice.
            signals = max(signals, received()) if time.monotonic() < started + 0.5 else signals
            for child in list(self._children):
                grace_s = LEARNER_GRACE_S if child.role == "learner" else GRACE_S
                overdue = time.monotonic() > started + grace_s or received() > signals
                if child.status is not None or overdue or not child.has_request:
                    self._reap(child)
                    if child.role == "learner":
                        failure = _failure_to_save(child, run_finished=self._finished) or failure
            self._listen(0.02 if self._children else 0)
        self._patient_signals = signals
        return failure

    def _is_held_back(self, role: str) -> bool:
        """Whether a role must wait to start. An evaluator's imports would only delay the first update."""
        if role != "evaluator" or any(child.report.get("outcome") for child in self._children):
            return False
        return time.monotonic() < self._evaluator_due and not self.working_pids("learner")

    def _resize(self, role: str, count: int) -> None:
        """Brings a role to `count` children. It drops those yet to start first, and then the youngest."""
        kept = [child for child in self._children if child.role == role and child not in self._surplus]
        waiting = [due for due in self._starts if due[1] == role]
        self._starts += [(0.0, role)] * (count - len(kept) - len(waiting))
        for due in waiting[max(count - len(kept), 0) :]:
            self._starts.remove(due)
        for child in kept[count:]:
            self._surplus[child] = time.monotonic() + DRAIN_S
            child.ask_to_stop()

    def _restart_later(self, child: Child, history: Restarts) -> None:
        """Schedules a restart, or raises the child's failure if its role is to be given up."""
        role, now = child.role, time.monotonic()
        if child.report.get("outcome") == "AGAIN":
            self._starts.append((now, role))
            return
        siblings_work, optional = bool(self.working_pids(role)), self.is_optional(role)
        delay_s = delay_after(
            child, history, self._wanted[role], siblings_work=siblings_work, optional=optional
        )
        self._starts.append((now + delay_s, role))
        self.restarts[role] += 1
        cause = child.cause_of_death
        gap = "\n" if "\n" in cause else " "
        log.warning("%s %s ended, and restarts in %.1f s.%s%s", role, child.worker, delay_s, gap, cause)

    def _await_last_evaluation(self) -> None:
        """Waits for the evaluator to score the last version, which the learner has saved by now."""
        longer_s = min(EVALUATION_STEPS * self.step_s, LONGEST_EVALUATION_S)
        usual_end = time.monotonic() + LAST_EVALUATION_S
        deadline = usual_end + longer_s
        for child in self._children:
            if child.role == "collector":
                child.ask_to_stop()
        while not self.stopping and any(c.role == "evaluator" and c.status is None for c in self._children):
            if time.monotonic() > deadline:
                log.warning(
                    "The last version's evaluation takes too long to wait for. `mqrl eval` scores it."
                )
                return
            if time.monotonic() > usual_end and longer_s > LAST_EVALUATION_S:
                usual_end = math.inf
                log.info("The run is saved. Waiting for the last version's score; Ctrl-C does without.")
            self._listen(0.02)

    def _listen(self, timeout_s: float) -> None:
        """Waits up to `timeout_s` for reports and output from the children, and reads them."""
        self.last_tick_at = time.monotonic()
        poller, owners = select.poll(), {fd: child for child in self._children for fd in child.streams}
        for descriptor in owners:
            poller.register(descriptor, select.POLLIN)
        # A child that has closed both is about to exit, and no event will say when.
        closing = any(not child.streams and child.status is None for child in self._children)
        for descriptor, _ in poller.poll(1000 * (min(timeout_s, 0.005) if closing else timeout_s)):
            owners[descriptor].receive(descriptor)

    def _reap(self, child: Child) -> None:
        self._children.remove(child)
        self._surplus.pop(child, None)
        child.reap()
        self.on_end(child.worker)  # only now, as its simulators may have held the ports of its slot
        self._update_reaper()

    def _update_reaper(self) -> None:
        self._reaper.update([child.pid for child in self._children])


def _failure_to_save(learner: Child, *, run_finished: bool) -> MqrlError | None:
    """Returns the error of a stopped learner that did not save, or None."""
    if "error" in learner.report:
        return learner.failure("The learner failed as it stopped.")
    # These signals end only one that is still importing, which has nothing to save.
    started = learner.has_request and learner.status not in (-signal.SIGTERM, -signal.SIGUSR1)
    if started and "outcome" not in learner.report and not run_finished:
        return MqrlError(
            f"The learner did not finish saving as it stopped. {learner.cause_of_death} "
            "The run resumes from its last checkpoint."
        )
    return None
