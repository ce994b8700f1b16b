"""Whatever part of a run's folder is deleted, nothing trained gives way to something untrained."""

import shutil
import threading

import numpy as np
import pytest

import mqrl
from mqrl.errors import Corrupt, MqrlError
from mqrl.run.stored.events import event_keys
from mqrl.run.stored.increments import segments
from mqrl.run.stored.versions import copy_version, load_version, pin
from mqrl.run.worker import Outcome
from mqrl.store.layout import PARTS
from tests.release import commands
from tests.release.commands import mqrl_process
from tests.release.stored_runs import RELEASES, copy_store, recorded
from tests.support.parts import trainer_for
from tests.support.rig import BATCH, DQN, OFTEN
from tests.support.servers import wait_until
from tests.support.shell import CHECKOUT, balances
from tests.support.shell import settings as assignments

KINDS = [kind for kind in PARTS if kind != "config"] + ["tensorboard"]


def real_learner(rig):
    return rig.learner(trainer_for(rig.record.config, rig.record.spec))


def leading(rig):
    """A learner that has recovered, and has found nothing to read."""
    starved, trainer = threading.Event(), trainer_for(rig.record.config, rig.record.spec)
    learner = rig.learner(
        trainer, on_call=lambda *call: call[:2] == ("script", "idle_state") and starved.set()
    )
    wait_until(lambda: rig.raise_errors() or starved.is_set(), what="a learner that leads")
    return learner


def trained(new_rig, settings):
    """A stopped run, and its last weights."""
    rig = new_rig({**OFTEN, "archive.enabled": True, **settings})
    learner = real_learner(rig)
    rig.sender().train_and_save(5)
    learner.stop()
    pin(rig.objects, copy_version(rig.objects, None, "latest"))
    return rig, load_version(rig.objects, "latest")


def delete(rig, *kinds):
    for kind in kinds:
        shutil.rmtree(rig.objects.store.path / "rig" / kind, ignore_errors=True)


def resumed(rig):
    """The number and the weights of the first version that the next learner stores."""
    assert leading(rig).stop() == Outcome.AGAIN
    return load_version(rig.objects, "latest")


@pytest.mark.parametrize("same_redis", [True, False], ids=["same Redis", "empty Redis"])
@pytest.mark.parametrize("settings", [{}, DQN], ids=["ppo", "dqn"])
def test_without_any_one_kind_of_object_a_run_goes_on_from_its_trained_weights(new_rig, settings, same_redis):
    rig, (number, weights) = trained(new_rig, settings)
    untrained = trainer_for(rig.record.config, rig.record.spec).weights()["acting"]
    assert not np.array_equal(weights["policy.bias"], untrained["policy.bias"])
    present = [(kind,) for kind in KINDS if (rig.objects.store.path / "rig" / kind).exists()]
    assert {("epochs",), ("versions",), ("checkpoints",), ("archive",), ("pins",)} <= set(present)

    for kinds in [*present, ("epochs", "checkpoints"), ("versions", "checkpoints", "epochs")]:
        delete(rig, *kinds)
        if not same_redis:
            rig.broker.command("FLUSHALL")
        before, (number, now) = number, resumed(rig)
        assert number > before or len(kinds) == 3, kinds  # then only a pin is left to tell the numbers by
        np.testing.assert_array_equal(now["policy.bias"], weights["policy.bias"], str(kinds))
        assert balances(rig.status()), kinds


def test_without_checkpoints_the_counts_charts_and_archive_go_on(new_rig, caplog):
    rig, (number, _) = trained(new_rig, {})
    charts = event_keys(rig.objects, "learner")
    delete(rig, "checkpoints", "pins")
    learner = leading(rig)
    rig.sender().train(1)
    learner.stop()

    assert f"no checkpoint, so it goes on from version {number}, which is now pinned" in caplog.text
    assert [bundle.number for bundle in rig.objects.bundles("pins")] == [number]
    rig.wait_for(consumed=6 * BATCH, lost=0)
    assert set(charts) < set(event_keys(rig.objects, "learner"))
    assert [int(segment["reward"][0, 0]) for segment in segments(rig.objects)] == list(range(1, 13))


def test_a_learner_killed_before_it_has_saved_what_it_salvaged_is_followed_by_one_that_salvages(new_rig):
    rig, (_, weights) = trained(new_rig, {})
    rig.revise({"checkpoint.every_s": 1e6})
    delete(rig, "checkpoints")
    rig.broker.command("FLUSHALL")
    leading(rig).kill()
    rig.expire_lease()
    np.testing.assert_array_equal(resumed(rig)[1]["policy.bias"], weights["policy.bias"])


def test_a_run_with_no_checkpoint_and_only_damaged_versions_is_refused(new_rig):
    rig, _ = trained(new_rig, {})
    delete(rig, "checkpoints", "pins")
    for bundle in (versions := rig.objects.bundles("versions")):
        rig.damage(bundle, "acting")
    with pytest.raises(Corrupt, match="no checkpoint, and each of its versions is damaged"):
        real_learner(rig).join()
    assert rig.objects.bundles("versions") == versions


def test_a_run_whose_starting_weights_are_gone_does_not_start_from_random_ones(new_rig):
    rig = new_rig({"start.run": "other"})
    with pytest.raises(MqrlError, match="gone from its start/ folder"):
        real_learner(rig).join()
    assert not rig.objects.bundles("versions")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "kinds"),
    [("two-policies", ["checkpoints"]), ("self-play", ["champions", "best", "scores", "replay", "epochs"])],
)
def test_a_released_run_of_several_agents_resumes_from_its_newest_version(tmp_path, run, kinds):
    store, before = copy_store(RELEASES[0], tmp_path), recorded(RELEASES[0], run)["status"]
    for kind in kinds:
        shutil.rmtree(store / run / kind, ignore_errors=True)
    after, _ = mqrl_process("train", "--run", run, "--store", store, "--steps", 640)
    resume = commands.mqrl("versions", "--run", run, "--store", store)["branches"][-1]
    assert (resume["how"], resume["parent"]) == ("resume", before["version"])
    assert resume["steps"] == before["steps"]["consumed"]
    assert after["version"] > before["version"]
    assert after["steps"]["consumed"] >= 640
    assert balances(after)


def test_a_new_run_is_not_recorded_over_one_that_has_lost_its_record(shell, tmp_path):
    store = copy_store(RELEASES[0], tmp_path)
    saved = shutil.move(store / "on-policy" / "config", tmp_path / "saved")
    for target in (["CartPole-v1"], []):
        refusal = shell.run("train", *target, "--run", "on-policy", "--store", store, status=2).err
        assert "but its record in config/ is gone" in refusal
    shutil.move(saved, store / "on-policy" / "config")
    assert mqrl.load("on-policy", store).version == recorded(RELEASES[0], "on-policy")["status"]["version"]


@pytest.mark.slow
def test_a_run_whose_waiting_policies_are_gone_stops_and_keeps_its_versions(shell):
    spilling = assignments("policy_map.capacity=1", "policy_map.spill=store", "eval.enabled=false")
    shell.run("train", CHECKOUT / "examples" / "signals.toml", *spilling, "--run", "r", "--steps", 512)
    shutil.rmtree(shell.folder / "runs" / "r" / "policies")
    versions = shell.open()[0].bundles("versions")
    assert "has no r/policies/" in shell.run("train", "--run", "r", "--steps", 2000, status=1).err
    assert shell.open()[0].bundles("versions") == versions
