"""The collecting half of `alphazero`: plays games by search, and sends those that have ended."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from mqrl.algorithms.alphazero import AlphaZeroSettings
from mqrl.algorithms.alphazero.search import Search, choose_moves
from mqrl.envs.multiagent import AgentObs, MultiAgentBatch
from mqrl.envs.openspiel import OpenSpielEnv
from mqrl.multiagent.matches import Turn, game_states
from mqrl.wire.multiagent import TableSchema
from mqrl.wire.tensors import Tensors

_Position = tuple[int, AgentObs, np.ndarray, float]  # who moves, its view, the search's visits and value
_Game = tuple[list[_Position], list[float]]  # a finished game's positions, and the players' returns


class SelfPlay:
    """A `Sampler` in which the champion plays itself. Unfinished games carry over to the next segment.

    `champion` returns a past version's weights, or None if they are damaged.
    """

    failure = None

    def __init__(
        self,
        envs: MultiAgentBatch,
        search: Search,
        schema: TableSchema,
        settings: AlphaZeroSettings,
        champion: Callable[[int], Tensors | None],
        rng: np.random.Generator,
    ) -> None:
        self.episodes = 0
        self._envs, self._search, self._schema, self._settings = envs, search, schema, settings
        self._copies = cast(Sequence[OpenSpielEnv], envs.copies)
        self._fetch, self._rng, self._champion = champion, rng, -1
        self._reset_games()

    def load(self, acting: Tensors) -> None:
        """Loads the champion that the version names, or the version itself while there is none."""
        wanted = int(acting["orders.champion"])
        if wanted != self._champion and self._settings.earlier_games == "drop":
            self._reset_games()  # so that no game is played by two champions
        if wanted < 0 or wanted != self._champion:
            self._search.load((self._fetch(wanted) if wanted >= 0 else None) or acting)
        self._champion = wanted

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        pass

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        games: list[_Game] = []
        while sum(len(game) for game, _ in games) < self._schema.full_rows:
            games += self._move()
            if should_end():
                break
        self.episodes += len(games)
        return self._segment(games) if games else None

    def _move(self) -> list[_Game]:
        """Makes one move in every game, and returns the games that this ended."""
        s, ended = self._settings, []
        shares, values = self._search.run(
            [env.state for env in self._copies],
            s.simulations,
            noise=True,
            on_progress=self._envs.on_progress,
        )
        moves = choose_moves(shares, [len(game) for game in self._games], s, self._rng)
        for n, (env, move) in enumerate(zip(self._copies, moves, strict=True)):
            ((player, obs),) = self._turns[n].to_move.items()
            self._games[n].append((player, obs, shares[n], values[n]))
            self._turns[n] = env.step({player: move})
            if not self._turns[n].to_move:
                ended.append((self._games[n], env.state.returns()))
                self._games[n], self._turns[n] = [], env.reset()
        return ended

    def _segment(self, games: list[_Game]) -> Tensors:
        """Returns a row for each position, with the game's outcome for the player who moved there."""
        _, seen, visits, searched = zip(*(position for game, _ in games for position in game), strict=True)
        outcomes = [returns[position[0]] for game, returns in games for position in game]
        return {
            "obs.0": np.stack([obs.leaves[0] for obs in seen]),
            "mask": np.stack([obs.mask for obs in seen]),
            "visits": np.stack(visits),
            "searched": np.array(searched, np.float32),
            "outcome": (np.array(outcomes) / self._copies[0].game.max_utility()).astype(np.float32),
            "champion": np.array(self._champion, np.int64),
            "episodes": np.array([(returns[0], len(game)) for game, returns in games], np.float64),
            "info": np.zeros((0, 2)),
        }

    def _reset_games(self) -> None:
        self._turns = [env.reset() for env in self._copies]
        self._games: list[list[_Position]] = [[] for _ in self._copies]


class Searcher:
    """Plays a version by search, to score it. With `varied`, its openings are drawn as in training."""

    def __init__(
        self,
        search: Search,
        settings: AlphaZeroSettings,
        rng: np.random.Generator,
        on_progress: Callable[[], None],
        *,
        varied: bool,
    ) -> None:
        self._search, self._rng, self._on_progress = search, rng, on_progress
        self._settings = settings if varied else settings.model_copy(update={"opening_moves": 0})

    def load(self, acting: Tensors) -> None:
        self._search.load(acting)

    def moves(self, turns: Sequence[Turn]) -> list[Any]:
        shares, _ = self._search.run(
            game_states(turns), self._settings.simulations, noise=False, on_progress=self._on_progress
        )
        return choose_moves(shares, [episode.length for episode, _ in turns], self._settings, self._rng)
