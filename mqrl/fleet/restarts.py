"""When to start a role again, and when to give up on it."""

import random
import signal
from dataclasses import dataclass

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
