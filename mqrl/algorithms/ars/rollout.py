"""The collecting half of `ars`: plays both signs of some directions, each in an environment of its own.

A version has `orders.seed`, and direction n of its generation has that seed plus n. So a version still fits
when a resume changes the number of directions.
"""

import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mqrl.acting.actor import Actor, Decision, Leaves, Mask
from mqrl.acting.forward import NumpyForward
from mqrl.acting.input_statistics import InputStatistics, Normalizer
from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.rollout import SEEDS_BELOW
from mqrl.envs.batch import EnvBatch
from mqrl.envs.metrics import Tally, add_step
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

SUMMARY_ROWS = 4096
LARGEST = 1e38  # of a feature or reward; the learner would refuse totals of larger ones, whoever sent them


def searched(names: Iterable[str]) -> list[str]:
    """Returns the names of the tensors that a direction moves, in the order in which it lists them."""
    return sorted(name for name in names if name.startswith(("encoder.", "policy.")))


def direction(seed: int, size: int) -> np.ndarray:
    """Returns the random direction with this seed, which is the same on every host."""
    # NumPy promises this older generator's stream for ever, so hosts with other versions agree on it.
    return np.random.RandomState(seed).standard_normal(size).astype(np.float32)


class GreedyActor(Actor):
    """Always takes the best action, since `ars` explores with its weights."""

    def act(self, obs: Leaves, mask: Mask, state: np.ndarray, *, deterministic: bool = False) -> Decision:
        return super().act(obs, mask, state, deterministic=True)


class PerturbationRollout:
    """A `Sampler` that scores a share of a generation's directions. Each sign of a direction is one trial."""

    def __init__(
        self, envs: EnvBatch, net_spec: NetworkSpec, settings: Any, rng: np.random.Generator
    ) -> None:
        self.episodes = 0
        self.failure: Exception | None = None
        self._envs, self._net_spec, self._settings = envs, net_spec, settings
        self._actor = GreedyActor(net_spec, _ManyNetworks(net_spec), rng)
        self._at_once = settings.at_once(envs.count)
        self._warned: set[str] = set()
        self._statistics = InputStatistics(net_spec)
        self._false_starts = 0
        envs.reset(0)

    def load(self, acting: Tensors) -> None:
        self._acting = acting
        self._statistics.load(self._statistics.arrays() | acting)  # versions of 0.1.0 have them elsewhere

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        self._first = rank * self._at_once  # its first among the generation's directions

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        """Returns the scores of the whole share, or None if it was cut short.

        The result depends on the version alone, so whoever plays a share sends the same.
        """
        seed = int(self._acting["orders.seed"])
        trials = [(seed + self._first + n, sign) for n in range(self._at_once) for sign in (1, -1)]
        env_seed = (seed + 2 * self._first + self._false_starts) % SEEDS_BELOW
        count, seen, results = self._envs.count, _ObservationMoments(self._net_spec, self._statistics), []
        tallies: list[Tally] = [{} for _ in trials]
        for first in range(0, len(trials), count):  # twice, if there is only one environment
            part = slice(first, first + count)
            if (played := self._play(trials[part], tallies[part], env_seed, seen, should_end)) is None:
                return None
            results.append(played)
        scores, returns, lengths, ended = np.concatenate(results, axis=1)
        # With no step there is no segment, and the same seed would start as badly again.
        self._false_starts = 0 if lengths.any() else self._false_starts + count
        if self._false_starts:
            return None
        if self.failure and count == 1:
            scores[:] = scores[0]  # only one sign was cut short, so the two cannot be compared
        self.episodes += int(ended.sum())
        metrics = self._envs.info.metrics
        return {
            "observations": seen.moments(),
            "scores": scores.reshape(-1, 2),
            "steps": np.array(lengths.sum(), np.int64),
            "episodes": np.stack([returns, lengths], axis=1)[ended > 0],
            "info": self._envs.info.take(),
            **metrics.encode(map(metrics.of, itertools.compress(tallies, ended))),
        }

    def _play(
        self,
        trials: list[tuple[int, int]],
        tallies: list[Tally],
        seed: int,
        seen: "_ObservationMoments",
        should_end: Callable[[], bool],
    ) -> np.ndarray | None:
        """Plays one episode for each trial. Returns [4, trials]: score, return, length and whether it ended.

        The score is what the learner learns from. An error in the environment only cuts the trials short,
        since giving the share up would hand the same error to the next collector.
        """
        envs, s, limit = self._envs, self._settings, self._settings.clip_rewards or np.inf
        totals = np.zeros((4, envs.count))
        if self.failure:
            return totals[:, : len(trials)]
        self._actor.load(self._perturbed(trials))
        obs, mask = envs.reset(seed)
        state, playing = self._actor.blank_state(envs.count), np.arange(envs.count) < len(trials)
        for clock in range(s.max_episode_steps):
            if should_end():
                return None
            for n in self._net_spec.vectors:
                playing &= self._finite(obs[n].reshape(envs.count, -1), playing, "an observation")
            if not playing.any():
                break
            before = [leaf[playing] for leaf in obs]  # the step overwrites them
            try:
                step = envs.step(self._actor.act(obs, mask, state).action)
            except Exception as error:
                self.failure = error
                break
            seen.add(before)
            for copy, numbers in step.info.items():
                if playing[copy]:
                    add_step(tallies[copy], numbers)
            reward = np.where(
                playing & self._finite(step.reward[:, None], playing, "a reward"), step.reward, 0
            )
            over = step.terminated | step.truncated | (clock + 1 == s.max_episode_steps)
            totals += (s.gamma**clock * reward.clip(-limit, limit), reward, playing, playing & over)
            obs, mask, playing = step.obs, step.mask, playing & ~over
        return totals[:, : len(trials)]

    def _finite(self, values: np.ndarray, playing: np.ndarray, what: str) -> np.ndarray:
        """Returns which rows are usable, and warns once if one that is still playing is not."""
        finite: np.ndarray = (np.abs(values) < LARGEST).all(axis=1)
        if what not in self._warned and not finite[playing].all():
            self._warned.add(what)
            log.warning("The environment gave %s that is NaN or past 1e38. Its trial leaves it out.", what)
        return finite

    def _perturbed(self, trials: list[tuple[int, int]]) -> Tensors:
        """Returns the version's tensors, with the searched ones moved for each trial, as [copies, ...]."""
        acting, names = self._acting, searched(self._acting)
        sizes = [acting[name].size for name in names]
        directions = {seed: direction(seed, sum(sizes)) for seed in dict(trials)}
        moves = np.zeros((self._envs.count, sum(sizes)), np.float32)
        moves[: len(trials)] = [sign * acting["orders.deviation"] * directions[seed] for seed, sign in trials]
        parts = zip(names, np.split(moves, np.cumsum(sizes)[:-1], axis=1), strict=True)
        return acting | {name: acting[name] + part.reshape(-1, *acting[name].shape) for name, part in parts}


class _ManyNetworks(NumpyForward):
    """An MLP that has its own weights for each row of the batch."""

    def load(self, acting: Tensors) -> None:
        layers = [*(f"encoder.mlp.{2 * n}" for n in range(len(self._net_spec.settings.hidden))), "policy"]
        self._mean, self._scale = acting["inputs.mean"], acting["inputs.scale"]
        self._layers = [(acting[f"{name}.weight"], acting[f"{name}.bias"]) for name in layers]

    def __call__(self, obs: Leaves, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self._features(obs, len(state))
        for n, (weight, bias) in enumerate(self._layers):
            x = (weight @ (self._activate(x) if n else x)[..., None])[..., 0] + bias
        return x, state


class _ObservationMoments:
    """The mean and variance of a share's observations, winsorised by the version's statistics."""

    def __init__(self, net_spec: NetworkSpec, statistics: InputStatistics) -> None:
        self._statistics, self._total = statistics, Normalizer(net_spec.vector_size)
        self._waiting: list[list[np.ndarray]] = []
        self._rows = 0

    def add(self, leaves: list[np.ndarray]) -> None:
        self._waiting.append(leaves)
        self._rows += len(leaves[0])
        if self._rows >= SUMMARY_ROWS:
            self.moments()

    def moments(self) -> np.ndarray:
        if self._rows:
            leaves = {n: np.concatenate([step[n] for step in self._waiting]) for n in self._statistics.needed}
            self._total.merge(self._rows, *self._statistics.summarize(leaves)["observations"])
            self._waiting, self._rows = [], 0
        return np.stack([self._total.mean, self._total.variance])
