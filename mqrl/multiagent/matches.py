"""Whole episodes at tables, on fixed seeds, between any players: for scores, the gate and `mqrl eval`.

The players of a contest: a version, with or without search, and the opponents to measure it by.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.acting.actor import RandomActor
from mqrl.acting.evaluation import FIRST_SEED, Score
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.multiagent.episode import MultiAgentEpisode, PolicyId, choose_actions
from mqrl.multiagent.league import points
from mqrl.multiagent.mapping import PolicyMapping
from mqrl.multiagent.policy_map import ActorCache
from mqrl.wire.tensors import Tensors

Turn = tuple[MultiAgentEpisode, int]  # and the agent that is to move


class Player(Protocol):
    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        """An action for each, as the environment takes it."""


class VersionPlayer(Player, Protocol):
    """A contestant that plays with a version's weights."""

    def load(self, acting: Tensors) -> None: ...


class MatchResult(NamedTuple):
    episode: MultiAgentEpisode
    ours: tuple[int, ...]  # agents

    @property
    def our_return(self) -> float:
        return self.episode.mean_return(self.ours) or 0.0

    @property
    def points(self) -> float:
        others = [agent for agent in range(len(self.episode.agents)) if agent not in self.ours]
        return points(self.our_return, self.episode.mean_return(others) or 0.0)


def play_rounds(
    envs: MultiAgentBatch,
    sides: tuple[Player, Player],
    ours: Sequence[tuple[int, ...]],
    episodes: int,
    max_steps: int,
    on_step: Callable[[], None],
    first_seed: int = FIRST_SEED,
) -> Iterator[list[MatchResult]]:
    """A round is an episode at every table: stopping after the first few to end would favour short ones.

    The first side plays the agents `ours[0]` in the first episode, `ours[1]` in the next, and so round.
    """
    for first in range(0, episodes, envs.count):
        numbers = range(first, min(first + envs.count, episodes))
        results = [
            MatchResult(MultiAgentEpisode(table, table.reset(first_seed + n)), ours[n % len(ours)])
            for n, table in zip(numbers, envs.copies, strict=False)
        ]
        while playing := [r for r in results if r.episode.to_move and r.episode.length < max_steps]:
            on_step()
            actions: dict[MultiAgentEpisode, dict[int, Any]] = defaultdict(dict)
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


def score_of(results: Sequence[MatchResult]) -> Score:
    return Score(
        [result.our_return for result in results],
        [result.episode.length for result in results],
        sum(bool(result.episode.to_move) for result in results),
    )


MAX_SOLVED_POSITIONS = 200_000


class PolicyPlayer:
    """Each agent moves by its policy. Against a player with no chance in it, `varied` makes games differ."""

    def __init__(self, mapping: PolicyMapping, cast: ActorCache, *, varied: bool) -> None:
        self._cast, self._varied = cast, varied
        self._sides = {agent: PolicyId(name) for name, entry in mapping.items() for agent in entry.agents}

    def load(self, acting: Tensors) -> None:
        self._cast.load(acting)

    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        movers: dict[PolicyId, list[Turn]] = defaultdict(list)
        for turn in turns:
            movers[self._sides[turn[1]]].append(turn)
        self._cast.make_room_for(len(movers))
        actions: dict[Turn, Any] = {}
        for side, own in movers.items():
            seats = [episode.agents[agent] for episode, agent in own]
            actions.update(
                zip(own, choose_actions(self._cast[side], seats, deterministic=not self._varied), strict=True)
            )
        return [actions[turn] for turn in turns]


def random_player(mapping: PolicyMapping, rng: np.random.Generator) -> PolicyPlayer:
    cast = ActorCache(mapping, lambda entry: RandomActor(entry.spec, rng), len(mapping))
    cast.load({})
    return PolicyPlayer(mapping, cast, varied=True)


class PerfectPlayer:
    """Knows the value of every position of a small game, and picks at random among the best moves."""

    def __init__(self, game: Any, rng: np.random.Generator) -> None:
        self._rng, self._name = rng, game.get_type().short_name
        self._values: dict[tuple[str, int], float] = {}

    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        chosen = []
        for state in game_states(turns):
            moves, sign = state.legal_actions(), 1 - 2 * state.current_player()
            try:
                values = np.array([sign * self._value(state.child(move)) for move in moves])
            except RecursionError:
                raise self._too_large() from None
            chosen.append(self._rng.choice(np.array(moves)[values == values.max()]))
        return chosen

    def _value(self, state: Any) -> float:
        """The first player's."""
        if state.is_terminal():
            return float(state.returns()[0])
        if (key := (str(state), state.current_player())) not in self._values:
            if len(self._values) >= MAX_SOLVED_POSITIONS:
                raise self._too_large()
            values = [self._value(state.child(move)) for move in state.legal_actions()]
            self._values[key] = min(values) if key[1] else max(values)
        return self._values[key]

    def _too_large(self) -> BadInput:
        return BadInput(
            f"{self._name} is too large for a perfect player, who knows {MAX_SOLVED_POSITIONS:,} positions. "
            "Try --against rollouts:1000."
        )


class MctsPlayer:
    """OpenSpiel's own tree search, as its examples set it: one random playout a leaf, and its solver."""

    def __init__(self, game: Any, simulations: int, seed: int, on_progress: Callable[[], None]) -> None:
        import pyspiel

        playouts = pyspiel.RandomRolloutEvaluator(1, seed)
        self._bot = pyspiel.MCTSBot(game, playouts, 2.0, simulations, 1000, True, seed, False)
        self._on_progress = on_progress

    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        chosen = []
        for state in game_states(turns):
            chosen.append(self._bot.step(state))
            self._on_progress()
        return chosen


def game_states(turns: Sequence[Turn]) -> list[Any]:
    return [episode.table.state for episode, _ in turns]  # type: ignore[attr-defined]
