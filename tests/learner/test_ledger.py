import gc
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqrl.broker.lease import Accounts
from mqrl.broker.queue import Entry
from mqrl.broker.registry import remove_worker
from mqrl.run.ledger import FORGET_AFTER_MS, Ledger
from mqrl.run.stored.checkpoints import newest_state
from tests.support.rig import BATCH, SEGMENT
from tests.support.servers import wait_until


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 99), st.integers(0, 2))))
def test_whatever_the_log_omits_is_lost_and_whatever_it_repeats_counts_once(pushes):
    ledger, places, admitted = Ledger(), {}, 0
    for n, (sender, steps, copies) in enumerate(pushes):
        seq, end = places.get(sender, (0, 0))
        places[sender] = seq, end = seq + 1, end + steps
        entry = Entry(f"{n}-0", sender, seq, steps, end, 0, 0, None, b"")
        admitted += sum(steps for _ in range(copies) if ledger.admit(entry))
    ledger.settle(Accounts(places, set(), None, 1, set()), set())
    assert admitted == sum(steps for _, steps, copies in pushes if copies)
    assert ledger.lost == sum(steps for _, steps, copies in pushes if not copies)
    assert ledger.seen == admitted + ledger.lost


def test_a_senders_absence_counts_from_when_it_was_first_missed():
    ledger, later = Ledger(), 10 * FORGET_AFTER_MS
    ledger.settle(Accounts({"a": (1, 5)}, {"a"}, None, 1, set()), set())
    ledger.settle(Accounts({"a": (1, 5)}, set(), None, later, set()), set())
    assert ledger.long_gone(later + FORGET_AFTER_MS) == set()
    assert ledger.long_gone(later + FORGET_AFTER_MS + 1) == {"a"}


def walk(sent, max_lag):
    """The slow, obvious learner: the fate of each segment, and the tags that it trains on."""
    fates = {"consumed": 0, "dropped": 0, "quarantined": 0}
    tags, batch = [], []
    for tag, steps, update, sound in sent:
        updates = fates["consumed"] // BATCH
        if updates - update > max_lag:
            fates["dropped"] += steps
        elif not sound:
            fates["quarantined"] += steps
        else:
            batch.append((tag, steps))
            if (total := fates["consumed"] + sum(steps for _, steps in batch)) // BATCH > updates:
                fates["consumed"], tags, batch = total, tags + [tag for tag, _ in batch], []
    return {**fates, "queued": sum(steps for _, steps in batch), "lost": 0}, tags


@pytest.mark.parametrize("seed", range(4))
def test_the_ledger_matches_a_walk_of_the_stream_through_kills_and_stops(new_rig, seed):
    rng, sent = random.Random(seed), []
    rig = new_rig({"staleness.max_lag": 2, "queue.max_mb": 0.008, "checkpoint.every_s": 0.05})
    learner, senders = rig.learner(), [rig.sender() for _ in range(3)]
    for _ in range(120):
        sender, rows, sound = rng.choice(senders), rng.randint(1, 4), rng.random() > 0.1
        update = max(walk(sent, 2)[0]["consumed"] // BATCH - rng.choice([0, 0, 1, 2, 3]), 0)
        arrays = sender.arrays(rows)
        sender.push(update, sender.payload(arrays)[: None if sound else -1], 2 * rows)
        sent.append((int(arrays["reward"][0, 0]), 2 * rows, update, sound))
        if (fault := rng.random()) < 0.05:
            learner = rig.replace(learner)
        elif fault < 0.08:
            learner.stop()
            learner = rig.learner()
        rig.status()
    fates, tags = walk(sent, 2)
    wait_until(lambda: len(learner.trainer.tags) >= len(tags))
    rig.wait_for(**fates, produced=sum(steps for _, steps, _, _ in sent))
    assert learner.trainer.tags == tags


def test_the_log_is_trimmed_only_as_far_as_a_stored_checkpoint_covers(new_rig):
    rig, trims = new_rig({"queue.max_mb": 0.008}), []

    def on_call(*call):
        if call[:2] == ("script", "trim"):
            trims.append((call[3], newest_state(rig.objects)["intake"]["ledger"]["cursor"]))

    rig.learner(on_call=on_call)
    sender = rig.sender()
    for _ in range(40):
        sender.send()
        assert sum(len(fields[b"data"]) for _, fields in rig.log()) <= 8000
    assert len(trims) >= 2
    assert all(cursor == covered for cursor, covered in trims)


def test_at_half_the_budget_the_learner_checkpoints_even_with_no_new_update(new_rig):
    rig = new_rig({"queue.max_mb": 0.01})
    rig.learner()
    sender = rig.sender()
    sender.push(0, bytes(4999))
    rig.wait_for(quarantined=SEGMENT)
    assert not rig.saved()
    sender.push(0, bytes(1))
    rig.wait_for_trim()
    assert (rig.saved()["updates"], rig.saved()["seen"]) == (0, 2 * SEGMENT)


def test_a_segment_that_needs_the_whole_budget_gets_it(new_rig):
    rig = new_rig({"queue.max_mb": 0.01})
    rig.learner()
    sender = rig.sender()
    sender.send()
    sender.push(0, bytes(10_000))
    rig.wait_for(quarantined=SEGMENT, queued=SEGMENT)


def test_senders_that_are_long_gone_are_forgotten_without_a_miscount(new_rig, monkeypatch):
    monkeypatch.setattr("mqrl.run.ledger.FORGET_AFTER_MS", 0)
    monkeypatch.setattr("mqrl.learner.intake.RECONCILE_S", 0.01)
    rig = new_rig()
    learner, stays = rig.learner(), rig.sender()
    stays.train(1)

    def only_one_is_left():
        return rig.broker.command("HKEYS", rig.broker.keys["senders"]) == [stays.id.encode()]

    for end in ("kill", "kill", "stop"):
        leaves = rig.sender()
        leaves.train(1)
        remove_worker(rig.broker, leaves.id)
        wait_until(only_one_is_left)
        getattr(learner, end)()
        learner = rig.replace(learner)
        stays.train(1)
    learner.stop()
    rig.wait_for(produced=7 * BATCH, consumed=7 * BATCH)
    assert list(newest_state(rig.objects)["intake"]["ledger"]["senders"]) == [stays.id]


@pytest.mark.slow
def test_memory_redis_and_the_store_stay_flat(new_rig):
    rig = new_rig({"queue.max_mb": 0.05})
    learner = rig.learner()
    learner.after_call = lambda *_: None
    rig.collector()

    def sizes_after(updates):
        wait_until(lambda: learner.trainer.updates >= updates, 150)
        learner.trainer.tags.clear()
        gc.collect()
        in_redis = [rig.broker.command("MEMORY", "USAGE", key) or 0 for key in rig.broker.keys.values()]
        return sys.getallocatedblocks(), sum(in_redis), len(rig.objects.store.keys("rig"))

    before, after = sizes_after(100), sizes_after(600)
    # Each of the 1,000 segments in between took dozens of blocks, and 500 bytes of Redis.
    assert after[0] - before[0] < 6000
    assert after[1] < 150_000
    assert after[2] < 60
