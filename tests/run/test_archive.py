import subprocess
import sys

import numpy as np
import pytest

import mqrl
from mqrl.errors import BadInput, Corrupt
from mqrl.run.worker import Outcome
from mqrl.wire.segment import decode
from tests.support.rig import BATCH, DQN, OFTEN, SEGMENT, remembered, up_to
from tests.support.servers import wait_until

KEPT = {**OFTEN, "archive.enabled": True}


def archived(rig):
    return list(mqrl.read_archive("rig", store=rig.objects.store.path))


def tags(rig):
    return [int(segment["reward"][0, 0]) for segment in archived(rig)]


@pytest.fixture
def source(new_rig):
    """A stopped run that consumed six segments, in three checkpoints, and holds a seventh."""
    rig = new_rig(KEPT)
    learner, sender = rig.learner(), rig.sender()
    sender.train_and_save(3), sender.send()
    learner.stop()
    return rig


@pytest.fixture
def heir(new_rig, source):
    start = {"start.archive": "rig", "start.store": str(source.objects.store.path)}
    return lambda settings=None: new_rig(DQN | start | (settings or {}))


@pytest.mark.parametrize("by_reference", [False, True], ids=["inline", "by_reference"])
@pytest.mark.parametrize("algo", [{}, DQN], ids=["ppo", "dqn"])
def test_the_archive_has_each_consumed_segment_once_and_in_order_across_a_kill(new_rig, algo, by_reference):
    def send(segments):
        for _ in range(segments):
            update = sender.credit().version.update
            payload, ref = sender.upload() if by_reference else (sender.payload(), None)
            sender.push(update, payload, ref=ref)
            sent.append(decode(payload).arrays)

    rig, sent = new_rig(algo | KEPT), []
    first, sender = rig.learner(), rig.sender()
    send(4)
    rig.wait(lambda _: rig.saved().get("updates") == 2)
    first.freeze_at_puts("/archive/", "/checkpoints/")
    sender.push(0, b"not a segment")
    send(2)
    wait_until(lambda: not first.awake.is_set())
    assert tags(rig) == up_to(4)
    second = rig.take_over(first)
    send(3)
    rig.wait_for(updates=4)
    second.stop()

    rig.wait_for(consumed=8 * SEGMENT, queued=SEGMENT, quarantined=SEGMENT)
    np.testing.assert_equal(archived(rig), sent[:8])


def test_a_fallback_to_an_older_checkpoint_takes_the_archive_back_with_the_ledger(new_rig):
    rig = new_rig({"archive.enabled": True})
    sender = rig.sender()
    for _ in range(2):
        learner = rig.learner()
        sender.train(1)
        learner.stop()
    rig.damage(rig.objects.bundles("checkpoints")[-1], "tensors")
    learner = rig.take_over(learner)
    sender.train(1)
    learner.stop()
    assert tags(rig) == learner.trainer.tags == [1, 2, 5, 6]
    rig.wait_for(consumed=4 * SEGMENT, lost=2 * SEGMENT)


def test_reading_an_archive_needs_no_torch(source):
    script = (
        "import sys; sys.modules['torch'] = None; import mqrl;"
        "print(*(int(s['reward'][0, 0]) for s in mqrl.read_archive(store=sys.argv[1])))"
    )
    command = [sys.executable, "-c", script, source.objects.store.path]
    assert subprocess.check_output(command, text=True, timeout=120) == "1 2 3 4 5 6\n"


@pytest.mark.parametrize("part", ["tensors", "link"])
def test_a_damaged_archive_is_an_error_and_not_a_shorter_one(source, part):
    source.damage(source.objects.bundles("archive")[1], part)
    with pytest.raises(Corrupt, match=rf"archive of 'rig' is damaged: archive/0+1-\d+\.{part}"):
        archived(source)


@pytest.mark.parametrize(("replay_steps", "kept"), [(1000, up_to(6)), (36, up_to(6, 3))])
def test_a_replay_is_filled_from_an_archive_once_and_the_newest_steps_stay(heir, replay_steps, kept):
    rig = heir({**OFTEN, "algo.replay_steps": replay_steps})
    first, sender = rig.learner(), rig.sender()
    sender.credit()
    assert remembered(first.trainer) == kept
    rig.tags = iter([7, 8])
    sender.train_and_save(1)
    second = rig.take_over(first)
    assert remembered(second.trainer) == up_to(8, 1 if replay_steps == 1000 else 5)
    assert second.trainer.gradient_steps == BATCH / 8, "the archive is its warm-up, and earns no samples"
    rig.wait_for(consumed=BATCH)


def train_offline(rig, updates):
    rig.revise({"stop.steps": updates * BATCH})
    learner = rig.learner()
    assert learner.join() == Outcome.FINISHED
    rig.wait_for(state="finished", updates=updates, produced=0, consumed=0)
    return learner.trainer


def test_offline_training_resumes_without_its_source_and_ends_as_if_it_had_never_stopped(heir, source):
    straight = train_offline(heir({"algo.offline": True}), 6)
    rig = heir({"algo.offline": True})
    train_offline(rig, 2)
    source.objects.remove(source.objects.bundles("archive"))
    resumed = train_offline(rig, 6)
    assert (remembered(resumed), resumed.gradient_steps) == (up_to(6), 6 * BATCH / 8)
    np.testing.assert_equal(resumed.save(), straight.save())
    assert len(rig.objects.bundles("replay")) == 1


def test_an_offline_run_whose_replay_is_damaged_fills_it_again(heir):
    rig = heir({"algo.offline": True})
    train_offline(rig, 2)
    rig.damage(rig.objects.bundles("replay")[0], "tensors")
    for updates in (4, 6):
        trainer = train_offline(rig, updates)
        assert (remembered(trainer), trainer.gradient_steps) == (up_to(6), updates * BATCH / 8)


def test_a_run_that_kept_no_archive_is_refused_with_the_setting_that_keeps_one(new_rig):
    rig = new_rig()
    learner = rig.learner()
    rig.sender().train(1)
    learner.stop()
    assert not rig.objects.bundles("archive")
    with pytest.raises(BadInput, match=r"'rig' has no archive.*archive.enabled=true"):
        mqrl.read_archive(store=rig.objects.store.path)
