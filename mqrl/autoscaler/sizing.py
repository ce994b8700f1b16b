"""Turns readings of a run into the number of collectors that it can use. It has no clock, Redis or store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression

SETTLE_S = 5.0  # the learner's figure for its own waiting looks back this far
SHORTEST_S = 6.0
LONGEST_S = 600.0
STEADY = 0.35  # by so much of their mean may the two halves of a measure differ
PATIENCE = 5  # if they differ by more, it goes on for up to so many times as long

MAX_STARVING = 0.1  # the share of its time that a learner may starve
HEADROOM = 1.15
GROW_ABOVE, SHRINK_BELOW = 1.1, 0.8  # what is wanted, over what there is; in between nothing changes
SMALLEST_STEP, CAUTIOUS_STEP, LARGEST_STEP = 1.25, 1.5, 3.0
STARTED = 0.9  # the share of the count that must have started, so that a straggler holds nothing up
WORTHWHILE = 0.4  # the share of its expected gain that a growth must bring

HALTED_S = 15.0  # long enough for a learner to restart
SURPLUS_S, LONGEST_SURPLUS_S = 20.0, 600.0  # how long collectors are left spare before they go
RETRY_S, LONGEST_RETRY_S = 120.0, 3600.0  # before a growth that failed is tried again
START_TIMEOUT_S = 600.0  # a cloud can take minutes over a new machine


@dataclass(frozen=True)
class Limits:
    """The range of the count, and the copies that each collector brings."""

    min: int
    max: int
    why: str  # the setting behind `max`, as a clause
    copies: int = 1


@dataclass(frozen=True)
class Reading:
    """What the autoscaler sees of a run at one moment."""

    at_s: float
    halted: str | None = None  # why the learner takes no steps at all, as the start of a sentence
    collectors: float = 0  # that have started, each by the share of its copies that live; a blocked one too
    rate: float = 0.0  # their mean steps a second while they collect
    waiting: float = 0.0  # the share of that rate which they lose by waiting for credit
    starving: float = 0.0  # the share of its time that the learner waits for steps
    fed: bool = False  # a whole batch awaits the learner, or is in its hands
    updates: int = 0
    segments: int = 0  # pushed so far
    produced: int = 0  # their steps
    wasted: int = 0  # those that were dropped, quarantined or lost
    credit_steps: int = 0  # how many may be queued or promised at once
    useful: int = 0  # the collectors that get credit at once, when their segments are as short as can be
    shares: int = 0  # the tasks of a batch, if it is a fixed set; they then limit the work, not steps
    capacity: int | None = None  # the collectors that the hosts would hold; None if they are not known


@dataclass(frozen=True)
class Measure:
    """The averages over a stretch of readings."""

    collectors: float
    rate: float
    waiting: float
    starving: float
    steps_per_s: float  # the steps that the learner can use
    credits: int  # the collectors that may be at work at once
    credits_from: str  # the settings that decide that

    @property
    def busy(self) -> float:
        """The share of its time that the learner works."""
        return max(1 - self.starving, 0.01)

    @property
    def needed(self) -> float:
        """The collectors that would just keep the learner busy, if none of them had to wait."""
        return self.collectors * (1 - self.waiting) / self.busy


def measure(readings: Sequence[Reading]) -> Measure | None:
    """Averages readings.

    Returns None until they span enough segments and updates that it matters little where those fell, and for
    longer if the simulator's pace is uneven.
    """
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
    if seconds < PATIENCE * max(SHORTEST_S, 3 * segment_steps / rate) and not _is_steady(readings):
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
        credits=last.shares or max(math.ceil(last.credit_steps / segment_steps - 0.1), last.useful, 1),
        credits_from="algo.directions and collector.envs"
        if last.shares
        else "staleness.max_lag and algo.batch_steps",
    )


def _is_steady(readings: Sequence[Reading]) -> bool:
    """Whether about as many steps came in the second half of the readings as in the first."""
    first, middle, last = readings[0], readings[len(readings) // 2], readings[-1]
    early, late = (
        (b.produced - a.produced) / max(b.at_s - a.at_s, 1e-3) for a, b in ((first, middle), (middle, last))
    )
    return abs(early - late) <= STEADY * (early + late) / 2


@dataclass(frozen=True)
class _Ceiling:
    """A count that growth may not pass for a while, because passing it did not help."""

    count: int
    until_s: float
    capacity: int | None  # when it was met
    why: str


class Sizer:
    """Chooses the count. Give it a reading about once a second, and then take `count` and `reason`."""

    def __init__(self, limits: Limits, count: int) -> None:
        self.limits = limits
        self.count = self._bounded(count)
        self.reason = "The autoscaler is still measuring the run."
        self._now = Reading(0.0)
        self._readings: list[Reading] = []
        self._halted_at: float | None = None
        self._starting = True  # collectors that were asked for have yet to come
        self._asked_at: float | None = None
        self._start_up_s = 0.0
        self._was_starved = True  # so a run that starts starved need not say so twice
        self._trial: tuple[int, Measure] | None = None  # the count and the measure before a growth
        self._ceiling: _Ceiling | None = None
        self._failures = 0  # growths in a row that brought too little
        self._surplus: tuple[float, int] | None = None  # since when, and the most that was wanted since
        self._surplus_s = SURPLUS_S
        self._shrunk_at = -math.inf

    def observe(self, now: Reading) -> None:
        """Takes one reading, and decides anew once there are enough for a measure."""
        self._now = now
        if now.halted:
            self._stand_still(now.halted)
            return
        if self._halted_at is not None:
            self._halted_at, self.reason = None, "The autoscaler is measuring the run afresh."
        if self._readings and now.segments < self._readings[-1].segments:  # Redis has lost its data
            self._readings.clear()
        if self._starting:
            self._await_collectors()
        self._readings.append(now)
        if measured := measure(self._readings):
            self._readings = [now]
            self._decide(measured)

    def _stand_still(self, why: str) -> None:
        """Forgets the measurements while the learner is halted, and shrinks the fleet if that lasts."""
        at_s = self._now.at_s
        self._halted_at = at_s if self._halted_at is None else self._halted_at
        self._readings, self._trial, self._surplus = [], None, None
        self._starting, self._asked_at, self._was_starved = True, None, True
        if at_s >= self._halted_at + HALTED_S or self.count == self.limits.min:
            self.count, self.reason = self.limits.min, f"{why}, so the fleet is at autoscale.min."
        else:
            self.reason = f"{why}, and the fleet shrinks if that lasts {HALTED_S:.0f} s."

    def _await_collectors(self) -> None:
        """Notes when the collectors asked for have started, or gives up on those that never do."""
        now, each = self._now, self.limits.copies
        started, of_all = (
            math.ceil(now.collectors),
            f"{now.collectors * each:.0f} of the {self.count * each} copies",
        )
        self._asked_at = now.at_s if self._asked_at is None else self._asked_at
        if now.collectors >= STARTED * self.count:
            self._start_up_s = max(now.at_s - self._asked_at, self._start_up_s / 2)
            self._starting, self._readings = False, []
        elif now.at_s >= self._asked_at + START_TIMEOUT_S and self.count > self._bounded(started):
            self._settle_for(started, f"only {of_all} started in {START_TIMEOUT_S / 60:.0f} minutes")
        elif not self._trial or now.at_s >= self._asked_at + 30:
            self.reason = f"Only {of_all} asked for have started."

    def _decide(self, measured: Measure) -> None:
        """Grows the fleet if the learner starved in two measures running, or shrinks one that is too big."""
        if self._trial and not self._starting and self._growth_failed(*self._trial, measured):
            return
        wanted = math.ceil(HEADROOM * measured.needed)
        starved = measured.starving > MAX_STARVING and HEADROOM * measured.needed > GROW_ABOVE * self._fleet(
            measured
        )
        lasting, self._was_starved = starved and self._was_starved, starved
        if (enough := self._bounded(min(wanted, measured.credits))) < SHRINK_BELOW * self.count:
            self._shrink(enough, measured)
            return
        self._surplus = None
        if self._starting:
            return
        if lasting:
            self._grow(wanted, measured)
        elif starved:
            self.reason = f"{_starves(measured)}, which may yet pass."
        else:
            self.reason = f"{_no_need(measured)}, so more collectors would only wait."

    def _grow(self, wanted: int, measured: Measure) -> None:
        """Raises the count towards `wanted`, within every limit, or says which limit stands in the way."""
        fleet, now, each = self._fleet(measured), self._now, self.limits.copies
        limits = [
            (self.limits.max, self.limits.why),
            (measured.credits, f"{measured.credits_from} keep only {measured.credits * each} copies at work"),
        ]
        if now.capacity is not None:
            limits.append((now.capacity, "the hosts have no cores or memory for another collector"))
        if ceiling := self._ceiling:
            if now.at_s < ceiling.until_s and not (
                now.capacity and now.capacity >= 2 * (ceiling.capacity or now.capacity)
            ):
                limits.append((ceiling.count, ceiling.why))
            else:
                self._ceiling = None
        most, why = min(limits, key=lambda limit: limit[0])
        if most <= fleet:
            self.reason = f"{_starves(measured)}, but {why}."
            return
        step = CAUTIOUS_STEP if self._failures else LARGEST_STEP
        if now.at_s < self._shrunk_at + 5 * self._surplus_s:  # that was too soon, so wait longer next time
            self._surplus_s, self._shrunk_at = min(2 * self._surplus_s, LONGEST_SURPLUS_S), -math.inf
        self._trial = self._trial or (self.count, measured)
        self._starting, self._asked_at = True, now.at_s
        self._change(
            min(max(wanted, math.ceil(SMALLEST_STEP * fleet)), math.ceil(step * fleet), most),
            f"{_starves(measured)}, and a copy makes {_rounded(measured.rate / each)} steps/s.",
        )

    def _growth_failed(self, count: int, before: Measure, after: Measure) -> bool:
        """Whether the last growth brought too few steps.

        If so, the fleet goes back to the size that the steps gained were worth.
        """
        expected = min(after.collectors / max(before.collectors, 0.1), 1 / before.busy) - 1
        if expected < 0.15:  # lost in the noise, so it is judged along with the next growth, if that is due
            self._trial = self._trial if after.starving > MAX_STARVING else None
            return False
        gain = after.steps_per_s / before.steps_per_s - 1 if before.steps_per_s else expected
        self._trial = None
        if gain >= WORTHWHILE * expected:
            self._failures = 0
            return False
        noticeable = gain >= max(0.1, expected / 5)
        worth = round(SMALLEST_STEP * before.collectors * (1 + gain)) if noticeable else count
        brought = f"only {gain:.0%} more" if gain >= 0.01 else "no more"
        each = self.limits.copies
        self._settle_for(
            worth, f"going from {count * each} to {self.count * each} copies brought {brought} steps"
        )
        return True

    def _settle_for(self, count: int, why: str) -> None:
        """Lowers the count, and makes it a ceiling for a time that doubles with each failure."""
        retry_s = min(RETRY_S * 2 ** min(self._failures, 10), LONGEST_RETRY_S)
        self._change(min(count, self.count), f"{why[0].upper()}{why[1:]}.")
        self._ceiling = _Ceiling(self.count, self._now.at_s + retry_s, self._now.capacity, why)
        self._failures, self._trial, self._starting = self._failures + 1, None, False

    def _shrink(self, enough: int, measured: Measure) -> None:
        """Lowers the count once the surplus has lasted long enough."""
        at_s = self._now.at_s
        since, most = self._surplus or (at_s, enough)
        self._surplus = since, (most := max(most, enough))
        reason = f"{_no_need(measured)}, so {most} would do."
        # What is slow to get is slow to be given up.
        if at_s < since + min(max(self._surplus_s, 4 * self._start_up_s), LONGEST_SURPLUS_S):
            self.reason = reason
            return
        self._change(most, reason)
        self._trial, self._shrunk_at = None, at_s

    def _change(self, count: int, reason: str) -> None:
        self.count, self.reason = self._bounded(count), reason
        self._readings, self._surplus = [], None

    def _fleet(self, measured: Measure) -> int:
        """Returns the fleet's size, which can be above the count, since some hosts have a fixed one."""
        return max(self.count, round(measured.collectors))

    def _bounded(self, count: int) -> int:
        return min(max(count, self.limits.min), self.limits.max)


def _starves(measured: Measure) -> str:
    return f"The learner starves {measured.starving:.0%} of the time"


def _no_need(measured: Measure) -> str:
    if measured.starving <= MAX_STARVING:
        return f"The learner is busy {measured.busy:.0%} of the time"
    return f"The staleness limits keep collectors waiting {measured.waiting:.0%} of the time"


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
