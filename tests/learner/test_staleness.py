import itertools
import threading
import time
from collections import Counter

import numpy as np
import pytest

from mqrl.broker.queue import START, Credit, read_entries
from mqrl.errors import BadInput
from mqrl.run.reports.status import read_status
from mqrl.run.worker import Outcome
from mqrl.wire.segment import decode
from tests.support.parts import trainer_for
from tests.support.rig import BATCH, SEGMENT, Recorder
from tests.support.servers import wait_until

LOCKSTEP = {"staleness.lockstep": True, "collector.count": 2}


def held_up():
    """A trainer that stays in its first update until the event is set."""
    trainer, go = Recorder(), threading.Event()
    trainer.before_update = lambda: go.wait(60)
    return trainer, go


def segments(rig):
    return [(entry, decode(entry.data)) for entry in read_entries(rig.broker, START, 100_000)]


@pytest.mark.parametrize("cache_mb", [64, 0])
def test_a_version_is_published_every_so_many_updates(new_rig, cache_mb):
    rig = new_rig({"publish.every_updates": 3, "publish.cache_mb": cache_mb})
    rig.learner()
    rig.sender().train(10)
    wait_until(lambda: len(rig.published) >= 4)
    assert rig.published == [(0, 0), (1, 3), (2, 6), (3, 9)]


def test_a_collector_makes_no_more_than_max_reuse_segments_with_a_version(new_rig):
    rig = new_rig({"staleness.max_reuse": 2, "algo.batch_steps": 5 * SEGMENT})
    rig.learner()
    rig.collector(), rig.collector()
    assert rig.wait(lambda status: status["updates"] >= 10)["stale_segments"] == 0
    uses = Counter((entry.sender, segment.version) for entry, segment in segments(rig))
    assert max(uses.values()) == 2


@pytest.mark.parametrize("limit", [{"staleness.max_reuse": 2}, {"staleness.max_age_s": 0.5}])
def test_a_collector_at_a_limit_waits_visibly_until_a_new_version(new_rig, limit):
    rig, (trainer, go) = new_rig({**limit, "staleness.max_lag": 10**6}), held_up()
    rig.learner(trainer)
    collector = rig.collector(on_step=lambda: time.sleep(0.005))
    rig.wait_for_worker(collector, "state", "waiting for a fresh version")
    assert rig.status()["stale_segments"] == 0
    go.set()
    rig.wait(lambda status: status["updates"] >= 3)


def test_a_version_is_usable_for_what_is_left_of_max_age(new_rig):
    rig = new_rig({"staleness.max_age_s": 100})
    learner, sender = rig.learner(), rig.sender()
    sender.credit()
    learner.kill()
    rig.broker.command("HINCRBY", rig.broker.keys["version"], "at", -60_000)
    assert 0 < sender.claim().fresh_s <= 40
    rig.broker.command("HINCRBY", rig.broker.keys["version"], "at", -40_000)
    assert sender.claim() == "stale"


@pytest.mark.parametrize(
    ("limit", "stale"), [({"staleness.max_reuse": 2}, 4), ({"staleness.max_age_s": 0.001}, 6)]
)
def test_a_collector_that_continues_past_a_limit_is_counted(new_rig, limit, stale):
    rig, (trainer, go) = new_rig({**limit, "staleness.on_stale": "continue"}), held_up()
    rig.learner(trainer)
    wait_until(rig.version)
    rig.broker.command("HINCRBY", rig.broker.keys["version"], "at", -1)
    rig.wait_for_worker(rig.collector(), "state", "waiting for credit")
    status = rig.status()
    go.set()
    assert (status["steps"]["produced"], status["stale_segments"]) == (6 * SEGMENT, stale)


def test_data_beyond_max_lag_is_dropped_and_shown_against_its_sender(new_rig):
    rig = new_rig({"staleness.max_lag": 2})
    learner, prompt, late = rig.learner(), rig.sender(), rig.sender()
    prompt.train(3)
    late.push(update=0)
    late.push(update=1)
    prompt.push(update=3)
    status = rig.wait_for(updates=4, consumed=4 * BATCH, dropped=SEGMENT)
    assert learner.trainer.tags[6:] == [8, 9]
    assert status["lag"]["max"] == 2
    assert {w["id"]: w["dropped"] for w in status["workers"] if w["dropped"]} == {late.id: SEGMENT}


def test_lag_is_measured_when_data_is_consumed_not_when_it_is_pushed(new_rig):
    rig, (trainer, go) = new_rig({"staleness.max_lag": 1}), held_up()
    rig.learner(trainer)
    sender = rig.sender()
    for _ in range(7):
        sender.push(update=0)
    assert sender.producer.last_lag == 3
    go.set()
    rig.wait_for(updates=2, consumed=4 * SEGMENT, dropped=3 * SEGMENT, queued=0)


def test_a_segments_actions_match_its_version_stamp(new_rig):
    rig = new_rig()
    rig.learner()
    rig.collector(), rig.collector()
    rig.wait(lambda status: status["updates"] >= 20)
    found = segments(rig)
    wait_until(lambda: len(rig.published) > max(segment.version for _, segment in found))
    assert {entry.update % 2 for entry, _ in found} == {0, 1}
    for entry, segment in found:
        assert (segment.version, entry.update) in rig.published
        assert (segment.arrays["choice"] == entry.update % 2).all()


@pytest.mark.parametrize("collectors", [1, 2, 6])
def test_updates_per_step_do_not_depend_on_the_number_of_collectors(new_rig, collectors):
    rig = new_rig({"algo.batch_steps": 20, "stop.steps": 600})
    learner = rig.learner()
    fleet = [rig.collector() for _ in range(collectors)]
    assert [worker.join() for worker in (learner, *fleet)] == [Outcome.FINISHED] * (collectors + 1)
    status = rig.status()
    assert (status["state"], status["updates"]) == ("finished", 30)
    # An overtaken collector shortens its segments, and then the last batch may run over by part of one.
    assert 600 <= status["steps"]["consumed"] < 600 + SEGMENT
    assert status["lag"]["max"] <= 3


def test_a_slow_collector_among_fast_ones_shortens_its_segments_until_they_count(new_rig):
    """The fleet's pace is tied to the slow one's steps, so the load on the machine does not matter."""
    rig = new_rig({"collector.segment_steps": 32, "algo.batch_steps": 256, "staleness.max_lag": 4})
    trainer, ticks, steps = Recorder(), threading.Semaphore(0), itertools.count(1)
    trainer.before_update = lambda: ticks.acquire(timeout=0.5)
    rig.learner(trainer)
    fast = rig.collector()

    def step():
        before = trainer.updates
        if next(steps) % 4 == 0:
            ticks.release()
            wait_until(lambda: trainer.updates > before or slow.killed)

    slow = rig.collector(on_step=step)

    def useful_steps(status):
        dropped = sum(worker["dropped"] for worker in status["workers"] if worker["id"] == slow.id)
        log = read_entries(rig.broker, START, 100_000)
        sent = sum(entry.steps for entry in log if entry.sender == slow.id)
        return sent - dropped - status["steps"]["queued"]

    status = rig.wait(lambda status: status["updates"] > 20 and useful_steps(status) > 0)
    drops = {worker["id"]: worker["dropped"] for worker in status["workers"]}
    assert drops[slow.id] >= 64
    assert drops[slow.id] + drops[fast.id] == status["steps"]["dropped"]


def test_a_lockstep_batch_is_one_segment_of_each_slot_in_order(new_rig):
    rig = new_rig({**LOCKSTEP, "algo.batch_steps": 1000})
    learner, first, second, spare = rig.learner(), rig.sender(), rig.sender(), rig.sender()
    second.send()
    assert (second.claim(), spare.claim()) == ("turn", "spare")
    rig.wait_for_worker(learner, "state", "waiting for lockstep slots 0")
    first.send()
    rig.wait_for(updates=1, consumed=2 * SEGMENT)
    assert learner.trainer.tags == [2, 1]
    assert second.credit().version.update == 1


def test_a_spare_collector_makes_way_for_a_vacant_lockstep_slot(new_rig):
    rig = new_rig(LOCKSTEP)
    rig.learner()
    first, _ = rig.collector(), rig.collector()
    rig.wait(lambda status: status["updates"])
    spare = rig.collector()
    rig.wait_for_worker(spare, "state", "spare")
    first.stop()
    assert spare.join() == Outcome.AGAIN
    updates = rig.status()["updates"]
    rig.collector()
    rig.wait(lambda status: status["updates"] > updates + 2)


def test_lockstep_repeats_bit_for_bit_even_if_the_learner_is_killed(new_rig):
    def final_weights(kills):
        rig = new_rig({**LOCKSTEP, "stop.steps": 12 * BATCH, "checkpoint.every_s": 0.03})
        gate = threading.Semaphore(0)

        def trainer():
            real = trainer_for(rig.record.config, rig.record.spec)
            update = real.update
            real.update = lambda *args: (args[1] in kills[:1] and gate.acquire(timeout=60), update(*args))[1]
            return real

        learner = rig.learner(trainer())
        rig.collector(), rig.collector()
        while kills:
            rig.wait_for(updates=kills[0], queued=BATCH)
            learner.killed = True
            gate.release()
            learner.kill()
            kills, gate = kills[1:], threading.Semaphore(0)
            learner = rig.replace(learner, trainer())
        assert learner.join() == Outcome.FINISHED
        return learner.trainer.save()

    np.testing.assert_equal(final_weights([3, 8]), final_weights([]))


def test_settings_that_would_deadlock_are_refused(new_rig):
    with pytest.raises(BadInput, match="raise max_lag to 4"):
        new_rig({"publish.every_updates": 5, "staleness.max_lag": 3})
    with pytest.raises(BadInput, match="lockstep needs publish.every_updates = 1"):
        new_rig({**LOCKSTEP, "publish.every_updates": 2})


def _combinations():
    choices = {
        ("publish.every_updates", "staleness.max_lag"): [(1, 0), (1, 1), (3, 2), (2, 6)],
        ("staleness.max_reuse", "staleness.max_age_s"): [(1, 600), (100, 0.05), (1, 0.05)],
        ("staleness.on_stale", "staleness.lockstep"): [("wait", False), ("continue", False), ("wait", True)],
        ("publish.cache_mb", "queue.inline_mb"): [(64, 16), (0, 0)],
        ("algo.batch_steps",): [(1,), (20,)],
    }
    for n, values in enumerate(itertools.product(*choices.values())):
        settings = dict(zip(itertools.chain(*choices), itertools.chain(*values), strict=True))
        if settings["publish.every_updates"] == 1 or not settings["staleness.lockstep"]:
            name = "-".join(map(str, settings.values()))
            yield pytest.param(settings, id=name, marks=[pytest.mark.slow] * bool(n % 17))


@pytest.mark.parametrize("settings", list(_combinations()))
def test_no_combination_of_settings_deadlocks(new_rig, settings):
    rig = new_rig({**settings, "collector.count": 2, "queue.max_mb": 0.009})
    rig.record.check_sizes()
    rig.collector(), rig.learner(), rig.collector()
    status = rig.wait(lambda status: status["updates"] >= 7)
    assert status["lag"]["max"] <= settings["staleness.max_lag"]
    assert status["steps"]["lost"] == status["steps"]["quarantined"] == 0


def test_a_starved_learner_lifts_the_wait_even_while_the_store_hangs(new_rig):
    rig, go = new_rig({"staleness.max_reuse": 1}), threading.Event()
    rig.learner(on_call=lambda name, *args: name == "put" and "/versions/" in args[0] and go.wait(60))
    rig.collector()
    try:
        rig.wait(lambda status: status["updates"] >= 3)
    finally:
        go.set()


def test_the_credit_of_a_dead_collector_does_not_starve_the_run(new_rig):
    rig = new_rig({"staleness.max_lag": 0})
    rig.learner()
    dead = [rig.sender(), rig.sender()]
    dead[0].credit()
    assert all(isinstance(sender.claim(ttl_s=0.2), Credit) for sender in dead)
    rig.sender().train(1)


def test_an_idle_learner_makes_way_for_the_revision_that_collectors_have(new_rig):
    rig = new_rig()
    learner = rig.learner()
    wait_until(rig.version)
    rig.revise()
    rig.collector()
    assert learner.join() == Outcome.AGAIN
    rig.learner()
    rig.wait(lambda status: status["updates"])


def test_the_store_does_not_claim_to_know_the_stale_segments(new_rig):
    rig = new_rig()
    learner = rig.learner()
    rig.sender().train(1)
    learner.stop()
    assert rig.status()["stale_segments"] == 0
    assert read_status(rig.objects, rig.record, None)["stale_segments"] is None


class Choosy(Recorder):
    """It turns down the third and fourth segments, as alphazero does those of an earlier champion."""

    def accepts_segment(self, segment):
        return segment["reward"][0, 0] not in (3, 4)


def test_a_version_whose_segments_the_learner_no_longer_wants_is_replaced_without_an_update(new_rig):
    rig = new_rig({"publish.every_updates": 3, "staleness.max_age_s": None})
    rig.learner(Choosy())
    sender = rig.sender()
    sender.train(1)
    sender.send(2)
    rig.wait_for(dropped=2 * SEGMENT)
    sender.train(2)
    wait_until(lambda: rig.published[-1][1] == 3)
    assert rig.published == [(0, 0), (1, 1), (2, 3)]
