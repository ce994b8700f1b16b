"""What the autoscaler sees of a run each second, and what a stretch of such readings amounts to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression

SETTLE_S = 5.0  # the learner's figure for its own waiting looks back this far
SHORTEST_S = 6.0
LONGEST_S = 600.0


@dataclass(frozen=True)
class Reading:
    at_s: float
    halted: str | None = None  # why the learner takes no steps at all, as the start of a sentence
    collectors: int = 0  # that have started; a blocked one too, since it fills a place in the count
    rate: float = 0.0  # their mean steps a second while they collect
    waiting: float = 0.0  # the share of that rate which they lose by waiting for credit
    starving: float = 0.0  # the share of its time that the learner waits for steps
    fed: bool = False  # a whole batch awaits the learner, or is in its hands
    updates: int = 0
    segments: int = 0  # pushed so far
    produced: int = 0  # their steps
    wasted: int = 0  # those that were dropped, quarantined or lost
    credit_steps: int = 0  # how many may be queued or promised at once
    shares: int = 0  # of a generation of `ars`, which limit that in place of steps
    room: int | None = None  # the collectors that the hosts would hold; None if they are not known


@dataclass(frozen=True)
class Measure:
    collectors: float
    rate: float
    waiting: float
    starving: float
    steps_per_s: float  # that the learner can use
    credits: int  # the collectors that may be at work at once
    credits_from: str  # the settings that decide that

    @property
    def busy(self) -> float:
        return max(1 - self.starving, 0.01)

    @property
    def needed(self) -> float:
        """The collectors that would just keep the learner busy, if none of them had to wait."""
        return self.collectors * (1 - self.waiting) / self.busy


def measure(readings: Sequence[Reading]) -> Measure | None:
    """None until they span enough segments and updates that it matters little where those fell."""
    first, last = readings[0], readings[-1]
    seconds, rated = last.at_s - first.at_s, [reading for reading in readings if reading.rate]
    if seconds < SHORTEST_S or not rated or not last.segments:
        return None
    before = first if last.segments > first.segments and last.produced > first.produced else Reading(0)
    segment_steps = max((last.produced - before.produced) / (last.segments - before.segments), 1)
    rate = fmean(reading.rate for reading in rated)
    # A learner that only waits says enough without an update, which a slow simulator may be hours from.
    # During an update it reports nothing, so its last figure holds only while it has no batch.
    only_waits = all(reading.starving > 0.9 and not reading.fed for reading in readings[-3:])
    enough_updates = last.updates >= first.updates + 2 or only_waits
    if seconds < LONGEST_S and not (enough_updates and seconds >= 3 * segment_steps / rate):
        return None
    settled = [r for r in readings if r.at_s >= first.at_s + SETTLE_S and r.updates >= first.updates + 2]
    # A fitted line, since collectors that started together push together.
    slope, _ = linear_regression([r.at_s for r in readings], [r.produced - r.wasted for r in readings])
    return Measure(
        collectors=fmean(reading.collectors for reading in readings),
        rate=rate,
        waiting=fmean(reading.waiting for reading in rated),
        starving=fmean([r.starving for r in settled] or [0.0 if last.fed else last.starving]),
        steps_per_s=max(slope, 0.0),
        credits=last.shares or max(math.ceil(last.credit_steps / segment_steps - 0.1), 1),
        credits_from="algo.directions and collector.envs"
        if last.shares
        else "staleness.max_lag and algo.batch_steps",
    )
