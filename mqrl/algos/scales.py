"""Running statistics that keep a network's inputs and values near unit size."""

import math
from collections.abc import Sequence

import numpy as np
import torch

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

    def add(self, reward: np.ndarray, terminated: np.ndarray, team: Team = ALONE) -> None:
        reward = reward.astype(np.float64)
        self.moments[0] += 1
        own = np.array([len(reward), reward.sum(), reward @ reward, np.count_nonzero(terminated)])
        sums = team.gather(own).sum(0)
        batch = sums[1:] / sums[0]
        self.moments[1:] += max(1 / self.moments[0], 0.005) * (batch - self.moments[1:])

    def at(self, gamma: float) -> float | None:
        """None while every reward has been 0."""
        _, mean, square, ends = self.moments.tolist()
        drift = mean / max(1 - gamma * (1 - ends), 1e-3)
        spread = max(square - mean**2, 0) / max(1 - gamma**2 * (1 - ends), 1e-3)
        return min(max(math.sqrt(drift**2 + spread), 1e-8), 1e30) if square else None


def normalize_inputs(
    normalizer: Normalizer, inputs: Inputs, segments: Sequence[Tensors], team: Team = ALONE
) -> None:
    """Counts the segments' observations, and hands the network the new statistics."""
    plan = inputs.plan
    if plan.vectors and plan.settings.normalize_obs:
        leaves = [valid_steps(segments, f"obs.{n}") for n in plan.vectors if segments]
        normalizer.add(np.concatenate(leaves, axis=1) if leaves else np.zeros((0, plan.vector_size)), team)
        inputs.mean.copy_(torch.from_numpy(normalizer.mean))
        inputs.scale.copy_(torch.from_numpy(normalizer.scale))


def valid_steps(segments: Sequence[Tensors], name: str) -> np.ndarray:
    """[steps, size]: one array of the segments, without resets."""
    pieces = [(s[name][: len(s["valid"])].reshape(s["valid"].size, -1), s["valid"].ravel()) for s in segments]
    return np.concatenate([values.compress(valid, 0) for values, valid in pieces])
