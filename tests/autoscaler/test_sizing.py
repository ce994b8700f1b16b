"""The autoscaler's decisions, against a model of a run in which an hour takes milliseconds."""

import itertools
import math
import random
import re
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqrl.autoscaler.sizing import HALTED_S, START_TIMEOUT_S, Limits, Reading, Sizer, measure

SEGMENT, BATCH = 32, 256


@dataclass
class Model:
    """Rates are in steps a second."""

    pace: float  # of the learner, when it is fed
    rate: float = 100.0  # of a collector that has the machine to itself
    capacity: float = math.inf  # of all collectors together, as when they share a licence server
    start_up_s: int = 2
    machines: int = 10_000  # the most collectors that ever come
    credits: int = 10_000
    room: int | None = None
    noise: float = 0.0
    halted: str | None = None
    count: int = 1
    limits: Limits = field(default_factory=lambda: Limits(1, 200, ""))

    def __post_init__(self):
        self.sizer, self.counts = Sizer(self.limits, self.count), []
        self._produced, self._random = 0.0, random.Random(0)

    def run(self, seconds):
        """The count after each second."""
        for _ in range(seconds):
            self.sizer.observe(self._reading())
            self.counts.append(self.sizer.count)
            assert self.limits.min <= self.sizer.count <= self.limits.max
            assert re.fullmatch(r"[A-Z]((?!\. ).)+\.", self.sizer.reason), "a reason is one sentence"
        return self.counts[-seconds:]

    def _reading(self):
        # A collector takes its time to come, and goes at once.
        started = min(*[self.count, *self.counts[-self.start_up_s :]][-self.start_up_s :], self.machines)
        rate, pace = (self._jitter(r) for r in (min(self.rate, self.capacity / started), self.pace))
        flow = 0 if self.halted else min(min(started, self.credits) * rate, pace)
        self._produced += flow
        return Reading(
            len(self.counts),
            self.halted,
            started,
            rate,
            waiting=1 - flow / (started * rate),
            starving=1 - flow / pace,
            updates=int(self._produced // BATCH),
            segments=(segments := int(self._produced // SEGMENT)),
            produced=segments * SEGMENT,
            credit_steps=self.credits * SEGMENT,
            capacity=self.room,
        )

    def _jitter(self, rate):
        return rate * self._random.uniform(1 - self.noise, 1 + self.noise)


def sizes(counts):
    return [count for count, _ in itertools.groupby(counts)]


def test_a_starving_learner_gets_three_times_the_collectors_until_it_is_busy():
    model = Model(pace=1950)
    assert sizes(model.run(60)) == [1, 3, 9, 23]  # 19.5 keep it busy, and 15% more are spare
    assert sizes(model.run(3600)) == [23]
    assert model.sizer.reason == "The learner is busy 100% of the time, so more collectors would only wait."


@given(
    needed=st.floats(0.1, 150),
    rate=st.sampled_from([5, 100, 20_000]),
    start_up_s=st.sampled_from([1, 20, 180]),
    count=st.integers(1, 200),
    noise=st.sampled_from([0, 0.15]),
)
def test_from_any_size_the_fleet_comes_to_rest_near_what_the_learner_can_use(
    needed, rate, start_up_s, count, noise
):
    model = Model(needed * rate, rate, start_up_s=start_up_s, count=count, noise=noise)
    steps = sizes([count, *model.run(1500)])
    assert steps in (sorted(steps), sorted(steps, reverse=True)), "it never turns round"
    assert 0.85 * needed <= steps[-1] <= 1.5 * needed + 2


def test_a_learner_that_one_collector_keeps_busy_gets_no_other():
    assert sizes(Model(pace=60, noise=0.2).run(3600)) == [1]


def test_the_figure_that_a_learner_gave_before_a_long_update_is_not_hunger():
    def readings(**more):
        waits = {"starving": 1.0, "segments": 8, "produced": BATCH, "credit_steps": 3 * BATCH}
        return [Reading(at_s, None, 1, 100.0, **waits, **more) for at_s in range(700)]

    assert measure(readings(fed=False)[:10]).starving == 1
    assert measure(readings(fed=True)[:500]) is None
    assert measure(readings(fed=True)).starving == 0


@pytest.mark.parametrize(
    ("limit", "why"),
    [
        ({"limits": Limits(1, 7, "autoscale.max is 7")}, "autoscale.max is 7"),
        ({"credits": 7}, "staleness.max_lag and algo.batch_steps keep only 7 copies at work"),
        ({"room": 7}, "the hosts have no cores or memory for another collector"),
    ],
)
def test_growth_stops_at_a_limit_and_names_it(limit, why):
    model = Model(pace=10_000, **limit)
    assert sizes(model.run(600)) == [1, 3, 7]
    assert model.sizer.reason == f"The learner starves 93% of the time, but {why}."


def test_collectors_that_only_wait_for_credit_are_let_go_although_the_learner_starves():
    assert sizes(Model(pace=10_000, credits=6, count=30).run(600)) == [30, 6]


def test_a_pace_that_is_uneven_is_measured_for_longer():
    def readings(seconds, stall):
        made = [100 * (min(at_s, 3) + max(at_s - 3 - stall, 0)) for at_s in range(seconds)]
        return [Reading(t, None, 1, 100.0, updates=t, segments=1 + n, produced=n) for t, n in enumerate(made)]

    assert measure(readings(7, stall=0)).steps_per_s == pytest.approx(100)
    assert measure(readings(7, stall=3)) is None
    assert measure(readings(30, stall=3)).steps_per_s == pytest.approx(100, rel=0.1)


def test_no_more_are_asked_for_while_the_last_ones_are_still_starting():
    model = Model(pace=10_000, start_up_s=180)
    assert sizes(model.run(180)) == [1, 3]
    assert model.sizer.reason == "Only 1 of the 3 copies asked for have started."
    assert sizes(model.run(30)) == [3, 9]


def test_collectors_that_never_come_are_given_up():
    model = Model(pace=10_000, machines=4)
    assert sizes(model.run(int(START_TIMEOUT_S) + 60)) == [1, 3, 9, 4]
    assert model.sizer.reason.endswith("but only 4 of the 9 copies started in 10 minutes.")


def test_a_growth_that_brings_no_more_steps_is_undone_and_tried_ever_more_rarely():
    model = Model(pace=10_000, capacity=900)
    assert sizes(model.run(100)) == [1, 3, 9, 27, 9]
    assert model.sizer.reason.endswith("but going from 9 to 27 copies brought no more steps.")
    counts = model.run(4 * 3600)
    tries = [at_s for at_s, (before, after) in enumerate(itertools.pairwise(counts)) if after > before]
    gaps = [later - earlier for earlier, later in itertools.pairwise(tries)]
    assert gaps == sorted(gaps)
    assert gaps[-1] >= 3600
    assert max(counts) == 14
    assert counts.count(9) > 0.98 * len(counts)


def test_the_fleet_grows_again_once_more_collectors_do_bring_more():
    model = Model(pace=3000, capacity=900)
    assert model.run(100)[-1] == 9
    model.capacity = math.inf
    assert model.run(300)[-1] >= 30


def test_spare_collectors_go_but_not_for_a_short_lull():
    model = Model(pace=2000, count=23)
    model.run(60)
    for model.pace, seconds in ((400, 12), (2000, 60)):
        assert sizes(model.run(seconds)) == [23]
    model.pace = 400
    assert model.run(90)[-1] == 5


def test_a_pace_that_swings_all_the_time_is_soon_no_longer_followed():
    model = Model(pace=2000, count=23)
    for model.pace in (2000, 500) * 30:
        model.run(60)
    assert len(sizes(model.counts)) > 1
    assert sizes(model.counts[-1800:]) == [23]


@pytest.mark.parametrize("why", ["No learner leads the run", "The run is paused"])
@pytest.mark.parametrize("after_s", [3, 9, 20, 120])
def test_a_run_that_stands_still_only_ever_shrinks_and_grows_back_afterwards(why, after_s):
    model = Model(pace=2000, limits=Limits(2, 50, ""), count=2)
    before = model.run(after_s)[-1]
    model.halted = why
    assert sizes(model.run(int(HALTED_S))) == [before], "a learner that restarts finds its fleet"
    assert sizes(model.run(600)) == [2]
    assert model.sizer.reason == f"{why}, so the fleet is at autoscale.min."
    model.halted = None
    assert model.run(60)[-1] >= 18, "they keep it busy for nine tenths of the time"


def test_counts_that_go_back_as_when_redis_is_emptied_change_nothing():
    model = Model(pace=2000, count=23)
    for seconds in range(1, 20):
        model.run(seconds)
        model._produced = 0
    assert sizes(model.counts) == [23]
