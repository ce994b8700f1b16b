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

_Position = tuple[int, AgentObs, np.ndarray, float]  # the mover, its view, and the search's visits and value


class SelfPlay:
    """Unfinished games carry over to the next segment. `champion` gives a past version's weights, or None."""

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
        self._tables = cast(Sequence[OpenSpielEnv], envs.copies)
        self._fetch, self._rng, self._champion = champion, rng, -1
        self._start_afresh()

    def load(self, acting: Tensors) -> None:
        wanted = int(acting["orders.champion"])
        if wanted != self._champion and self._settings.earlier_games == "drop":
            self._start_afresh()  # so that no game is played by two champions
        if wanted < 0 or wanted != self._champion:
            self._search.load((self._fetch(wanted) if wanted >= 0 else None) or acting)
        self._champion = wanted

    def begin(self, rank: int, fleet: int) -> None:
        pass

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        games: list[tuple[list[_Position], list[float]]] = []
        while sum(len(game) for game, _ in games) < self._schema.full_rows:
            games += self._move()
            if should_end():
                break
        self.episodes += len(games)
        return self._segment(games) if games else None

    def _move(self) -> list[tuple[list[_Position], list[float]]]:
        """One in every game. Returns those that it ended, each with the players' returns."""
        s, ended = self._settings, []
        shares, values = self._search.run(
            [table.state for table in self._tables],
            s.simulations,
            noise=True,
            on_progress=self._envs.on_progress,
        )
        moves = choose_moves(shares, [len(game) for game in self._games], s, self._rng)
        for n, (table, move) in enumerate(zip(self._tables, moves, strict=True)):
            ((player, sight),) = self._news[n].to_move.items()
            self._games[n].append((player, sight, shares[n], values[n]))
            self._news[n] = table.step({player: move})
            if not self._news[n].to_move:
                ended.append((self._games[n], table.state.returns()))
                self._games[n], self._news[n] = [], table.reset()
        return ended

    def _segment(self, games: list[tuple[list[_Position], list[float]]]) -> Tensors:
        _, sights, visits, searched = zip(*(position for game, _ in games for position in game), strict=True)
        outcomes = [returns[position[0]] for game, returns in games for position in game]
        return {
            "obs.0": np.stack([sight.leaves[0] for sight in sights]),
            "mask": np.stack([sight.mask for sight in sights]),
            "visits": np.stack(visits),
            "searched": np.array(searched, np.float32),
            "outcome": (np.array(outcomes) / self._tables[0].game.max_utility()).astype(np.float32),
            "champion": np.array(self._champion, np.int64),
            "episodes": np.array([(returns[0], len(game)) for game, returns in games], np.float64),
            "info": np.zeros((0, 2)),
        }

    def _start_afresh(self) -> None:
        self._news = [table.reset() for table in self._tables]
        self._games: list[list[_Position]] = [[] for _ in self._tables]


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
