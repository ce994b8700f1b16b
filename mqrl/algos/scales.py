"""Running statistics that keep a network's inputs and values near unit size."""

import math
from collections.abc import Sequence

import numpy as np

from mqrl.acting.plan import Plan
from mqrl.algos.gpu.upload import upload
from mqrl.algos.team import ALONE, Team
from mqrl.nets.inputs import Inputs
from mqrl.wire.tensors import Tensors


class Normalizer:
    """The mean and variance of every observation consumed, merged a batch at a time (Chan et al. 1979)."""

    def __init__(self, size: int) -> None:
        self.count = np.zeros((), np.float64)
        self.mean = np.zeros(size, np.float64)
        self.variance = np.ones(size, np.float64)

    def add(self, samples: np.ndarray, team: Team = ALONE) -> None:
        """[N, size]"""
        samples = samples.astype(np.float64)
        count = max(len(samples), 1)
        mean = np.einsum("ij->j", samples) / count  # several times faster than mean() on narrow arrays
        samples -= mean
        variance = np.einsum("ij,ij->j", samples, samples) / count
        for moments in team.gather(np.concatenate([[len(samples)], mean, variance])):
            if moments[0]:
                self.merge(moments[0], *moments[1:].reshape(2, -1))

    def merge(self, count: float, mean: np.ndarray, variance: np.ndarray) -> None:
        share, shift = count / (self.count + count), mean - self.mean
        self.variance += share * (variance - self.variance + (1 - share) * shift**2)
        self.mean += share * shift
        self.count += count

    def arrays(self) -> Tensors:
        """The live arrays, by name."""
        return {f"normalizer.{name}": array for name, array in vars(self).items()}

    def load(self, arrays: Tensors) -> None:
        for name, array in self.arrays().items():
            array[...] = arrays[name]

    @property
    def scale(self) -> np.ndarray:
        """1 / deviation. The floor keeps float32's rounding of a constant feature from becoming a signal."""
        floor = np.maximum(1e-6 * np.abs(self.mean), 1e-8)
        scale: np.ndarray = 1 / np.maximum(np.sqrt(np.maximum(self.variance, 0)), floor)
        return scale


class ReturnScale:
    """The size of recent discounted returns, as if rewards and terminations were independent.

    It reads rewards alone. A scale taken from value targets would feed the critic's errors back to it.
    """

    def __init__(self) -> None:
        self.moments = np.zeros(4, np.float64)  # batches; then the means of reward, its square, termination

    def add(self, means: np.ndarray) -> None:
        """One batch's, from `reward_means`."""
        self.moments[0] += 1
        self.moments[1:] += max(1 / self.moments[0], 0.005) * (means - self.moments[1:])

    def at(self, gamma: float) -> float | None:
        """None while every reward has been 0."""
        _, mean, square, ends = self.moments.tolist()
        drift = mean / max(1 - gamma * (1 - ends), 1e-3)
        spread = max(square - mean**2, 0) / max(1 - gamma**2 * (1 - ends), 1e-3)
        return min(max(math.sqrt(drift**2 + spread), 1e-8), 1e30) if square else None


def reward_means(segments: Sequence[Tensors], limit: float | None, team: Team = ALONE) -> np.ndarray:
    """Of the reward, cut to the limit, of its square, and of termination."""
    reward = valid_steps(segments, "reward").ravel().astype(np.float64)
    reward = reward.clip(-limit, limit) if limit else reward
    ends = np.count_nonzero(valid_steps(segments, "terminated"))
    sums = team.gather(np.array([len(reward), reward.sum(), reward @ reward, ends])).sum(0)
    means: np.ndarray = sums[1:] / sums[0]
    return means


def normalize_inputs(
    normalizer: Normalizer, inputs: Inputs, segments: Sequence[Tensors], team: Team = ALONE
) -> None:
    """Counts the segments' observations, and hands the network the new statistics."""
    if _normalizes(inputs):
        normalizer.add(_features(inputs.plan, segments), team)
        _hand_over(normalizer, inputs)


def count_inputs(normalizer: Normalizer, inputs: Inputs, leaves: Sequence[np.ndarray]) -> None:
    """The same for observations [N, ...] a leaf."""
    if _normalizes(inputs) and (count := len(leaves[0])):
        normalizer.add(np.concatenate([leaves[n].reshape(count, -1) for n in inputs.plan.vectors], axis=1))
        _hand_over(normalizer, inputs)


def merge_inputs(normalizer: Normalizer, inputs: Inputs, digests: Sequence[Tensors]) -> None:
    """The same for segments that have only the mean and variance of their `observations`."""
    if _normalizes(inputs):
        for digest in digests:
            normalizer.merge(int(digest["steps"]), *digest["observations"])
        _hand_over(normalizer, inputs)


def input_moments(plan: Plan, segments: Sequence[Tensors]) -> np.ndarray:
    """[2, features], for `merge_inputs`."""
    own = Normalizer(plan.vector_size)
    own.add(_features(plan, segments))
    return np.stack([own.mean, np.maximum(own.variance, 0)])


def valid_steps(segments: Sequence[Tensors], name: str) -> np.ndarray:
    """[steps, size]: one array of the segments, without resets."""
    pieces = [(s[name][: len(s["valid"])].reshape(s["valid"].size, -1), s["valid"].ravel()) for s in segments]
    return np.concatenate([values.compress(valid, 0) for values, valid in pieces])


def _features(plan: Plan, segments: Sequence[Tensors]) -> np.ndarray:
    leaves = [valid_steps(segments, f"obs.{n}") for n in plan.vectors if segments]
    return np.concatenate(leaves, axis=1) if leaves else np.zeros((0, plan.vector_size))


def _normalizes(inputs: Inputs) -> bool:
    return bool(inputs.plan.vectors) and inputs.plan.settings.normalize_obs


def _hand_over(normalizer: Normalizer, inputs: Inputs) -> None:
    mean, scale = upload([normalizer.mean, normalizer.scale], inputs.mean.device)
    inputs.mean.copy_(mean)
    inputs.scale.copy_(scale)
