"""Scores versions on fixed seeds: alone, against each other, or against baselines such as random play."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.evaluation import FIRST_SEED, Score, play, play_paced
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.openspiel import OpenSpielEnv
from mqrl.envs.processes import ProcessCopies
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
    """Returns whether `--against` names a built-in opponent rather than a version."""
    return name.partition(":")[0] in ("random", "perfect", "rollouts")


class Scorer:
    """Plays the versions of one run in one batch of environments.

    `on_step` is called before each step, and may raise to give up. Given `objects`, the actors use the ONNX
    graphs that the run's collectors use.
    """

    def __init__(
        self,
        record: Record,
        envs: EnvBatch | MultiAgentBatch,
        on_step: Callable[[], None],
        objects: RunStore | None = None,
    ) -> None:
        self._record, self._envs, self._on_step, self._objects = record, envs, on_step, objects
        self._rng = np.random.default_rng(record.config.seed)
        self._max_steps = record.config.eval.max_episode_steps
        self._players: dict[tuple[int, bool], VersionPlayer] = {}

    def score(
        self, tensors: Tensors, episodes: int, first_seed: int = FIRST_SEED, *, sample: bool = False
    ) -> Score:
        """Plays a version with its best actions, or with a `sample` of them that follows from the seed.

        With several agents, a return is the mean over those that learn. In self-play they face random play.
        """
        envs = self._envs
        if isinstance(envs, MultiAgentBatch):
            opponent = self.baseline("random") if self._record.config.selfplay.enabled else None
            rounds = self.rounds(self.version(tensors, sample=sample), opponent, episodes, None, first_seed)
            return score_of([*chain(*rounds)], envs.info.metrics)
        self._seed(first_seed)
        self._actor.load(_past_warm_up(tensors))
        how = self._actor, episodes, self._max_steps, self._on_step, first_seed, sample
        return play_paced(envs, *how) if isinstance(envs, ProcessCopies) else play(envs, *how)

    def rounds(
        self,
        ours: Player,
        opponent: Player | None,
        episodes: int,
        policy: str | None = None,
        first_seed: int = FIRST_SEED,
    ) -> Iterator[list[MatchResult]]:
        """Plays episodes of several agents, and yields the results of one episode in each copy at a time.

        The opponent plays the agents that are not `policy`'s. If two agents share that policy, sides
        alternate.
        """
        record = self._record
        if policy is None and opponent is None:
            our_agents = [tuple(agent for e in record.mapping.values() if not e.frozen for agent in e.agents)]
        else:
            our_agents = [record.policy(policy).agents]
        if opponent and len(our_agents[0]) == len(record.spec.agents):
            if (count := len(our_agents[0])) != 2:
                raise BadInput(f"All {count} agents share one policy, so there is nobody to oppose it.")
            our_agents = [(0,), (1,)]
        self._seed(first_seed)
        sides = ours, opponent or ours
        return play_rounds(
            self._games, sides, our_agents, episodes, self._max_steps, self._on_step, first_seed
        )

    def version(self, tensors: Tensors, *, sample: bool = False) -> Player:
        """Returns a player that makes this version's best moves, or a `sample`. The next call reuses it."""
        return self._player(_past_warm_up(tensors), 0, varied=sample)

    def match_sides(self, ours: Tensors, theirs: Tensors) -> tuple[Player, Player]:
        """Returns players for a match between two versions.

        Both sample their moves, or they would repeat one game. Both get the lower of each exploration value,
        or exploring less would pass for skill.
        """
        exploration = [name for name, array in ours.items() if "orders." in name and not array.ndim]
        alike = {name: np.array(min(ours[name], theirs[name])) for name in exploration}
        return self._player(ours | alike, 0, varied=True), self._player(theirs | alike, 1, varied=True)

    def baseline(self, name: str) -> Player:
        """Returns the built-in opponent of that name: `random`, `perfect` or `rollouts:N`."""
        if name == "random":
            return random_player(self._record.mapping, self._rng)
        env, about = self._games.copies[0], self._record.spec.game
        if not (isinstance(env, OpenSpielEnv) and about) or about["unsearchable"]:
            why = f"{about['name']} {about['unsearchable']}" if about else "this is none"
            raise BadInput(f"{name[:40]} plays only OpenSpiel's games of perfect information, and {why}.")
        if name == "perfect":
            return PerfectPlayer(env.game, self._rng)
        if not (count := re.fullmatch(r"rollouts: *(\d[\d_]{0,9})", name)) or not (
            2 <= (simulations := int(count[1].replace("_", ""))) <= MAX_ROLLOUTS
        ):
            raise BadInput(
                f"Write rollouts:N, with 2 to {MAX_ROLLOUTS:,} simulations, and not {name[:40]!r}."
            )
        seed = self._record.config.seed % 2**31
        return MctsPlayer(env.game, simulations, seed, lambda: self._games.on_progress())

    @cached_property
    def _actor(self) -> Actor:
        return make_actor(self._record, self._rng, self._objects, long_lived=True)

    @property
    def _games(self) -> MultiAgentBatch:
        assert isinstance(self._envs, MultiAgentBatch)
        return self._envs

    def _seed(self, seed: int) -> None:
        """Seeds the generator that all its players share."""
        self._rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state

    def _player(self, tensors: Tensors, side: int, *, varied: bool) -> Player:
        if (side, varied) not in self._players:
            run = run_of(self._record, self._objects, long_lived=True)
            made = self._record.algorithm.make_contestant(run, self._games, self._rng, varied=varied)
            self._players[side, varied] = made
        self._players[side, varied].load(tensors)
        return self._players[side, varied]


def _past_warm_up(tensors: Tensors) -> Tensors:
    """Returns a version whose sampled actions are its policy's, not the random ones that fill a replay."""
    flags = ("orders.warming_up", "orders.holding")
    return tensors | {name: np.zeros_like(array) for name, array in tensors.items() if name.endswith(flags)}
