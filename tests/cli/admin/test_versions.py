import numpy as np
import pytest

from mqrl.broker.versions import Version
from mqrl.run.stored.best import best, record_score
from mqrl.run.stored.epochs import owned
from mqrl.run.stored.versions import load_version
from mqrl.store.layout import COPIES, PARTS, Bundle
from tests.support.parts import trainer_for
from tests.support.rig import DQN, OFTEN, SEGMENT, remembered, up_to

FEW = {**OFTEN, "publish.keep": 2, "checkpoint.keep": 2}


def listed(mqrl, *words):
    return {row["version"]: row for row in mqrl("versions", "--json", *words).json["versions"]}


def score(rig, number, mean):
    [bundle] = [bundle for bundle in owned(rig.objects, "versions") if bundle.number == number]
    parts = {part: rig.objects.read(bundle, part) for part in PARTS["versions"]}
    result = {"version": number, "steps": 16 * number, "mean": mean, "returns": [mean]}
    return record_score(rig.objects, Version(bundle, number), parts, result)


def test_a_pinned_version_outlives_retention_until_it_is_unpinned(new_rig, mqrl):
    rig = new_rig(FEW)
    rig.learner()
    sender = rig.sender()
    sender.train_and_save(1)
    assert mqrl("versions", "pin", " Latest", "--json").json["version"] == 1
    sender.train_and_save(5)
    assert 1 not in [bundle.number for bundle in owned(rig.objects, "versions")]
    assert listed(mqrl)[1]["marks"] == ["pinned", "checkpoint"]
    assert load_version(rig.objects, 1)[1]["updates"] == 1
    assert "does not keep version 2" in mqrl("versions", "pin", 2, status=2).err
    assert "These are: 1" in mqrl("versions", "unpin", 6, status=2).err
    assert "this deletes it" in mqrl("versions", "unpin", 1, typed="no\n", status=1).err
    mqrl("versions", "unpin", 1, "--yes")
    assert 1 not in listed(mqrl)
    assert rig.objects.bundles("trainers") == []


def test_a_rollback_restores_the_trainer_under_a_new_number_and_drops_older_data(new_rig, mqrl):
    rig = new_rig(FEW)
    learner, sender = rig.learner(), rig.sender()
    sender.train_and_save(1)
    mqrl("versions", "pin", 1)
    sender.train_and_save(3)
    sender.send()
    in_flight = sender.credit().version.update
    result = mqrl("versions", "rollback", 1, "--yes", "--json").json
    assert (result["published"], result["steps"], rig.version().number) == (5, SEGMENT, 5)
    assert rig.fetch(rig.version(), "rest")["updates"] == 1
    sender.push(in_flight)
    rig.wait_for(dropped=2 * SEGMENT)

    learner = rig.take_over(learner)  # which must not roll back again
    sender.train_and_save(1)
    assert learner.trainer.tags == [1, 2, 11, 12]
    branches = mqrl("versions", "--json").json["branches"]
    assert [(b["how"], b["parent"]) for b in branches] == [("start", None), ("rollback", 1), ("resume", 5)]
    assert "Version 5 rolled back to 1, at 64 steps." in mqrl("versions").out


def test_a_version_whose_checkpoint_is_gone_gives_its_weights(new_rig, mqrl):
    rig = new_rig({**OFTEN, "checkpoint.keep": 2})
    rig.learner(trainer_for(rig.record.config, rig.record.spec))
    sender = rig.sender()
    sender.train_and_save(5)
    assert "its weights alone" in mqrl("versions", "rollback", 1, "--yes").err
    (_, old), (_, undone), (number, new) = (load_version(rig.objects, v) for v in (1, 5, "latest"))
    assert number == 6
    assert all(np.array_equal(old[name], new[name]) for name in old)
    assert not np.array_equal(undone["policy.bias"], new["policy.bias"])
    sender.train(1)


def test_a_rollback_keeps_the_replay_also_through_a_kill(new_rig, mqrl):
    rig = new_rig({**DQN, **OFTEN})
    learner, sender = rig.learner(), rig.sender()
    sender.train_and_save(2)
    mqrl("versions", "pin", 2)
    sender.train_and_save(2)
    mqrl("versions", "rollback", 2, "--yes")
    assert np.array_equal(*(load_version(rig.objects, v)[1]["policy.bias"] for v in (2, "latest")))
    sender.train_and_save(1)
    assert remembered(rig.take_over(learner).trainer) == up_to(10)


def test_a_rollback_of_a_stopped_run_waits_for_its_next_learner(new_rig, mqrl):
    rig = new_rig(OFTEN)
    learner, sender = rig.learner(), rig.sender()
    sender.train_and_save(2)
    learner.stop()
    assert "No learner is alive" in mqrl("versions", "rollback", 1, "--yes").out
    assert "needs the pin" in mqrl("versions", "unpin", 1, status=2).err
    learner = rig.learner()
    rig.wait_for(updates=3)
    assert learner.trainer.tags == [1, 2]


def test_a_promoted_version_is_best_until_one_beats_every_score(new_rig, mqrl):
    rig = new_rig(OFTEN)
    rig.learner()
    rig.sender().train_and_save(4)
    score(rig, 1, 10.0)
    score(rig, 2, 30.0)
    assert "in place of version 2" in mqrl("versions", "promote", 1, typed="y\n").err
    assert not score(rig, 3, 20.0)
    assert load_version(rig.objects, "best")[0] == 1
    rows = listed(mqrl)
    assert [(rows[n]["score"], rows[n]["parent"], "best" in rows[n]["marks"]) for n in (1, 2)] == [
        (10, 0, True),
        (30, 1, False),
    ]
    assert score(rig, 4, 30.0)
    assert best(rig.objects)[0].number == 4


def test_gc_removes_old_versions_and_leftovers_and_the_run_goes_on(new_rig, mqrl):
    rig = new_rig({**OFTEN, "archive.enabled": True})
    learner, sender = rig.learner(), rig.sender()
    sender.train_and_save(5)
    score(rig, 1, 5.0)
    score(rig, 3, 1.0)
    mqrl("versions", "pin", 2)
    learner.stop()
    assert "nothing to remove" in mqrl("versions", "gc").out
    archive, parts = rig.objects.bundles("archive"), {"tensors": b"", "link": b"{}"}
    rig.objects.write(Bundle.of("archive", 3, 1, parts), parts)  # as if by a learner that was killed

    before = rig.objects.store.keys("")
    mqrl("versions", "gc", "--keep", 1, status=1)
    assert rig.objects.store.keys("") == before
    assert mqrl("versions", "gc", "--keep", 1, "--yes", "--json").json["removed"]["archive"] == 1
    assert rig.objects.bundles("archive") == archive
    assert list(listed(mqrl)) == [1, 2, 5]
    assert listed(mqrl, "--all")[3].items() >= {"score": 1, "kept": False}.items()
    learner = rig.learner()
    sender.train(1)
    assert learner.trainer.tags == up_to(12)


@pytest.mark.parametrize("kind", COPIES)
def test_gc_removes_a_copy_whose_writer_was_killed(new_rig, mqrl, kind):
    rig = new_rig(OFTEN)
    learner = rig.learner()
    rig.sender().train_and_save(2)
    mqrl("versions", "pin", 2)
    learner.stop()
    before, part = rig.objects.store.keys(""), next(iter(PARTS[kind]))
    rig.objects.store.put(rig.objects.key(Bundle.of(kind, 1, 0, {part: b"x"}), part), b"x")
    assert mqrl("versions", "gc", "--yes", "--json").json["removed"] == {"leftovers": 1}
    assert rig.objects.store.keys("") == before
