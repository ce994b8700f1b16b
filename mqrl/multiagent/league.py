"""Points, the gate that a candidate must pass, and Elo ratings.

The opponents of a self-play run, and how often collectors are to play each.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mqrl.config.sections import SelfPlaySettings
from mqrl.wire.tensors import Tensors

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


REMEMBERED_GAMES = 200  # against one opponent; the learner has changed since those before


class Champions(Protocol):
    """The champions in the store, as last seen."""

    def champions(self) -> list[int]:
        """Their versions, oldest first."""

    def weights(self, number: int) -> Tensors | None:
        """None if they are damaged."""


class OpponentPool:
    def __init__(self, settings: SelfPlaySettings, champions: Champions) -> None:
        self._settings, self._champions = settings, champions
        self._records: dict[int, tuple[float, float]] = {}  # by version: games, and the learner's share
        self._follow()

    def count(self, outcomes: np.ndarray) -> None:
        self._follow()
        for version, points in outcomes.tolist():
            if record := self._records.get(int(version)):
                games = record[0] + 1
                weight = 1 / min(games + 1, REMEMBERED_GAMES)
                self._records[int(version)] = (games, record[1] + weight * (points - record[1]))

    def scores(self) -> dict[int, float]:
        """The learner's recent share of the points against each that it has played."""
        return {version: share for version, (games, share) in self._records.items() if games}

    def orders(self) -> Tensors:
        """`hard` is the prioritised fictitious self-play of Vinyals et al. 2019, "AlphaStar"."""
        self._follow()
        shares = np.array([share for _, share in self._records.values()])
        odds = (1 - shares) ** 2 + 0.01 if self._settings.sampling == "hard" else np.ones(len(shares))
        if len(odds) > 1:
            odds[:-1] *= (1 - self._settings.champion_share) / odds[:-1].sum()
            odds[-1] = self._settings.champion_share
        return {"orders.opponents": np.array(list(self._records), np.int64), "orders.odds": odds / odds.sum()}

    def save(self) -> np.ndarray:
        return np.array([(version, *record) for version, record in self._records.items()]).reshape(-1, 3)

    def restore(self, saved: np.ndarray) -> None:
        self._records = {int(version): (games, share) for version, games, share in saved.tolist()}

    def _follow(self) -> None:
        if latest := self._champions.champions()[-self._settings.pool_size :]:
            self._records = {version: self._records.get(version, (0, 0.5)) for version in latest}
