import json
import threading

import numpy as np
import pytest

from mqrl.broker.lease import Lease
from mqrl.errors import BadInput, Corrupt, MqrlError
from mqrl.run.reports.status import read_status
from mqrl.run.stored.epochs import BLOCK, current_epoch, owned
from mqrl.run.stored.versions import load_version
from mqrl.run.worker import Outcome
from mqrl.store.layout import Bundle
from tests.support.rig import BATCH, OFTEN, SEGMENT, Recorder, up_to
from tests.support.servers import wait_until


def two_checkpoints(rig):
    """At updates 1 and 3. Returns the sender and the newer one."""
    sender = rig.sender()
    for updates in (1, 2):
        learner = rig.learner()
        sender.train(updates)
        learner.stop()
    return sender, rig.objects.bundles("checkpoints")[-1]


def test_a_stopped_run_keeps_its_queue_and_has_a_status_without_redis(new_rig):
    rig = new_rig()
    learner, sender = rig.learner(), rig.sender()
    sender.train(2), sender.send()
    assert learner.stop() == Outcome.AGAIN
    status = read_status(rig.objects, rig.record, None)
    assert (status["state"], status["updates"], status["steps"]["queued"]) == ("stopped", 2, SEGMENT)
    assert load_version(rig.objects, "latest")[1]["updates"] == 2
    assert not rig.log()
    learner = rig.learner()
    sender.send()
    rig.wait_for(updates=3, queued=0)
    assert learner.trainer.tags == up_to(6)


@pytest.mark.parametrize("cache_mb", [64, 0])
def test_a_replay_publishes_nothing_until_it_is_past_the_last_published_update(new_rig, cache_mb):
    rig = new_rig({"publish.cache_mb": cache_mb})
    first, sender = rig.learner(), rig.sender()
    sender.train(4)
    wait_until(lambda: len(rig.published) == 5)
    first.kill()
    sender.send(3)
    second = rig.replace(first)
    wait_until(lambda: len(rig.published) > 5)
    assert rig.published[5:] == [(BLOCK, 5)]
    assert second.trainer.tags == up_to(10)
    rig.wait_for(updates=5, consumed=5 * BATCH, queued=SEGMENT, lost=0)


def test_a_replay_that_ends_between_versions_does_not_leave_collectors_without_credit(new_rig):
    rig = new_rig({"publish.every_updates": 3, "staleness.max_lag": 20})
    first, sender = rig.learner(), rig.sender()
    sender.train(3)
    first.stop()
    # As if that learner had died with its checkpoint stored and its last version not announced.
    rig.broker.command("HSET", rig.broker.keys["version"], "update", 0)
    rig.broker.command("HSET", rig.broker.keys["state"], "gate", "open")
    sender.push(update=0), sender.push(update=0)
    rig.learner()
    wait_until(lambda: rig.version().update == 4)


def test_a_standby_takes_over_when_the_lease_runs_out(new_rig, monkeypatch):
    rig = new_rig()
    first, sender = rig.learner(), rig.sender()
    sender.train(2)
    standby = rig.learner()
    rig.wait_for_worker(standby, "state", "standby")
    assert not standby.trainer.tags
    first.kill()
    monkeypatch.setattr("mqrl.broker.lease.LEASE_S", 0.3)
    Lease(rig.broker, first.id, 0).renew()
    sender.train(1)
    assert standby.trainer.tags == up_to(6)


def test_a_standby_ends_with_the_run(new_rig):
    rig = new_rig({"stop.steps": BATCH})
    first = rig.learner()
    wait_until(rig.version)
    standby = rig.learner()
    rig.wait_for_worker(standby, "state", "standby")
    rig.sender().send(2)
    assert (first.join(), standby.join()) == (Outcome.FINISHED, Outcome.FINISHED)


@pytest.mark.slow
def test_version_numbers_only_rise_past_a_block_and_through_an_emptied_redis(new_rig):
    rig = new_rig({"algo.batch_steps": SEGMENT, "staleness.max_lag": 10**6})
    first, sender = rig.learner(), rig.sender()
    for _ in range(BLOCK + 20):
        sender.push(update=0)
    wait_until(lambda: len(rig.published) == BLOCK + 21, 120)
    first.kill()
    rig.broker.command("FLUSHALL")
    rig.learner()
    wait_until(lambda: len(rig.published) > BLOCK + 21)
    assert [number for number, _ in rig.published] == [*range(BLOCK + 21), 2 * BLOCK]


def freeze_before(worker, wanted):
    """Returns an event that is set once the worker is frozen, just before such a call."""
    frozen = threading.Event()

    def on_call(*call):
        if wanted(*call) and not frozen.is_set():
            worker.awake.clear()
            frozen.set()

    worker.on_call = on_call
    return frozen


MOMENTS = {
    "storing a version": lambda name, key="", *_: name == "put" and "/versions/" in key,
    "storing a checkpoint": lambda name, key="", *_: name == "put" and ".state." in key,
    "publishing": lambda *call: call[:2] == ("script", "report") and len(call) > 4 + call[3],
    "trimming": lambda *call: call[:2] == ("script", "trim"),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_frozen_learner_that_wakes_neither_publishes_nor_trims_and_is_never_used(new_rig, moment, caplog):
    rig = new_rig({**OFTEN, "publish.cache_mb": 0})
    old, sender = rig.learner(), rig.sender()
    sender.train(1)
    rig.wait_for_trim()
    frozen = freeze_before(old, MOMENTS[moment])
    sender.send(2)
    assert frozen.wait(60)
    rig.expire_lease()
    # The successor stores no checkpoint, so whatever leaves the log was trimmed by the old one.
    hold = threading.Event()
    new = rig.learner(on_call=lambda *call: MOMENTS["storing a checkpoint"](*call) and hold.wait(60))
    wait_until(lambda: new.trainer.updates == 2)
    rig.wait_for(updates=2)  # reported too, since `train` counts on from the status
    sender.train(1)
    wait_until(lambda: rig.version().update == 3)

    def usable():
        bundles = owned(rig.objects, "versions") + owned(rig.objects, "checkpoints")
        return [bundle for bundle in bundles if bundle.epoch < current_epoch(rig.objects).number]

    before = rig.log(), rig.version(), usable()
    old.awake.set()
    wait_until(lambda: "No longer leading" in caplog.text)
    assert (rig.log(), rig.version(), usable()) == before
    hold.set()
    new.stop()
    assert old.join() == Outcome.AGAIN
    last = rig.learner()
    sender.train(1)
    assert last.trainer.tags == up_to(8)


def test_a_checkpoint_that_lands_during_a_takeover_is_not_inherited(new_rig):
    rig = new_rig()
    _, late = two_checkpoints(rig)
    parts = {part: rig.objects.read(late, part) for part in late.hashes}
    rig.objects.remove([late])
    trainer = Recorder()
    trainer.restore = lambda arrays: (rig.objects.write(late, parts), Recorder.restore(trainer, arrays))
    rig.learner(trainer)
    rig.wait_for(state="running", updates=1)
    assert late in rig.objects.bundles("checkpoints")
    assert late not in owned(rig.objects, "checkpoints")


def test_an_epoch_record_that_lands_late_is_never_followed(new_rig):
    rig, reached, go = new_rig(), threading.Event(), threading.Event()

    def freeze(name, key="", *_):
        if name == "put" and "/epochs/" in key and not reached.is_set():
            old.awake.clear()
            reached.set()
        go.wait(60)

    old = rig.learner(on_call=freeze)
    go.set()
    assert reached.wait(60)
    rig.expire_lease()
    new, sender = rig.learner(), rig.sender()
    sender.train(2)
    epoch = current_epoch(rig.objects)
    old.awake.set()
    wait_until(lambda: len(rig.objects.bundles("epochs")) == 2)
    assert current_epoch(rig.objects) == epoch
    new.stop()
    assert old.join() == Outcome.AGAIN
    assert rig.saved()["updates"] == 2


@pytest.mark.parametrize(
    ("part", "damage", "cost"),
    [
        ("tensors", "flipped", "costs 2 updates and 32 steps"),
        ("state", "cut", "count as lost"),
        ("state", "gone", "half written"),
    ],
)
def test_a_damaged_checkpoint_falls_back_and_says_what_that_cost(new_rig, caplog, part, damage, cost):
    rig = new_rig()
    sender, newest = two_checkpoints(rig)
    file = rig.file(newest, part)
    data = file.read_bytes()
    file.write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flipped" else b""))
    if damage == "gone":
        file.unlink()
    learner = rig.learner()
    rig.wait_for(updates=1, consumed=BATCH, lost=2 * BATCH, queued=0, version=2 * BLOCK)
    assert "Going back to the one at update 1" in caplog.text
    assert cost in caplog.text
    sender.train(1)
    assert learner.trainer.tags == [1, 2, 7, 8]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_learner_killed_halfway_through_a_checkpoint_loses_nothing(new_rig, earlier):
    rig = new_rig()
    sender = rig.sender()
    for _ in range(earlier):
        learner = rig.learner()
        sender.train(1)
        learner.stop()
    learner = rig.learner()
    sender.train(2)
    frozen = freeze_before(learner, MOMENTS["storing a checkpoint"])
    learner.retrier.stop()
    assert frozen.wait(60)
    learner = rig.replace(learner)
    sender.train(1)
    assert learner.trainer.tags == up_to(2 * (3 + earlier))
    learner.stop()
    assert all(bundle.whole for bundle in rig.objects.bundles("checkpoints", half_written=True))


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_from_scratch(new_rig):
    rig = new_rig()
    two_checkpoints(rig)
    for bundle in rig.objects.bundles("checkpoints"):
        rig.file(bundle, "tensors").write_bytes(b"")
    with pytest.raises(Corrupt, match="Every checkpoint of 'rig' is damaged.*start.run=rig"):
        rig.learner().join()


def test_a_checkpoint_in_a_future_format_is_refused_and_left_alone(new_rig):
    rig = new_rig()
    _, newest = two_checkpoints(rig)
    state = {**rig.objects.read_json(newest, "state"), "format": 2}
    parts = {"tensors": b"new", "state": json.dumps(state).encode()}
    rig.objects.write(Bundle.of("checkpoints", newest.number + 1, newest.epoch, parts), parts)
    before = rig.objects.store.keys("rig")
    with pytest.raises(MqrlError, match="format 2, and this mqrl reads format 1. Upgrade"):
        rig.learner().join()
    assert rig.objects.store.keys("rig") == before


def test_retention_keeps_the_newest_versions_and_checkpoints(new_rig):
    rig = new_rig({"publish.cache_mb": 0, "publish.keep": 3, "checkpoint.keep": 2})
    sender = rig.sender()
    for block in range(4):
        learner = rig.learner()
        sender.train(2)
        rig.wait_for(version=block * BLOCK + (1 if block else 2))
        learner.stop()
    versions, checkpoints = (rig.objects.bundles(kind) for kind in ("versions", "checkpoints"))
    assert [bundle.number for bundle in versions] == [2001, 3000, 3001]
    assert [rig.objects.read_json(bundle, "state")["summary"]["updates"] for bundle in checkpoints] == [6, 8]
    assert len(rig.objects.bundles("epochs")) == 1
    with pytest.raises(BadInput, match="does not keep version 1 .* It has: 2001, 3000, 3001"):
        load_version(rig.objects, 1)


@pytest.mark.parametrize("every", [1, 2])
def test_weights_that_are_not_finite_are_neither_published_nor_saved(new_rig, every):
    rig = new_rig({"publish.every_updates": every})
    learner, sender = rig.learner(), rig.sender()
    sender.train(2)
    learner.trainer.bias = np.nan
    sender.send(2)
    wait_until(lambda: learner.trainer.updates == 3)
    with pytest.raises(MqrlError, match="After update 3, policy.bias is not finite"):
        learner.stop()
    assert rig.version().update == 2
    assert not rig.saved()
    assert all(load_version(rig.objects, b.number)[1]["updates"] < 3 for b in rig.objects.bundles("versions"))
