"""Running statistics of rewards: how large they and their returns are, and which of them are wild."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

Gather = Callable[[np.ndarray], np.ndarray]  # from this rank's array to those of all ranks

RECURRENCES = 3  # segments in which rewards of a size must have come, for that size to be believed
WILD_RATIO = 100.0  # a reward is cut to this many times the largest size that is believed
# A believed size is forgotten after so many steps without it, and so many times its longest gap before.
QUIET_STEPS, QUIET_GAPS = 20_000, 20
MAX_HORIZON = 1e3  # steps, for a discount of 1


class RewardStatistics:
    """A reward is wild only until it recurs. Then it is learned in full, for as long as it keeps coming."""

    def __init__(self) -> None:
        self.moments = np.zeros(4)  # batches; then the recent means of reward, its square, and termination
        self.peaks = np.zeros(RECURRENCES)  # the largest sizes, falling
        self.extremes = np.zeros(2)  # the lowest and highest reward that was not wild, and 0
        self.gaps = np.zeros(2)  # steps since a reward near the largest, and the most that lay between two
        self.latest_square = 0.0  # the mean of the last batch
        self._reported = 0.0

    @property
    def limit(self) -> float:
        """Rewards are learned from cut to ± this. One size alone has nothing to be judged against."""
        sizes = self.peaks[self.peaks > 0]
        return WILD_RATIO * float(sizes[-1]) if len(sizes) > 1 else math.inf

    @property
    def known(self) -> bool:
        """Whether any reward that counts has differed from 0."""
        return bool(self.moments[2])

    def add(
        self, tables: Sequence[np.ndarray], steps: int, ends: int, gather: Gather = np.atleast_2d
    ) -> bool:
        """Counts a batch. A table is one segment's rewards [T, B], with 0 where there is no step.

        Returns whether the scale that the statistics gave before this batch meant anything.
        """
        found = gather(np.array([steps, *peaks_of(tables)]))
        meant = self.add_peaks(found[:, 1:].ravel(), int(found[:, 0].sum()))
        totals = gather(np.array([steps, ends, *self.totals(tables)]))
        steps, ends, total, squares = totals[:, :4].sum(axis=0)
        if steps:
            self.extremes[:] = min(self.extremes[0], *totals[:, 4]), max(self.extremes[1], *totals[:, 5])
            self.add_means(np.array([total, squares, ends]) / steps)
        return meant

    def add_peaks(self, peaks: np.ndarray, steps: int) -> bool:
        """Takes the sizes from `peaks_of` of so many steps, and returns what `add` does."""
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

    def totals(self, tables: Sequence[np.ndarray]) -> tuple[float, float, float, float]:
        """The sum of the rewards that are not wild, the sum of their squares, their lowest and highest."""
        rewards = np.concatenate([np.zeros(1), *(table.ravel() for table in tables)])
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
        """The root mean square. Where rewards are sparse, it is kept within reach of the largest."""
        return max(math.sqrt(self.moments[2]), float(np.abs(self.extremes).max()) / 30)

    def missing_size(self) -> float:
        """The size of the rare, large rewards that the last batch lacked; 0 if it was like the others.

        Before any reward it is infinite. Advantages are then only the critic's noise, and following them
        would cost a policy the random play that is to find the first one.
        """
        return math.sqrt(max(self.moments[2] - 25 * self.latest_square, 0)) if self.known else math.inf

    def return_size(self, gamma: float) -> float:
        """It reads rewards alone. A size taken from value targets would feed a critic's errors back to it."""
        return min(max(math.hypot(*self._returns(gamma)), 1e-30), 1e30)

    def return_range(self, gamma: float, room: float = 1.0) -> np.ndarray:
        """The lowest and highest discounted return to expect, times `room` where that is possible at all."""
        mean, deviation = self._returns(gamma)
        # An episode may have twice the mean number of steps still to go.
        likely = np.array([2 * min(mean, 0) - 3 * deviation, 2 * max(mean, 0) + 3 * deviation])
        sizes = room * np.maximum(np.abs(likely), np.abs(self.extremes))
        possible = np.abs(self.extremes) / max(1 - gamma, 1 / MAX_HORIZON)
        bounds: np.ndarray = np.minimum(sizes, possible) * [-1, 1]
        return bounds

    def arrays(self) -> Tensors:
        """The live arrays, by name."""
        return {f"returns.{name}": getattr(self, name) for name in ("moments", "peaks", "extremes", "gaps")}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self.arrays().items():
            array[...] = arrays.get(name, 0)

    def _returns(self, gamma: float) -> tuple[float, float]:
        """The mean and deviation of recent discounted returns, as if rewards and ends were independent."""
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


def peaks_of(tables: Sequence[np.ndarray]) -> np.ndarray:
    """The largest sizes that segments vouch for: each for its largest once, and for its median twice.

    So a burst of wild rewards in one segment, or one that all agents share, has still come only once.
    """
    peaks = [0.0] * RECURRENCES
    for table in tables:
        sizes = np.sort(np.abs(table).max(axis=1, initial=0))
        if len(sizes := sizes[sizes > 0]):
            peaks += [sizes[-1], *[sizes[(len(sizes) - 1) // 2]] * (min(len(sizes), RECURRENCES) - 1)]
    return np.sort(np.array(peaks, np.float64))[-RECURRENCES:]


def reward_grids(segments: Sequence[Tensors], limit: float | None) -> tuple[list[np.ndarray], int, int]:
    """What `RewardStatistics.add` takes, of trajectories whose rewards are cut to ± `limit`."""
    tables = [
        np.where(s["valid"], s["reward"].clip(-limit, limit) if limit else s["reward"], 0) for s in segments
    ]
    steps = sum(int(np.count_nonzero(s["valid"])) for s in segments)
    return tables, steps, sum(int(np.count_nonzero(s["terminated"] & s["valid"])) for s in segments)
