"""A run that this process trains for `mqrl.train` or `mqrl.start`, and the caller's callback.

The supervisor has a thread of its own, so that a slow callback delays no restart.
"""

import atexit
import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mqrl.api.logs import logging_as
from mqrl.api.terminal import say
from mqrl.config.objects import pickles_for
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet import launch
from mqrl.fleet.location import RunLocation
from mqrl.fleet.process import logging_thread
from mqrl.fleet.supervisor import Interrupted, stop_signals
from mqrl.run.catalog import latest_revision
from mqrl.run.record import Record
from mqrl.run.reports.status import Status
from mqrl.run.stored.orders import give_order
from mqrl.store.layout import RunStore

Callback = Callable[[Status], object]

CALLBACK_EVERY_S = 1.0
POLL_S = 0.05

going_on: set["Training"] = set()


class Training:
    """One run under this process's supervisor, from the check of its settings to its result."""

    def __init__(
        self,
        location: RunLocation,
        target: str,
        overrides: Mapping[str, Any],
        callback: Callback | None,
        ship: str | os.PathLike[str] | None,
        *,
        quiet: bool,
        debug: bool,
    ) -> None:
        if callback is not None and not callable(callback):
            raise BadInput(f"callback should be a function that takes the status, not {callback!r:.60}.")
        if not isinstance(ship, str | os.PathLike | None):
            raise BadInput(f'ship names a folder, as in ship=".", and cannot be {ship!r:.80}.')
        if location.run and any(other.is_of(location.store.url, location.run) for other in list(going_on)):
            raise BadInput(
                f"This process is already training the run {location.run!r}. "
                f"mqrl.attach({location.run!r}) gives its handle, whose stop() ends it."
            )
        if not debug:
            pickles_for([target, overrides])  # which raises for an object that no child could get
        self.location, self.name = location, location.run
        self.checked, self.recorded, self.ended = threading.Event(), threading.Event(), threading.Event()
        self._target, self._overrides, self._quiet = target, overrides, quiet
        self._ship = None if ship is None else os.fspath(ship)
        self._started_at, self._supervisor = time.monotonic(), launch.new_supervisor(debug=debug)
        self._run: tuple[RunStore, Record] | None = None
        self._outcome: launch.TrainOutcome | None = None
        self._failure: BaseException | None = None
        self._callback, self._callback_failure = callback, list[BaseException]()
        self._calling: threading.Thread | None = None  # the thread that is in the callback now
        self._working: threading.Thread | None = None  # the supervisor's
        self._calls_ended = threading.Event()
        self._status: Status | None = None  # the newest, from when a learner first leads the run
        self._called_at, self._passed_signal_on = -math.inf, False

    def is_of(self, store: str, run: str | None) -> bool:
        return (self.location.store.url, self.name) == (store, run)

    @property
    def is_on_this_thread(self) -> bool:
        """Whether the caller is a callback or a debugger's prompt under `debug`, which the run waits for."""
        return self._working is threading.current_thread() and not self.ended.is_set()

    def run_to_its_end(self) -> None:
        """Trains, and calls the callback on this thread."""
        going_on.add(self)
        if self._supervisor.in_process:
            self._work(unattended=False)
            self._call_back()
            return
        with self._taking_signals():
            logging_thread("supervisor", lambda: self._work(unattended=False)).start()
            self._call_back()

    def start(self) -> None:
        """Trains in the background. It returns once the settings are checked, or raises if they are wrong."""
        going_on.add(self)
        with self._taking_signals():
            logging_thread("supervisor", lambda: self._work(unattended=True)).start()
            self.checked.wait()
        logging_thread("callback", self._call_back).start()
        if self.ended.is_set() or self._supervisor.signals:
            self.wait(None)
            self.result()

    def await_record(self) -> str:
        """Returns the run's name once it is recorded, or raises what kept it from that."""
        self.recorded.wait()
        if self._run is None:
            self.result()
        assert self.name
        return self.name

    def order_stop(self) -> None:
        """Tells the run to finish, as `mqrl stop` does."""
        self.recorded.wait()
        if self._run and not self.ended.is_set():
            broker = self.location.live_broker(objects := self._run[0], self._run[1])
            with contextlib.closing(broker) if broker else contextlib.nullcontext():
                give_order(objects, broker, "stop", revision=latest_revision(objects))

    def wait(self, timeout_s: float | None) -> bool:
        """Returns whether the run and its callback ended in time. A signal meanwhile saves and stops it."""
        if self.is_on_this_thread:
            raise BadInput("Under debug=True the run goes on only once this call returns, so it cannot wait.")
        if self._calling is threading.current_thread():
            return self.ended.wait(timeout_s)
        with self._taking_signals():
            return self._calls_ended.wait(timeout_s)

    def result(self) -> dict[str, Any]:
        """Returns the last status of a run that has ended, or raises what ended it: a signal, only once."""
        for failure in (self._failure, *self._callback_failure):
            if failure and not isinstance(failure, Interrupted):
                raise failure
        if (number := self._supervisor.stopped_by) and not self._passed_signal_on:
            self._passed_signal_on = True
            raise passed_on(number)
        if self._outcome is None:
            raise MqrlError("The run was stopped before its training had started.")
        return self._outcome.result

    def interrupt(self) -> None:
        """Has this machine's roles save and stop, as a first signal does."""
        if not self._supervisor.signals:
            self._supervisor.signals.append(signal.SIGTERM)

    def _work(self, *, unattended: bool) -> None:
        """Supervises the run. If it is `unattended`, others may be printing too, so each line names it."""
        prefix = (lambda: f"[{self.name or self._target}] ") if unattended else None
        in_process, self._working = self._supervisor.in_process, threading.current_thread()
        try:
            with logging_as(
                None, progress=True, quiet=self._quiet, redraw=not in_process, prefix=prefix
            ) as show:

                def watch(record: Record, status: Status, summary: dict[str, Any]) -> None:
                    if show:
                        show(record, status, summary)
                    if self._status or status["state"] in ("running", "paused"):
                        self._status = status
                    if in_process and self._status:
                        self._call(self._status)

                self._outcome = launch.train(
                    self.location,
                    self._target,
                    self._overrides,
                    watch if show or self._callback else None,
                    self._started_at,
                    ship=self._ship,
                    supervisor=self._supervisor,
                    on_checked=self.checked.set,
                    on_recorded=self._note_record,
                )
        except BaseException as error:
            self._failure = error
            if prefix and self.checked.is_set() and not isinstance(error, Interrupted):
                say(f"{prefix()}error: {error}")  # nobody may be waiting for it
        finally:
            going_on.discard(self)
            for event in (self.ended, self.recorded, self.checked):
                event.set()

    def _note_record(self, objects: RunStore, record: Record) -> None:
        self._run, self.name = (objects, record), objects.run
        self.recorded.set()

    def _call_back(self) -> None:
        """Calls the callback until the run ends, and then once more with its last status."""
        try:
            while not self.ended.wait(POLL_S):
                if self._status and time.monotonic() >= self._called_at + CALLBACK_EVERY_S:
                    self._call(self._status)
            if self._outcome:
                self._call(self._outcome.result)
        finally:
            self._calls_ended.set()

    def _call(self, status: Status) -> None:
        """Calls the callback, unless it has ended the run or a signal has come."""
        if self._callback is None or self._supervisor.signals:
            return
        try:
            self._called_at, self._calling = time.monotonic(), threading.current_thread()
            try:
                answer: Any = self._callback(dict(status))
            finally:
                self._calling = None
            if (answer.item() if getattr(answer, "ndim", None) == 0 else answer) is False:  # or NumPy's
                self._callback = None
                self.order_stop()
        except BaseException as error:
            self._callback_failure.append(error)
            if isinstance(error, Exception):
                say(f"The callback of the run {self.name!r} raised {error!r:.400}. The run saves and stops.")
            self.interrupt()

    @contextlib.contextmanager
    def _taking_signals(self) -> Iterator[None]:
        """Passes signals on to the supervisor. One also cuts short a callback on the main thread."""

        def pass_on(number: int, _: object) -> None:
            if not self.ended.is_set():
                self._supervisor.signals.append(number)
            if self.ended.is_set() or self._calling is threading.main_thread():
                raise passed_on(number)

        with contextlib.ExitStack() as restoring:
            for number in stop_signals() if threading.current_thread() is threading.main_thread() else ():
                restoring.callback(signal.signal, number, signal.signal(number, pass_on))
            yield


def passed_on(number: int) -> BaseException:
    """Returns the exception with which a Python program usually ends on this signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@atexit.register
def _save_those_going_on() -> None:
    for training in (trainings := list(going_on)):
        name = f"the run {training.name!r}" if training.name else "a run"
        say(f"Python is exiting, so {name} saves and stops. To let it finish, call its wait().")
        training.interrupt()
    for training in trainings:
        training.ended.wait()
