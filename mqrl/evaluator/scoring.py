"""Plays versions on fixed seeds: alone, or at tables against each other and against yardsticks."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.evaluation import FIRST_SEED, Score, play
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.openspiel import OpenSpielEnv
from mqrl.errors import BadInput
from mqrl.multiagent.matches import (
    MatchResult,
    MctsPlayer,
    PerfectPlayer,
    Player,
    VersionPlayer,
    play_rounds,
    random_player,
    score_of,
)
from mqrl.run.actors import make_actor, run_of
from mqrl.run.record import Record
from mqrl.store.layout import RunStore
from mqrl.wire.tensors import Tensors

MAX_ROLLOUTS = 1_000_000


def is_baseline(name: str) -> bool:
    return name.partition(":")[0] in ("random", "perfect", "rollouts")


class Scorer:
    """`on_step` may raise to give up. With `objects`, it takes the graphs that the run's collectors use."""

    def __init__(
        self,
        record: Record,
        envs: EnvBatch | MultiAgentBatch,
        on_step: Callable[[], None],
        objects: RunStore | None = None,
    ) -> None:
        self._record, self._envs, self._on_step, self._objects = record, envs, on_step, objects
        self._rng = np.random.default_rng(record.config.seed)
        self._versions: dict[tuple[int, bool], VersionPlayer] = {}

    def score(self, tensors: Tensors, episodes: int) -> Score:
        """With several agents, the mean return of those that learn; in self-play, against random play."""
        if isinstance(self._envs, MultiAgentBatch):
            opponent = self.baseline("random") if self._record.config.selfplay.enabled else None
            return score_of(
                [r for own in self.rounds(self.version(tensors), opponent, episodes) for r in own]
            )
        self._actor.load(tensors)
        return play(
            self._envs, self._actor, episodes, self._record.config.eval.max_episode_steps, self._on_step
        )

    def rounds(
        self,
        ours: Player,
        opponent: Player | None,
        episodes: int,
        policy: str | None = None,
        first_seed: int = FIRST_SEED,
    ) -> Iterator[list[MatchResult]]:
        """A rival plays the agents that are not `policy`'s; or, of two that share it, each in turn."""
        record = self._record
        if policy is None and opponent is None:
            seats = [tuple(agent for e in record.mapping.values() if not e.frozen for agent in e.agents)]
        else:
            seats = [record.policy(policy).agents]
        if opponent and len(seats[0]) == len(record.spec.agents):
            if len(seats[0]) != 2:
                raise BadInput(
                    f"All {len(seats[0])} agents share one policy, so there is nobody to oppose it."
                )
            seats = [(0,), (1,)]
        self._rng.bit_generator.state = np.random.default_rng(first_seed).bit_generator.state
        limit = record.config.eval.max_episode_steps
        return play_rounds(
            self._tables, (ours, opponent or ours), seats, episodes, limit, self._on_step, first_seed
        )

    def version(self, tensors: Tensors) -> Player:
        """It plays its best move. Good until the next call."""
        return self._version(tensors, 0, varied=False)

    def match_sides(self, ours: Tensors, theirs: Tensors) -> tuple[Player, Player]:
        """Both sample, or they would repeat one game; and alike, or less exploring would pass for skill."""
        orders = [name for name, array in ours.items() if "orders." in name and not array.ndim]
        alike = {name: np.array(min(ours[name], theirs[name])) for name in orders}
        return self._version(ours | alike, 0, varied=True), self._version(theirs | alike, 1, varied=True)

    def baseline(self, name: str) -> Player:
        if name == "random":
            return random_player(self._record.mapping, self._rng)
        table, about = self._tables.copies[0], self._record.spec.game
        if not (isinstance(table, OpenSpielEnv) and about) or about["unsearchable"]:
            why = f"{about['name']} {about['unsearchable']}" if about else "this is none"
            raise BadInput(f"{name[:40]} plays only OpenSpiel's games of perfect information, and {why}.")
        if name == "perfect":
            return PerfectPlayer(table.game, self._rng)
        if not (count := re.fullmatch(r"rollouts: *(\d[\d_]{0,9})", name)) or not (
            2 <= (simulations := int(count[1].replace("_", ""))) <= MAX_ROLLOUTS
        ):
            raise BadInput(
                f"Write rollouts:N, with 2 to {MAX_ROLLOUTS:,} simulations, and not {name[:40]!r}."
            )
        return MctsPlayer(table.game, simulations, self._record.config.seed % 2**31, self._progress)

    @cached_property
    def _actor(self) -> Actor:
        return make_actor(self._record, self._rng, self._objects, long_lived=True)

    @property
    def _tables(self) -> MultiAgentBatch:
        assert isinstance(self._envs, MultiAgentBatch)
        return self._envs

    def _version(self, tensors: Tensors, side: int, *, varied: bool) -> Player:
        if (side, varied) not in self._versions:
            run = run_of(self._record, self._objects, long_lived=True)
            made = self._record.algorithm.make_contestant(run, self._tables, self._rng, varied=varied)
            self._versions[side, varied] = made
        self._versions[side, varied].load(tensors)
        return self._versions[side, varied]

    def _progress(self) -> None:
        self._tables.on_progress()
