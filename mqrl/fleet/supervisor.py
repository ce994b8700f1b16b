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
from pathlib import Path
from typing import Any

from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.process import Child, ReaperLink, Restarts, delay_after
from mqrl.fleet.spawn import TAG_VARIABLE, Spawned, adopt

log = logging.getLogger(__name__)

LEARNER_GRACE_S = 20.0  # to stop in
GRACE_S = 3.0  # for the others
DRAIN_S = 10.0  # for one that leaves while the run goes on, when nobody waits for it
LAST_EVALUATION_S = 20.0
FIRST_UPDATE_S = 5.0  # for which an evaluator is held back, at most


class Interrupted(Exception):
    """A signal came before the run had started."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.signal = number


def stop_signals() -> list[int]:
    """Under nohup, SIGHUP stays ignored."""
    ignores_hangup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if ignores_hangup else [signal.SIGHUP])]


class Supervisor:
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
        self.run_has_finished = False  # for a supervisor with no child to tell it so
        self._family, early = adopt()
        self._children = [Child(spawned) for spawned in early]
        self._wanted: Mapping[str, int] = {}
        self._starts: list[tuple[float, str]] = []  # when, and which role
        self._surplus: dict[Child, float] = {}  # asked to stop for good, and by when
        self._finished = False
        self._evaluator_due = 0.0
        self._reaper = ReaperLink(self._family)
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
        """The first signal."""
        # SIGHUP kills honcho without a word to its children.
        orphaned = "HONCHO_PROCESS_NAME" in os.environ and os.getppid() != self._parent
        return next(iter(self.signals), signal.SIGHUP if orphaned else None)

    def living(self) -> list[str]:
        return [child.worker for child in list(self._children) if child.is_running]

    def living_by_role(self) -> dict[str, list[str]]:
        """Of each role that it should be running."""
        running = [child for child in list(self._children) if child.is_running]
        roles = [role for role, count in self._wanted.items() if count]
        return {role: [child.worker for child in running if child.role == role] for role in roles}

    def working_pids(self, role: str) -> list[int]:
        return [c.pid for c in list(self._children) if c.role == role and c.news.get("working")]

    def spawn_early(self, role: str) -> None:
        """So that a role does its imports while the run is still being prepared."""
        if not any(child.role == role for child in self._children):
            self.spawn(role)

    def spawn(self, role: str) -> Child:
        self._children.append(Child(Spawned(role, self._family)))
        self._tell_reaper()
        return self._children[-1]

    def guard_server(self, users_lock: Path) -> None:
        self._reaper.server_lock = users_lock
        self._tell_reaper()

    def pause(self, seconds: float) -> None:
        self._listen(seconds)
        if number := self.stopped_by:
            raise Interrupted(number)

    def ask(
        self, role: str, orders: dict[str, Any], headline: str = "The environment could not be started."
    ) -> Any:
        """Runs one child for its result. One that fails or is late after a provisional result gives that."""
        child, deadline = self.spawn(role), math.inf
        child.order(orders)
        while (
            child.status is None
            and not child.news.keys() & {"result", "error"}
            and time.monotonic() < deadline
        ):
            self.pause(0.05)
            if (within_s := child.news.pop("within_s", None)) is not None:
                deadline = time.monotonic() + within_s
        self._bury(child)
        if (result := child.news.get("result", child.news.get("so_far"))) is None:
            raise child.failure(headline)
        return result

    def run(
        self,
        counts: Callable[[], Mapping[str, int]],
        orders: dict[str, Any],
        each_second: Callable[[], object],
    ) -> None:
        """Keeps so many of each role going, until the run finishes or a signal comes."""
        history = defaultdict[str, Restarts](Restarts)
        next_second = 0.0
        self._evaluator_due = time.monotonic() + (FIRST_UPDATE_S if "learner" in counts() else 0)
        while not self.stopping and (self._children or not self.run_has_finished):
            now, self._wanted = time.monotonic(), counts()
            for role, count in self._wanted.items():
                self._resize(role, count)
            for due in [due for due in self._starts if due[0] <= now and not self._is_held_back(due[1])]:
                self._starts.remove(due)
                self.spawn(due[1])
            for child in list(self._children):
                if not child.has_orders and child not in self._surplus:
                    child.order(orders)
                has_ended = child.status is not None
                if has_ended and child.news.get("outcome") == "FINISHED":
                    self._bury(child)
                    self._finished = True
                    return self._await_last_evaluation()
                if child in self._surplus:
                    if has_ended or now > self._surplus[child]:
                        self._bury(child)
                elif has_ended:
                    self._bury(child)
                    self._restart_later(child, history[child.role])
            if now >= next_second:
                next_second = now + 1
                each_second()
                self._tell_reaper()
            self._listen(0.1)
        return None

    def stop_children(self) -> MqrlError | None:
        """All at once, as honcho would; a second signal ends the grace. Returns the learner's failure."""
        started, signals, failure = time.monotonic(), max(len(self.signals), 1), None
        for child in self._children:
            child.ask_to_stop()
        while self._children:
            # A terminal or a wrapper script may deliver one Ctrl-C twice.
            signals = max(signals, len(self.signals)) if time.monotonic() < started + 0.5 else signals
            for child in list(self._children):
                grace_s = LEARNER_GRACE_S if child.role == "learner" else GRACE_S
                overdue = time.monotonic() > started + grace_s or len(self.signals) > signals
                if child.status is not None or overdue or not child.has_orders:
                    self._bury(child)
                    if child.role == "learner":
                        failure = _failure_to_save(child, run_finished=self._finished) or failure
            self._listen(0.02 if self._children else 0)
        return failure

    def _is_held_back(self, role: str) -> bool:
        """An evaluator has nothing to play before the first update, and its imports would delay that."""
        if role != "evaluator" or any(child.news.get("outcome") for child in self._children):
            return False
        return time.monotonic() < self._evaluator_due and not self.working_pids("learner")

    def _resize(self, role: str, count: int) -> None:
        """Those that are yet to start go first, and then the youngest."""
        kept = [child for child in self._children if child.role == role and child not in self._surplus]
        waiting = [due for due in self._starts if due[1] == role]
        self._starts += [(0.0, role)] * (count - len(kept) - len(waiting))
        for due in waiting[max(count - len(kept), 0) :]:
            self._starts.remove(due)
        for child in kept[count:]:
            self._surplus[child] = time.monotonic() + DRAIN_S
            child.ask_to_stop()

    def _restart_later(self, child: Child, history: Restarts) -> None:
        """Raises the child's failure if its role is to be given up."""
        role, now = child.role, time.monotonic()
        if child.news.get("outcome") == "AGAIN":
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
        """Once anyone has seen the run finish, the learner has saved. An evaluator has one more job."""
        deadline = time.monotonic() + LAST_EVALUATION_S
        for child in self._children:
            if child.role == "collector":
                child.ask_to_stop()
        while not self.stopping and any(c.role == "evaluator" and c.status is None for c in self._children):
            if time.monotonic() > deadline:
                log.warning(
                    "The last version's evaluation takes too long to wait for. `mqrl eval` scores it."
                )
                return
            self._listen(0.02)

    def _listen(self, timeout_s: float) -> None:
        self.last_tick_at = time.monotonic()
        poller, owners = select.poll(), {fd: child for child in self._children for fd in child.sources}
        for descriptor in owners:
            poller.register(descriptor, select.POLLIN)
        # A child that has closed both is about to exit, and no event will say when.
        closing = any(not child.sources and child.status is None for child in self._children)
        for descriptor, _ in poller.poll(1000 * (min(timeout_s, 0.005) if closing else timeout_s)):
            owners[descriptor].receive(descriptor)

    def _bury(self, child: Child) -> None:
        self._children.remove(child)
        self._surplus.pop(child, None)
        child.bury()
        self.on_end(child.worker)  # only now, as its simulators may have held the ports of its slot
        self._tell_reaper()

    def _tell_reaper(self) -> None:
        self._reaper.tell([child.pid for child in self._children])


def _failure_to_save(learner: Child, *, run_finished: bool) -> MqrlError | None:
    if "error" in learner.news:
        return learner.failure("The learner failed as it stopped.")
    # SIGTERM ends only one that is still importing, which has nothing to save.
    started = learner.has_orders and learner.status != -signal.SIGTERM
    if started and "outcome" not in learner.news and not run_finished:
        return MqrlError(
            f"The learner did not finish saving as it stopped. {learner.cause_of_death} "
            "The run resumes from its last checkpoint."
        )
    return None
