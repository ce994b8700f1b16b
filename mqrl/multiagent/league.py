"""The arithmetic of self-play: points, the gate that a candidate must pass, ratings and the opponent pool."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mqrl.config.sections import SelfPlaySettings
from mqrl.wire.tensors import Tensors

CLEAR_Z = 3.0  # standard errors that end the gate early; so many, since it looks again after every round
REMEMBERED_GAMES = 200  # against one opponent; older games were played by too different a policy


def points(ours: float, theirs: float) -> float:
    """Returns 1 if our return is the higher, a half if the two are equal, and otherwise 0."""
    return 0.5 if ours == theirs else float(ours > theirs)


def verdict(results: Sequence[float], games: int, threshold: float) -> bool | None:
    """Returns whether a candidate with these points passes, or None if it must play on, up to `games`."""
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
    """Returns the Elo difference that these points imply.

    One extra draw is counted, so that a clean sweep is not infinitely better.
    """
    share = (sum(results) + 0.5) / (len(results) + 1)
    return 400 * math.log10(share / (1 - share))


class Champions(Protocol):
    """The champions in the store, as last seen."""

    def champions(self) -> list[int]:
        """Returns their version numbers, oldest first."""

    def weights(self, number: int) -> Tensors | None:
        """Returns a champion's weights, or None if they are damaged."""


class OpponentPool:
    """The latest champions, the learner's record against each, and how often collectors are to play each."""

    def __init__(self, settings: SelfPlaySettings, champions: Champions) -> None:
        self._settings, self._champions = settings, champions
        self._records: dict[int, tuple[float, float]] = {}  # by version: games, and the learner's share
        self._refresh()

    def count(self, outcomes: np.ndarray) -> None:
        """Adds games [N, 2] to the records, each as the opponent's version and the learner's points."""
        self._refresh()
        for version, points in outcomes.tolist():
            if record := self._records.get(int(version)):
                games = record[0] + 1
                weight = 1 / min(games + 1, REMEMBERED_GAMES)
                self._records[int(version)] = (games, record[1] + weight * (points - record[1]))

    def scores(self) -> dict[int, float]:
        """Returns the learner's recent share of the points against each opponent that it has played."""
        return {version: share for version, (games, share) in self._records.items() if games}

    def exploration(self) -> Tensors:
        """Returns the opponents and their probabilities, as tensors to publish with a version.

        `hard` sampling is the prioritised fictitious self-play of Vinyals et al. 2019, "AlphaStar".
        """
        self._refresh()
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

    def _refresh(self) -> None:
        """Makes the pool the latest champions, and keeps the records of those that stay."""
        if latest := self._champions.champions()[-self._settings.pool_size :]:
            self._records = {version: self._records.get(version, (0, 0.5)) for version in latest}
