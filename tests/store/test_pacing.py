"""What a run on S3 does more rarely than one on a directory, and that it loses nothing by that."""

import time

import pytest

from mqrl.run import pacing
from mqrl.run.configure import load_config
from mqrl.run.stored.epochs import Epoch
from mqrl.run.worker import Outcome
from mqrl.store import open_store
from tests.support import rig as rigs
from tests.support.parts import SETTINGS as BUILT_IN
from tests.support.rig import BATCH, up_to
from tests.support.servers import wait_until
from tests.support.shell import SIMULATOR

S3, DIRECTORY = open_store("s3://bucket"), open_store("runs")


@pytest.fixture
def rig(new_rig, s3_url, monkeypatch):
    monkeypatch.setattr(rigs, "open_store", lambda _: open_store(s3_url))
    return new_rig({"checkpoint.every_s": "auto"})


def test_a_learner_killed_between_two_rare_checkpoints_loses_no_step(rig, monkeypatch):
    monkeypatch.setattr(pacing, "CHECKPOINT_S", 3600)
    first, sender = rig.learner(), rig.sender()
    sender.train(1)
    rig.wait_for_trim()  # the first checkpoint comes as soon as on a directory
    sender.train(3)
    assert (rig.saved()["updates"], len(rig.log())) == (1, 6)
    second = rig.take_over(first)
    rig.wait_for(consumed=4 * BATCH, lost=0)
    assert second.trainer.tags == up_to(8)


def test_the_clean_up_waits_for_its_turn_or_for_the_last_checkpoint(rig, monkeypatch):
    monkeypatch.setattr(pacing, "CHECKPOINT_S", 0.01)
    learner, keep = rig.learner(), rig.record.config.checkpoint.keep
    rig.sender().train_and_save(keep + 2)
    rig.wait_for_trim()
    assert len(rig.objects.bundles("checkpoints")) > keep + 1
    learner.stop()
    assert len(rig.objects.bundles("checkpoints")) == keep


def test_a_checkpoint_without_a_clean_up_still_trims_nothing_under_a_newer_epoch(rig, monkeypatch):
    monkeypatch.setattr(pacing, "CHECKPOINT_S", 0.01)
    learner, sender = rig.learner(), rig.sender()
    sender.train_and_save(1)
    rig.wait_for_trim()
    Epoch(rig.version().bundle.epoch + 10**6, 5000, {"checkpoints": [], "versions": []}).write(rig.objects)
    sender.send(2)
    assert learner.join() is Outcome.AGAIN
    assert len(rig.log()) == 2


def test_new_settings_are_noticed_without_a_checkpoint(rig, monkeypatch):
    monkeypatch.setattr(pacing, "CHECKPOINT_S", 3600)
    monkeypatch.setattr(pacing, "COMMANDS_S", 0.05)
    learner = rig.learner()
    wait_until(rig.saved)
    rig.revise({"algo.lr": 0.1})
    assert learner.join() is Outcome.AGAIN


@pytest.mark.parametrize("target", ["CartPole-v1", SIMULATOR])
@pytest.mark.parametrize("algo", sorted(BUILT_IN.keys() - {"alphazero"}))
def test_only_a_default_pause_between_evaluations_is_stretched_on_s3(target, algo):
    usual = load_config(target, {"algo.name": algo})
    assert pacing.evaluation_pause_s(S3, usual) == pacing.EVALUATION_S
    assert pacing.evaluation_pause_s(DIRECTORY, usual) == usual.eval.every_s
    assert pacing.evaluation_pause_s(S3, load_config(target, {"algo.name": algo, "eval.every_s": 7})) == 7


@pytest.mark.parametrize(
    "settings", [{"algo.name": "dqn", "stop.target_return": 100}, {"selfplay.enabled": True}]
)
def test_a_run_that_waits_for_its_evaluator_keeps_its_pace(settings):
    config = load_config("CartPole-v1", settings)
    assert pacing.evaluation_pause_s(S3, config) == config.eval.every_s < pacing.EVALUATION_S


def test_the_queue_is_larger_on_s3_unless_its_size_is_set(new_rig):
    usual, fixed = new_rig().record, new_rig({"queue.max_mb": 10}).record
    assert [pacing.queue_bytes(store, usual) for store in (DIRECTORY, S3)] == [64e6, pacing.QUEUE_BYTES]
    assert pacing.queue_bytes(S3, fixed) == 10e6


@pytest.mark.slow
def test_a_small_run_and_a_paused_one_keep_within_their_requests(shell, minio_url, minio, redis_url):
    """Ten seconds are too few for a rate, but a directory's pace would be far over these bounds."""
    shell.env |= {"MQRL_STORE": minio_url, "MQRL_REDIS": redis_url}
    train = shell.start("train", "CartPole-v1", "--set", "eval.enabled=false")
    train.until(lambda: open_store(minio_url).keys("cartpole/checkpoints/"), "a checkpoint")
    for most in (30, 14):
        before = minio.requests()
        time.sleep(10)
        assert (minio.requests() - before).total() <= most
        shell.run("pause")
