"""When to start a role again, and when to give up on it."""

import random
import signal
import time
from dataclasses import dataclass

from mqrl.fleet.process import Child

SHORT_LIFE_S = 20.0
LONGEST_DELAY_S = 30.0

_KILLED = (-signal.SIGKILL, -signal.SIGTERM)


@dataclass
class Restarts:
    """One role's history under one supervisor."""

    has_worked: bool = False
    failures: int = 0  # in a row, with no useful work in between
    kills: int = 0  # likewise, but by a signal from outside
    short_lives: int = 0

    def delay_s(self, status: int, life_s: float, *, worked: bool, copies: int = 1) -> float | None:
        """The pause before the next start, or None if this role will evidently never work."""
        self.has_worked |= worked
        self.short_lives = self.short_lives + 1 if life_s < SHORT_LIFE_S else 0
        # Killed late without ever having worked, it may run out of memory on its first batch each time.
        if worked or (self.has_worked and status in _KILLED and life_s >= SHORT_LIFE_S):
            self.failures = self.kills = 0
        elif status in _KILLED:
            self.kills += 1
        else:
            self.failures += 1
        # What has worked before gets minutes, in which a licence server or a disk may come back.
        if self.failures >= (12 if self.has_worked else 3) * copies or self.kills >= 20 * copies:
            return None
        longest_s = LONGEST_DELAY_S if self.failures else 1.0 if status in _KILLED else 5.0
        return min(0.1 * 2 ** min(self.short_lives // copies, 10), longest_s) * random.uniform(0.5, 1.0)


def delay_after(
    child: Child, history: Restarts, copies: int, *, siblings_work: bool, optional: bool
) -> float:
    """The pause before a failed child's role starts again. Raises the failure if no restart would mend it.

    An `optional` role may go on with fewer copies than were asked for.
    """
    status, kind = child.status, child.news.get("kind")
    assert status is not None
    life_s, worked = time.monotonic() - child.started_at, bool(child.news.get("working"))
    if kind == "Misbehaved":  # a bug in the environment, which is worth bearing only if it is rare
        worked, siblings_work = worked and life_s > 3 * SHORT_LIFE_S, False
    elif kind not in (None, "crash", "Replaced"):  # an error that mqrl has explained
        raise child.failure("")
    history.has_worked |= siblings_work
    if (delay_s := history.delay_s(status, life_s, worked=worked, copies=copies)) is not None:
        return delay_s
    # A simulator may have only so many licences, which is no reason to end the copies that have one.
    if siblings_work and optional:
        return LONGEST_DELAY_S
    raise child.failure(f"The {child.role} keeps failing, and is not started again.")
