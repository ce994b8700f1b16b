"""Ends a process whose environment has stopped making progress."""

import faulthandler
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Watchdog:
    """faulthandler's timer needs no GIL, so it also catches a hang in C, and it prints where the hang is."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._watching = False
        self._progressed = False
        threading.Thread(target=self._wind, name="watchdog", daemon=True).start()

    def progress(self) -> None:
        self._progressed = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._progressed = self._watching = True
        try:
            yield
        finally:
            self._watching = False

    def _wind(self) -> None:
        period_s = min(self._timeout_s / 4, 1.0)
        while True:
            if self._progressed or not self._watching:
                self._progressed = False
                faulthandler.dump_traceback_later(self._timeout_s + period_s, exit=True)
            time.sleep(period_s)
