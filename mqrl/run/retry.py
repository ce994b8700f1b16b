"""Waiting and retrying, in a process that may be told to stop."""

import logging
import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from mqrl.errors import MqrlError, Refused, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BACK_OFF_S = 2.0

_random = random.SystemRandom()  # an environment may seed the global one alike in every collector


class Stopped(Exception):
    """A wait was given up, because the process is stopping."""


class Retrier:
    """Sleeps and retries until it is told to stop, or its `parent` is. Then its waits raise Stopped."""

    def __init__(self, parent: "Retrier | None" = None) -> None:
        self._parent = parent
        self._stopped_at = math.inf
        self.problems: dict[str, str] = parent.problems if parent else {}  # the present failures, by service

    @property
    def stopping(self) -> bool:
        return self.stopped_at < math.inf

    @property
    def stopped_at(self) -> float:
        """When it was first told to stop, on the monotonic clock; until then, infinity."""
        return min(self._stopped_at, self._parent.stopped_at) if self._parent else self._stopped_at

    def stop(self) -> None:
        """Ends every wait, once its grace is over. It takes no lock, so a signal handler may call it."""
        self._stopped_at = min(self._stopped_at, time.monotonic())

    def abandon(self) -> None:
        """Ends every wait at once, whatever its grace."""
        self._stopped_at = -math.inf

    def sleep(self, seconds: float, grace_s: float = 0.0) -> None:
        """Sleeps, and raises Stopped once the process has been stopping for `grace_s`."""
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < self.stopped_at + grace_s:
            if now >= until:
                return
            time.sleep(min(until - now, 0.05))
        raise Stopped

    def poll(self, since: float, grace_s: float = 0.0) -> None:
        """Pauses for a share of the time waited, so that short waits end soon and long ones are cheap."""
        waited_s = time.monotonic() - since
        self.sleep(min(0.001 + 0.2 * waited_s, max(0.02, min(0.02 * waited_s, 0.25))) * jitter(), grace_s)

    def retry(self, service: str, action: Callable[[], T], grace_s: float = 0.0) -> T:
        """Repeats `action` until the service answers. Meanwhile the log and status show the failure.

        An outage is waited out however long it lasts. A refusal that outlasts its `retry_s` becomes a plain
        `MqrlError`, which nothing retries or restarts.
        """
        delay_s, refused_at = 0.05, math.inf
        if service in self.problems:
            self.sleep(0, grace_s)  # when stopping, spend no time-out on what is known to be down
        while True:
            try:
                result = action()
            except Unavailable as error:
                now = time.monotonic()
                refused_at = min(refused_at, now) if isinstance(error, Refused) else math.inf
                if isinstance(error, Refused) and now - refused_at >= error.retry_s:
                    raise MqrlError(str(error)) from None
                if service not in self.problems:
                    log.warning("%s Retrying.", error)
                self.problems[service] = str(error)
                self.sleep(delay_s * jitter(), grace_s)
                delay_s = min(2 * delay_s, MAX_BACK_OFF_S)
            else:
                if self.problems.pop(service, None):
                    log.info("%s works again.", service)
                return result


def jitter() -> float:
    """Returns a random factor for a pause, so that many workers do not ask at the same moment."""
    return _random.uniform(0.5, 1.0)
