"""The gradients of `a3c` and the shares of `ars`, through a real Redis and the real learner loop."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from mqrl.autoscaler.loop import reading
from mqrl.autoscaler.sizing import measure
from mqrl.broker.queue import Credit
from mqrl.broker.view import read_view
from mqrl.wire.segment import Segment, encode
from tests.support.parts import trainer_for
from tests.support.rig import SEGMENT
from tests.support.servers import wait_until
from tests.support.small_runs import assert_same_tensors

ARS = {"algo.name": "ars", "algo.directions": 3, "algo.top_share": 1}  # three shares of one direction
A3C = {"algo.name": "a3c", "algo.batch_steps": 1, "staleness.max_lag": 2}


class Tally:
    """The real trainer, and the tags of the segments of each update."""

    def __init__(self, rig):
        self._trainer, self.batches = trainer_for(rig.record.config, rig.record.spec), []

    def __getattr__(self, name):
        return getattr(self._trainer, name)

    def update(self, segments, updates, steps):
        self.batches.append([int(segment["observations"][0, 0]) for segment in segments])
        return self._trainer.update(segments, updates, steps)


@pytest.fixture
def start(new_rig):
    def start(settings):
        rig = new_rig(settings)
        rig.trainer = Tally(rig)
        rig.record = replace(rig.record, weights=sum(w.numel() for w in rig.trainer.network.parameters()))
        rig.revise()
        rig.leader = rig.learner(rig.trainer)
        rig.wait_for(state="running")
        wait_until(rig.version)
        return rig

    return start


def push(sender, update, share=0, **fields):
    """Returns the segment's tag."""
    rig = sender.rig
    arrays = {name: np.zeros(*kind) for name, kind in rig.record.schema.layout(0).items()}
    for name, value in {"steps": SEGMENT, "observations": (tag := next(rig.tags)), **fields}.items():
        arrays[name][...] = value
    assert sender.producer.push(encode(Segment(0, share, arrays)), SEGMENT, update, None, share) == "accepted"
    return tag


def players(rig):
    """Three senders, each of which holds the share of its number."""
    senders = [rig.sender() for _ in range(3)]
    assert [sender.credit().rank for sender in senders] == [0, 1, 2]
    return senders


@pytest.mark.parametrize(("gradients", "batches"), [(1, [[1], [2], [3]]), (3, [[1, 2, 3]])])
def test_gradients_are_applied_as_they_come_or_so_many_at_a_time(start, gradients, batches):
    rig = start({**A3C, "algo.gradients": gradients})
    sender = rig.sender()
    for _ in range(3):
        push(sender, 0)
    rig.wait_for(consumed=3 * SEGMENT)
    assert rig.trainer.batches == batches


def test_a_gradient_past_the_lag_limit_is_dropped(start):
    rig = start(A3C)
    sender = rig.sender()
    for update in (0, 0, 0, 0, 1):
        push(sender, update)
    rig.wait_for(updates=4, dropped=SEGMENT, queued=0)
    assert rig.trainer.batches == [[1], [2], [3], [5]]


def test_a_nan_gradient_is_quarantined_before_it_reaches_the_weights(start):
    rig = start(A3C)
    sender = rig.sender()
    push(sender, 0, gradient=np.nan)
    push(sender, 0)
    status = rig.wait_for(updates=1, quarantined=SEGMENT)
    assert status["quarantine"]["last"] == {
        "sender": sender.id,
        "reason": "the field 'gradient' has a NaN or infinite value: nan",
    }
    assert rig.trainer.batches == [[2]]


def test_each_share_goes_to_one_collector_and_the_update_has_them_in_order(start):
    rig = start(ARS)
    senders = players(rig)
    assert rig.sender().claim() == "no_share"
    for share in (2, 0, 1):
        push(senders[share], 0, share)
    rig.wait_for(updates=1)
    assert rig.trainer.batches == [[2, 3, 1]]
    credit = senders[2].credit()
    assert (credit.version.update, credit.rank) == (1, 0)


def test_the_autoscaler_allows_a_collector_for_each_share_however_long_its_episodes(start):
    rig = start(ARS)
    push(rig.sender(), 0)
    rig.wait_for(queued=SEGMENT)
    first = replace(reading(read_view(rig.broker), {}, 0, 1), rate=1e6, starving=1.0)
    assert not first.fed
    later = [replace(first, at_s=10 * n, segments=n, produced=10_000 * n) for n in (2, 3)]
    assert measure([first, *later]).credits == 3


def test_the_share_of_a_dead_collector_goes_to_another(start):
    rig = start(ARS)
    first, dead, third = players(rig)
    push(first, 0, 0)
    push(third, 0, 2)
    rig.wait_for_worker(rig.leader, "state", "waiting for shares 1")
    assert first.claim() == "no_share"
    rig.broker.command("ZADD", rig.broker.keys["alive"], 0, dead.id)  # its heartbeat has run out
    assert first.credit().rank == 1
    push(first, 0, 1)
    rig.wait_for(updates=1, consumed=3 * SEGMENT, dropped=0)


@pytest.mark.parametrize("late", [False, True], ids=["in its generation", "in the next"])
def test_the_share_of_a_dawdler_goes_to_another_and_counts_once(start, late):
    rig = start(ARS)
    quick, dawdler, third = players(rig)
    push(quick, 0, 0)
    again = wait_until(lambda: isinstance(credit := quick.claim(ttl_s=0.05), Credit) and credit)
    assert again.rank == 1
    push(quick, 0, 1)
    if not late:
        push(dawdler, 0, 1)
    push(third, 0, 2)
    rig.wait_for(updates=1)
    if late:
        assert [quick.credit().rank, third.credit().rank] == [0, 1]
        push(third, 1, 1)
        push(dawdler, 0, 1)
        assert [third.credit().rank, dawdler.claim()] == [2, "no_share"]
    rig.wait_for(consumed=3 * SEGMENT, dropped=SEGMENT)
    assert rig.trainer.batches == [[1, 2, 3 if late else 4]]


@pytest.mark.parametrize("spoilt", [{"scores": np.nan}, {"scores": 1e200}, {"observations": -1}])
def test_a_quarantined_share_is_played_again(start, spoilt):
    rig = start(ARS)
    senders = players(rig)
    for share, sender in enumerate(senders):
        push(sender, 0, share, **(spoilt if share == 1 else {}))
    rig.wait_for(quarantined=SEGMENT, updates=0)
    assert senders[0].credit().rank == 1
    push(senders[0], 0, 1)
    rig.wait_for(updates=1)
    assert rig.trainer.batches == [[1, 4, 3]]


def test_a_run_repeats_whatever_its_collectors_and_whoever_is_killed(start):
    settings = {**ARS, "stop.steps": 1500, "checkpoint.every_s": 0.01}
    calm = start(settings)
    calm.collector()
    ending = calm.wait_for(state="finished")

    rough, stuck, released = start(settings), threading.Event(), threading.Event()
    dawdler = rough.collector(on_step=lambda: stuck.set() or not released.wait())
    wait_until(stuck.is_set)
    crowd = [rough.collector() for _ in range(3)]
    rough.broker.command("ZADD", rough.broker.keys["expiries"], 0, dawdler.id)  # its credit has run out
    rough.wait(lambda status: status["updates"] >= 1)
    released.set()
    crowd[0].kill()
    rough.broker.command("ZADD", rough.broker.keys["alive"], 0, crowd[0].id)
    rough.replace(rough.leader, Tally(rough))
    status = rough.wait_for(state="finished")

    assert status["updates"] == ending["updates"] > 3
    assert status["steps"]["consumed"] == ending["steps"]["consumed"]
    assert_same_tensors(*(rig.fetch(rig.version(), "acting") for rig in (calm, rough)))


@pytest.mark.parametrize("change", [{"algo.directions": 5}, {"algo.directions": 2}, {"collector.envs": 6}])
def test_a_resume_may_change_the_generation_under_the_published_version(start, change):
    rig = start(ARS)
    push(rig.sender(), 0, 2)
    rig.wait_for(queued=SEGMENT)
    rig.leader.stop()
    rig.revise(change)
    rig.learner(resumed := Tally(rig))
    rig.collector()
    rig.wait(lambda status: status["updates"] >= 2)
    assert {len(batch) for batch in resumed.batches[:2]} == {rig.record.config.shares}
    assert rig.status()["steps"]["quarantined"] == 0
