"""Ends a process whose environment has stopped making progress, and cuts a long step short on a stop."""

import faulthandler
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mqrl.run.retry import Retrier, Stopped

LAST_STEP_S = 0.5  # what a step still gets, once the process is stopping


class Watchdog:
    """Ends the process if, while it is `watching`, `timeout_s` passes with no call of `progress`.

    It uses faulthandler's timer, which needs no GIL. So it also catches a hang in C, and prints where the
    hang is.
    """

    def __init__(self, timeout_s: float, retrier: Retrier | None = None) -> None:
        self._timeout_s = timeout_s
        self._retrier = retrier if threading.current_thread() is threading.main_thread() else None
        self._watching = False
        self._progressed = False
        self._interruptible = False
        if self._retrier:
            signal.signal(signal.SIGUSR2, self._interrupt)
        if timeout_s < math.inf:
            threading.Thread(target=self._keep_resetting, name="watchdog", daemon=True).start()

    def progress(self) -> None:
        self._progressed = True

    @contextmanager
    def watching(self, *, interruptible: bool = False) -> Iterator[None]:
        """Watches the block. If `interruptible`, a step that goes on after a stop is ended with Stopped."""
        self._progressed = self._watching = True
        self._interruptible = interruptible
        try:
            yield
        finally:
            self._watching = self._interruptible = False

    def _keep_resetting(self) -> None:
        """Restarts the timer while there is progress, and interrupts a step that outlasts a stop."""
        period_s = min(self._timeout_s / 4, 0.5)
        while True:
            if self._progressed or not self._watching:
                self._progressed = False
                faulthandler.dump_traceback_later(self._timeout_s + period_s, exit=True)
            retrier = self._retrier
            if retrier and self._interruptible and time.monotonic() > retrier.stopped_at + LAST_STEP_S:
                self._retrier = None
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
            time.sleep(period_s)

    def _interrupt(self, *_: object) -> None:
        if self._interruptible:
            raise Stopped
