"""Plays whole episodes on fixed seeds between any two players, for scores, the gate and `mqrl eval`.

A player is a version of the run's policies, or an opponent to measure it by: random, perfect or a tree
search.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from mqrl.acting.actor import RandomActor
from mqrl.acting.evaluation import FIRST_SEED, EpisodeSchedule, Score
from mqrl.envs.metrics import EpisodeMetrics
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.multiagent.episode import MultiAgentEpisode, PolicyId, choose_actions
from mqrl.multiagent.league import points
from mqrl.multiagent.mapping import PolicyMapping
from mqrl.multiagent.policy_map import ActorCache
from mqrl.wire.tensors import Tensors

if TYPE_CHECKING:
    from mqrl.envs.openspiel import OpenSpielEnv

MAX_SOLVED_POSITIONS = 200_000

Turn = tuple[MultiAgentEpisode, int]  # an episode, and an agent that is to move in it


class Player(Protocol):
    """Anything that can move for agents in many episodes at once."""

    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        """Returns an action for each turn, as the environment takes it."""


class VersionPlayer(Player, Protocol):
    """A player that plays with a version's weights."""

    def load(self, acting: Tensors) -> None: ...


class MatchResult(NamedTuple):
    """One episode, from the first player's point of view."""

    episode: MultiAgentEpisode
    ours: tuple[int, ...]  # the agents that the first player played

    @property
    def our_return(self) -> float:
        return self.episode.mean_return(self.ours) or 0.0

    @property
    def points(self) -> float:
        """The first player's points: 1 for a win, a half for a draw and 0 for a loss."""
        others = [agent for agent in range(len(self.episode.agents)) if agent not in self.ours]
        return points(self.our_return, self.episode.mean_return(others) or 0.0)


def play_rounds(
    envs: MultiAgentBatch,
    players: tuple[Player, Player],
    ours: Sequence[tuple[int, ...]],
    episodes: int,
    max_steps: int,
    on_step: Callable[[], None],
    first_seed: int = FIRST_SEED,
) -> Iterator[list[MatchResult]]:
    """Plays `episodes` episodes, and yields their results in rounds of one episode in every copy.

    A round is always played out, since stopping after the first few episodes to end would favour short ones.
    The first player has the agents `ours[0]` in the first episode, `ours[1]` in the next, and so on in a
    cycle.
    """
    for first in range(0, episodes, envs.count):
        count, results, ready = min(envs.count, episodes - first), dict[int, MatchResult](), list[int]()
        schedule = EpisodeSchedule(envs, count)
        while schedule.start_next(first_seed + first):
            if ready:
                on_step()
                _move(envs, players, {copy: results[schedule.playing[copy]] for copy in ready})
            schedule.begun.update(ready)
            ready = []
            for copy, step in envs.results():
                if step is None:
                    schedule.lose(copy)
                    continue
                if copy in schedule.begun:
                    results[n := schedule.playing[copy]].episode.advance(step)
                else:
                    sides = ours[(first + (n := schedule.playing[copy])) % len(ours)]
                    results[n] = MatchResult(MultiAgentEpisode(envs.copies[copy], step), sides)
                if results[n].episode.to_move and results[n].episode.length < max_steps:
                    ready.append(copy)
                else:
                    schedule.finish(copy)
        yield [results[n] for n in range(count)]


def _move(envs: MultiAgentBatch, players: tuple[Player, Player], games: dict[int, MatchResult]) -> None:
    """Has both players choose their moves in these copies' games, and starts those steps."""
    actions: dict[MultiAgentEpisode, dict[int, Any]] = defaultdict(dict)
    for player, is_ours in zip(players, (True, False), strict=True):
        turns = [
            (r.episode, n) for r in games.values() for n in r.episode.to_move if (n in r.ours) == is_ours
        ]
        for (episode, agent), action in zip(turns, player.moves(turns) if turns else (), strict=True):
            actions[episode][agent] = action
    for copy, game in games.items():
        envs.start_step(copy, actions[game.episode])


def score_of(results: Sequence[MatchResult], metrics: EpisodeMetrics) -> Score:
    """Returns the first player's score. An episode in which someone is still to move was cut short."""
    return Score(
        [result.our_return for result in results],
        [result.episode.length for result in results],
        sum(bool(result.episode.to_move) for result in results),
        [metrics.of(*(result.episode.agents[n].tally for n in result.ours)) for result in results],
    )


class PolicyPlayer:
    """Moves each agent by its own policy.

    With `varied` it samples its actions, so that its games against a deterministic player differ.
    """

    def __init__(self, mapping: PolicyMapping, actors: ActorCache, *, varied: bool) -> None:
        self._actors, self._varied = actors, varied
        self._players = {agent: PolicyId(name) for name, entry in mapping.items() for agent in entry.agents}

    def load(self, acting: Tensors) -> None:
        self._actors.load(acting)

    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        movers: dict[PolicyId, list[Turn]] = defaultdict(list)
        for turn in turns:
            movers[self._players[turn[1]]].append(turn)
        self._actors.make_room_for(len(movers))
        actions: dict[Turn, Any] = {}
        for player, own in movers.items():
            agents = [episode.agents[agent] for episode, agent in own]
            actions.update(
                zip(
                    own,
                    choose_actions(self._actors[player], agents, deterministic=not self._varied),
                    strict=True,
                )
            )
        return [actions[turn] for turn in turns]


def random_player(mapping: PolicyMapping, rng: np.random.Generator) -> PolicyPlayer:
    """Returns a player that picks any legal action."""
    actors = ActorCache(mapping, lambda entry: RandomActor(entry.spec, rng), len(mapping))
    actors.load({})
    return PolicyPlayer(mapping, actors, varied=True)


class PerfectPlayer:
    """Solves a small game by minimax, and picks at random among the best moves."""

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
        """Returns the position's value for the player who moves first in the game."""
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
    """Plays by OpenSpiel's tree search, set as in its examples: one random playout a leaf, and its solver."""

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
    """Returns OpenSpiel's state for each turn. The episodes must be of its games."""
    return [cast("OpenSpielEnv", episode.env).state for episode, _ in turns]
