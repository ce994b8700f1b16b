"""Whole episodes at tables, on fixed seeds, between any players: for scores, the gate and `mqrl eval`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from mqrl.acting.evaluation import FIRST_SEED, Score
from mqrl.acting.seats import Episode
from mqrl.envs.table import Tables
from mqrl.league.ratings import points

Turn = tuple[Episode, int]  # and the agent that is to move


class Contestant(Protocol):
    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        """An action for each, as the environment takes it."""


class Result(NamedTuple):
    episode: Episode
    ours: tuple[int, ...]  # agents

    @property
    def our_return(self) -> float:
        return self.episode.mean_return(self.ours) or 0.0

    @property
    def points(self) -> float:
        others = [agent for agent in range(len(self.episode.seats)) if agent not in self.ours]
        return points(self.our_return, self.episode.mean_return(others) or 0.0)


def rounds(
    envs: Tables,
    sides: tuple[Contestant, Contestant],
    ours: Sequence[tuple[int, ...]],
    episodes: int,
    max_steps: int,
    on_step: Callable[[], None],
    first_seed: int = FIRST_SEED,
) -> Iterator[list[Result]]:
    """A round is an episode at every table: stopping after the first few to end would favour short ones.

    The first side plays the agents `ours[0]` in the first episode, `ours[1]` in the next, and so round.
    """
    for first in range(0, episodes, envs.count):
        numbers = range(first, min(first + envs.count, episodes))
        results = [
            Result(Episode(table, table.reset(first_seed + n)), ours[n % len(ours)])
            for n, table in zip(numbers, envs.tables, strict=False)
        ]
        while playing := [r for r in results if r.episode.to_move and r.episode.length < max_steps]:
            on_step()
            actions: dict[Episode, dict[int, Any]] = defaultdict(dict)
            for side, is_ours in zip(sides, (True, False), strict=True):
                turns = [
                    (r.episode, n) for r in playing for n in r.episode.to_move if (n in r.ours) == is_ours
                ]
                for (episode, agent), action in zip(turns, side.moves(turns) if turns else (), strict=True):
                    actions[episode][agent] = action
            for episode, own in actions.items():
                episode.step(own)
                envs.on_progress()
        yield results


def score_of(results: Sequence[Result]) -> Score:
    return Score(
        [result.our_return for result in results],
        [result.episode.length for result in results],
        sum(bool(result.episode.to_move) for result in results),
    )
