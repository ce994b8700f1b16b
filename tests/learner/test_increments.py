"""A real dqn's replay, through kills, sweeps and damage."""

import threading

import numpy as np
import pytest

from mqrl.errors import Unavailable
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.epochs import owned
from tests.support.rig import DQN, OFTEN, SEGMENT, remembered, up_to
from tests.support.servers import wait_until

SMALL = {**DQN, **OFTEN, "algo.replay_steps": 36}  # 40 rows: four segments with their last observations


@pytest.fixture(autouse=True)
def _sweep_often(monkeypatch):
    monkeypatch.setattr("mqrl.learner.state.SWEEP_EVERY", 2)


def contents(trainer):
    replay = trainer.replay
    arrays = {**trainer.save(), **replay._columns, "priority": replay._tree.leaves}
    return {"steps": replay.steps, **{name: array.tobytes() for name, array in arrays.items()}}


def is_put(call, kind):
    return call[0] == "put" and f"/{kind}/" in call[1]


def numbers(rig):
    return [bundle.number for bundle in rig.objects.bundles("replay", half_written=True)]


@pytest.mark.parametrize(("settings", "first"), [(DQN | OFTEN, 1), (SMALL, 9)], ids=["filling", "wrapped"])
def test_a_killed_learner_comes_back_with_the_same_replay_priorities_and_weights(new_rig, settings, first):
    rig = new_rig(settings)
    old = rig.learner()
    rig.sender().train_and_save(6)
    new = rig.take_over(old)
    assert new.trainer.gradient_steps == 10
    assert remembered(new.trainer) == up_to(12, first)
    assert len(np.unique(new.trainer.replay._tree.leaves)) > 3, "training has moved the priorities"
    assert contents(new.trainer) == contents(old.trainer)


@pytest.mark.parametrize("cut", ["/replay/.*link", "/checkpoints/.*tensors", "/checkpoints/.*state"])
def test_a_save_that_is_cut_short_loses_nothing_and_repeats_nothing(new_rig, cut):
    rig = new_rig(DQN | OFTEN)
    old, sender = rig.learner(), rig.sender()
    sender.train_and_save(2)
    old.freeze_at_puts("/replay/", cut)
    sender.send(2)
    wait_until(lambda: not old.awake.is_set())
    new = rig.take_over(old)
    assert contents(new.trainer) == contents(old.trainer)
    sender.train_and_save(1)
    assert remembered(rig.take_over(new).trainer) == up_to(8)


def test_a_learner_that_goes_on_in_memory_writes_the_increment_that_its_last_epoch_could_not(new_rig, caplog):
    def refuse(*call):
        if is_put(call, "replay") and "in memory" not in caplog.text:
            refused.set()
            raise Unavailable("The store is down.")

    caplog.set_level("INFO")
    rig, refused = new_rig(DQN | OFTEN), threading.Event()
    old, sender = rig.learner(), rig.sender()
    sender.train_and_save(2)
    old.on_call = refuse
    sender.train(1)
    assert refused.wait(60)
    rig.broker.command("HDEL", rig.broker.keys["state"], "holder")
    wait_until(lambda: "in memory" in caplog.text)
    sender.train_and_save(1)
    new = rig.take_over(old)
    assert remembered(new.trainer) == up_to(8)
    assert contents(new.trainer) == contents(old.trainer)


def test_what_a_deposed_learner_uploads_late_is_in_no_replay(new_rig):
    def hold(*call):
        if is_put(call, "replay"):
            held.set()
            assert go.wait(60)

    rig, held, go = new_rig(DQN | OFTEN), threading.Event(), threading.Event()
    old, sender = rig.learner(), rig.sender()
    sender.train_and_save(2)
    old.on_call = hold
    sender.train(1)
    assert held.wait(60)
    old.awake.clear()
    rig.broker.command("HDEL", rig.broker.keys["state"], "holder")
    new = rig.learner()
    sender.train_and_save(1)
    go.set(), old.awake.set()
    wait_until(lambda: numbers(rig).count(2) == 2, what="the late increment")
    old.kill()
    assert contents(rig.take_over(new).trainer) == contents(new.trainer)
    assert remembered(new.trainer) == up_to(8)


def test_old_increments_are_swept_so_that_the_store_stays_bounded(new_rig):
    rig = new_rig(SMALL)
    learner, sender = rig.learner(), rig.sender()
    for _ in range(16):
        sender.train_and_save(1)
        assert len(numbers(rig)) <= 9  # 2 in use, 5 for earlier checkpoints, and 2 between sweeps
    assert remembered(rig.take_over(learner).trainer) == up_to(32, 29)


def test_short_lived_learners_sweep_too_and_spare_all_that_a_fallback_needs(new_rig, caplog):
    rig = new_rig({**SMALL, "checkpoint.every_s": 1e6})
    sender = rig.sender()
    for _ in range(10):
        learner = rig.learner()
        sender.train(1)
        learner.stop()
    assert numbers(rig) == up_to(9, 4)
    for bundle in owned(rig.objects, "checkpoints")[1:]:
        rig.damage(bundle, "tensors")
    assert remembered(rig.take_over(learner).trainer) == up_to(16, 13)
    assert "stored replay is damaged" not in caplog.text


def test_the_bytes_of_a_checkpoint_do_not_grow_with_the_replay(new_rig):
    def size(bundle):
        return rig.file(bundle, "tensors").stat().st_size

    rig, sizes = new_rig(DQN | OFTEN), []
    learner, sender = rig.learner(), rig.sender()
    for _ in range(8):
        sender.train_and_save(2)
        sizes.append([size(rig.objects.bundles(kind)[-1]) for kind in ("checkpoints", "replay")])
    assert learner.trainer.replay.steps == 32 * SEGMENT
    (checkpoint, increment), *_ = sizes
    assert {size for size, _ in sizes} == {checkpoint}
    # Each update samples 16 steps, and a new priority takes 24 bytes.
    assert max(size for _, size in sizes) <= increment + 16 * 24


@pytest.mark.parametrize(("number", "part"), [(1, "tensors"), (1, "link"), (1, None), (3, "link")])
def test_a_damaged_increment_costs_only_the_steps_up_to_it_and_only_once(new_rig, caplog, number, part):
    rig = new_rig(DQN | OFTEN)
    first, sender = rig.learner(), rig.sender()
    sender.train_and_save(4)
    bundle = rig.objects.bundles("replay")[number]
    rig.damage(bundle, part) if part else rig.objects.remove([bundle])
    second = rig.take_over(first)
    assert remembered(second.trainer) == up_to(8, 2 * number + 3)
    assert "stored replay is damaged" in caplog.text

    sender.train_and_save(2)
    caplog.clear()
    third = rig.take_over(second)
    assert remembered(third.trainer) == up_to(12, 2 * number + 3)
    assert third.trainer.replay._tree.leaves.tolist() == second.trainer.replay._tree.leaves.tolist()
    assert not third.trainer.replay._tree.leaves[: 20 * (number + 1)].any(), "lost rows cannot be sampled"
    assert "damaged" not in caplog.text
    assert newest_state(rig.objects)["summary"]["steps"]["consumed"] == 12 * SEGMENT


def test_a_chain_too_large_to_hold_in_memory_is_restored_all_the_same(new_rig, monkeypatch):
    monkeypatch.setattr("mqrl.learner.state.KEEP_READ_BYTES", 0)
    rig = new_rig(DQN | OFTEN)
    old = rig.learner()
    rig.sender().train_and_save(3)
    new = rig.take_over(old)
    assert remembered(new.trainer) == up_to(6)
    assert contents(new.trainer) == contents(old.trainer)
