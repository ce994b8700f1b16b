"""Points, the gate that a candidate must pass, and Elo ratings."""

import math
from collections.abc import Sequence

import numpy as np

CLEAR_Z = 3.0  # standard errors; this many, since the gate looks again after every round of games


def points(ours: float, theirs: float) -> float:
    """1 for a win, a half for a draw."""
    return 0.5 if ours == theirs else float(ours > theirs)


def verdict(results: Sequence[float], games: int, threshold: float) -> bool | None:
    """Whether a candidate with these points passes, or None if it must play on, up to `games`."""
    played, total = len(results), sum(results)
    needed = threshold * games - 1e-9
    if total >= needed or total + games - played < needed:
        return total >= needed
    # As if four more games had been split, so that a few equal results do not look certain.
    spread = float(np.var(results)) * played + 1
    if abs(total - threshold * played) > CLEAR_Z * math.sqrt(spread):
        return total > threshold * played
    return None


def rating_gap(results: Sequence[float]) -> float:
    """In Elo points. One more draw is counted, so that a clean sweep is not infinitely better."""
    share = (sum(results) + 0.5) / (len(results) + 1)
    return 400 * math.log10(share / (1 - share))
