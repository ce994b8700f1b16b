"""Running statistics of rewards: how large they and their returns are, and which of them are wild.

A wild reward is far larger than those that recur, as when a simulator blows up. It is clipped.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

Gather = Callable[[np.ndarray], np.ndarray]  # from this rank's array to those of all ranks

RECURRENCES = 3  # segments in which rewards of a size must have come, for that size to count as usual
WILD_RATIO = 100.0  # a reward is cut to this many times the largest usual size
# A usual size is forgotten after so many steps without it, and so many times its longest gap before.
QUIET_STEPS, QUIET_GAPS = 20_000, 20
MAX_HORIZON = 1e3  # steps, for a discount of 1


class RewardStatistics:
    """Tracks the sizes of rewards. One that keeps recurring is no longer wild, and is learned in full."""

    def __init__(self) -> None:
        self.moments = np.zeros(4)  # batches; then the recent means of reward, its square, and termination
        self.peaks = np.zeros(RECURRENCES)  # the largest sizes, falling
        self.extremes = np.zeros(2)  # the lowest and highest reward that was not wild, and 0
        self.gaps = np.zeros(2)  # steps since a reward near the largest, and the most that lay between two
        self.latest_square = 0.0  # the mean square of the last batch
        self._reported = 0.0

    @property
    def limit(self) -> float:
        """The size to which rewards are clipped. It is infinite while there is only one peak to judge by."""
        sizes = self.peaks[self.peaks > 0]
        return WILD_RATIO * float(sizes[-1]) if len(sizes) > 1 else math.inf

    @property
    def known(self) -> bool:
        """Whether any reward that counts has differed from 0."""
        return bool(self.moments[2])

    @property
    def informative(self) -> bool:
        """Whether one way to act may have paid better than another: rewards varied, or an episode ended."""
        _, mean, square, ends = self.moments
        return self.known and bool(ends or square - mean * mean > 1e-12 * square)

    def add(self, grids: Sequence[np.ndarray], steps: int, ends: int, gather: Gather = np.atleast_2d) -> bool:
        """Counts a batch. Each grid is one segment's rewards [T, B], with 0 where there is no step.

        Returns whether the scale from before this batch was valid, so that values learned in it are worth
        keeping.
        """
        found = gather(np.array([steps, *peaks_of(grids)]))
        was_valid = self.add_peaks(found[:, 1:].ravel(), int(found[:, 0].sum()))
        totals = gather(np.array([steps, ends, *self.totals(grids)]))
        steps, ends, total, squares = totals[:, :4].sum(axis=0)
        if steps:
            self.extremes[:] = min(self.extremes[0], *totals[:, 4]), max(self.extremes[1], *totals[:, 5])
            self.add_means(np.array([total, squares, ends]) / steps)
        return was_valid

    def add_peaks(self, peaks: np.ndarray, steps: int) -> bool:
        """Counts the sizes that `peaks_of` found in so many steps, and returns what `add` does."""
        largest, limit, newest = self.peaks[0], self.limit, peaks.max(initial=0)
        quiet, longest = self.gaps[0] + steps, self.gaps[1]
        if newest > WILD_RATIO * largest:
            self.gaps[:] = 0
        elif WILD_RATIO * newest >= largest:
            self.gaps[:] = 0, max(longest, quiet)
        elif newest and limit >= largest and quiet > max(QUIET_STEPS, QUIET_GAPS * longest):
            self.peaks[:] = self.gaps[:] = self.moments[:] = self.extremes[:] = 0  # such rewards have ceased
        else:
            self.gaps[0] = quiet
        self.peaks[:] = np.sort(np.concatenate([self.peaks, peaks]))[: -RECURRENCES - 1 : -1]
        if limit >= largest > self.limit:  # the very first reward proves to have been wild
            self.moments[:] = self.extremes[:] = 0
        elif steps and limit < self._reported <= self.limit:
            log.warning(
                "Rewards of about ±%g keep coming, so they are now learned from in full.", self.peaks[-1]
            )
        return self.known

    def totals(self, grids: Sequence[np.ndarray]) -> tuple[float, float, float, float]:
        """Returns the sum, the sum of squares, the lowest and the highest of rewards that are not wild."""
        rewards = np.concatenate([np.zeros(1), *(grid.ravel() for grid in grids)])
        if (wild := (np.abs(rewards) > self.limit) & np.isfinite(rewards)).any():
            self._report(float(max(rewards[wild], key=abs)))
            rewards = rewards[~wild]
        return rewards.sum(), rewards @ rewards, rewards.min(), rewards.max()

    def add_means(self, means: np.ndarray) -> None:
        """Takes one batch's means of reward, its square, and termination."""
        self.moments[0] += 1
        self.latest_square = float(means[1])
        self.moments[1:] += max(1 / self.moments[0], 0.005) * (means - self.moments[1:])

    def reward_size(self) -> float:
        """Returns the root mean square. Where rewards are sparse, it is kept within reach of the largest."""
        return max(math.sqrt(self.moments[2]), float(np.abs(self.extremes).max()) / 30)

    def missing_size(self) -> float:
        """Returns the size of the rare, large rewards that the last batch lacked, or 0 if it lacked none.

        Before any reward it is infinite. Advantages are then only the critic's noise, and following them
        would cost a policy the random play that is to find the first one.
        """
        return math.sqrt(max(self.moments[2] - 25 * self.latest_square, 0)) if self.known else math.inf

    def return_size(self, gamma: float) -> float:
        """Returns the typical size of a discounted return.

        It reads rewards alone. A size taken from value targets would feed a critic's errors back to it.
        """
        return min(max(math.hypot(*self._returns(gamma)), 1e-30), 1e30)

    def return_range(self, gamma: float, room: float = 1.0) -> np.ndarray:
        """Returns the lowest and highest return to expect, widened by `room` as far as rewards allow."""
        mean, deviation = self._returns(gamma)
        # An episode may have twice the mean number of steps still to go.
        likely = np.array([2 * min(mean, 0) - 3 * deviation, 2 * max(mean, 0) + 3 * deviation])
        sizes = room * np.maximum(np.abs(likely), np.abs(self.extremes))
        possible = np.abs(self.extremes) / max(1 - gamma, 1 / MAX_HORIZON)
        bounds: np.ndarray = np.minimum(sizes, possible) * [-1, 1]
        return bounds

    def arrays(self) -> Tensors:
        """Returns the live arrays, by their stored names."""
        return {f"returns.{name}": getattr(self, name) for name in ("moments", "peaks", "extremes", "gaps")}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self.arrays().items():
            array[...] = arrays.get(name, 0)

    def _returns(self, gamma: float) -> tuple[float, float]:
        """Returns the mean and deviation of recent returns, as if rewards and ends were independent."""
        _, mean, square, ends = self.moments.tolist()
        variance = max(square - mean**2, 0) / max(1 - gamma**2 * (1 - ends), 1 / MAX_HORIZON)
        return mean / max(1 - gamma * (1 - ends), 1 / MAX_HORIZON), math.sqrt(variance)

    def _report(self, reward: float) -> None:
        if abs(reward) > 10 * max(self.limit, self._reported):
            self._reported = abs(reward)
            log.warning(
                "The environment gave a wild value: a reward of %g, where others reach %g. "
                "It is learned from as %g, unless rewards of its size come twice more.",
                reward, self.limit / WILD_RATIO, math.copysign(self.limit, reward),
            )  # fmt: skip


def peaks_of(grids: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the largest reward sizes. A segment gives its largest once, and its median up to twice.

    So a burst of wild rewards in one segment, or one that all agents share, has still come only once.
    """
    peaks = [0.0] * RECURRENCES
    for grid in grids:
        sizes = np.sort(np.abs(grid).max(axis=1, initial=0))
        if len(sizes := sizes[sizes > 0]):
            peaks += [sizes[-1], *[sizes[(len(sizes) - 1) // 2]] * (min(len(sizes), RECURRENCES) - 1)]
    return np.sort(np.array(peaks, np.float64))[-RECURRENCES:]


def reward_grids(segments: Sequence[Tensors], limit: float | None) -> tuple[list[np.ndarray], int, int]:
    """Returns what `RewardStatistics.add` takes: rewards clipped to ± `limit`, steps, and terminations."""
    grids = [
        np.where(s["valid"], s["reward"].clip(-limit, limit) if limit else s["reward"], 0) for s in segments
    ]
    steps = sum(int(np.count_nonzero(s["valid"])) for s in segments)
    return grids, steps, sum(int(np.count_nonzero(s["terminated"] & s["valid"])) for s in segments)
