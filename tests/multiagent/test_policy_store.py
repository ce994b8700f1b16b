"""Policies that wait in the store, under the real learner loop: retention, kills, pins and rollbacks."""

from dataclasses import replace

import numpy as np
import pytest

from mqrl.envs.make import make_batch
from mqrl.run.actors import make_sampler
from mqrl.run.record import write_record
from mqrl.run.retry import Retrier
from mqrl.run.stored.checkpoints import newest_checkpoint
from mqrl.run.stored.epochs import current_epoch, owned
from mqrl.run.stored.policies import with_stored_policies
from mqrl.run.stored.versions import load_version
from mqrl.wire.tensors import dump_tensors, load_tensors
from tests.cli.admin.conftest import mqrl, new_rig  # noqa: F401
from tests.support.rig import BATCH, Sender
from tests.support.servers import wait_until
from tests.support.small_runs import SEPARATE, assert_same_tensors, multiagent_record

SETTINGS = {
    "policies": SEPARATE,
    "policy_map": {"capacity": 1, "spill": "store"},
    "collector": {"envs": 2, "segment_steps": 4},
    "checkpoint": {"every_s": 0.01, "keep": 2},
    "publish.keep": 2,
    "algo.batch_steps": BATCH,
}


class Playing(Sender):
    """It plays the published version, and so fetches the stored policies as a collector does."""

    def __init__(self, rig):
        super().__init__(rig, None)
        envs = make_batch(rig.record.config, 2)
        self.sampler = make_sampler(rig.record, envs, np.random.default_rng(0), rig.objects, Retrier())

    def send(self, segments=1):
        for _ in range(segments):
            version = self.credit().version
            self.sampler.load(self.rig.fetch(version, "acting"))
            self.sampler.begin(0, 1)
            self.push(version.update, self.payload(self.sampler.record(lambda: False)))


@pytest.fixture
def spilling(new_rig):  # noqa: F811
    def start(algo="ppo"):
        rig = new_rig()
        rig.record = replace(
            multiagent_record("Cues", algo, {"count": 4}, **SETTINGS), id=rig.record.id, revision=2
        )
        write_record(rig.objects, rig.record)
        return rig, rig.learner(), Playing(rig)

    return start


def saved(rig):
    checkpoint, _ = newest_checkpoint(rig.objects, current_epoch(rig.objects))
    tensors = load_tensors(with_stored_policies(rig.objects, dump_tensors(checkpoint.tensors), "trainer"))
    return {name: array for name, array in tensors.items() if not name.startswith("held.")}


def assert_all_that_is_kept_can_be_read(rig):
    for kind, stored, part in (("versions", "acting", "acting"), ("checkpoints", "tensors", "trainer")):
        for bundle in owned(rig.objects, kind):
            tensors = load_tensors(with_stored_policies(rig.objects, rig.objects.read(bundle, stored), part))
            assert all(f"p{n}/policy.weight" in tensors for n in range(4))


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_kills_in_the_middle_of_an_update_change_nothing_and_the_store_stays_small(spilling, algo):
    steady, learner, sender = spilling(algo)
    sender.train_and_save(9)
    learner.stop()

    rig, learner, sender = spilling(algo)
    for done in (3, 6, 9):
        sender.train_and_save(2)
        learner.freeze_at_puts(*[r"/policies/.*\.trainer\."] * 2)  # one policy is stored, and one half so
        sender.send(2)
        wait_until(lambda dying=learner: not dying.awake.is_set(), what="the second swap")
        learner.kill()
        assert_all_that_is_kept_can_be_read(rig)
        learner = rig.take_over(learner)
        rig.wait(lambda _, done=done: rig.saved().get("updates") == done)
    learner.stop()
    assert_same_tensors(saved(rig), saved(steady))
    assert_all_that_is_kept_can_be_read(rig)
    assert len(rig.objects.bundles("policies", half_written=True)) <= 16  # of 30 that were written


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_pin_outlasts_retention_and_a_rollback_brings_every_policy_back(spilling, mqrl, algo):  # noqa: F811
    rig, learner, sender = spilling(algo)
    sender.train_and_save(2)
    number, then, tickets = rig.version().number, saved(rig), rig.objects.bundles("policies")
    mqrl("versions", "pin", number)
    sender.train_and_save(5)
    assert not {b.stem for b in tickets} & {b.stem for b in rig.objects.bundles("policies")}
    paced = rig.saved()["replay"]

    mqrl("versions", "rollback", number, "--yes")
    assert_same_tensors(*(load_version(rig.objects, version)[1] for version in ("latest", number)))
    ours, theirs = ({k: a for k, a in own.items() if k[0] == "p"} for own in (saved(rig), then))
    assert_same_tensors(ours, theirs)
    learner = rig.take_over(learner)
    learner.stop()
    assert rig.saved()["replay"] == paced  # the replay and its counts stay as they were
