"""The supervisor's dealings with Redis, on a thread of their own so that an outage delays no restart."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from mqrl.broker.connection import Broker
from mqrl.broker.registry import keep_alive, remove_worker
from mqrl.errors import MqrlError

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
