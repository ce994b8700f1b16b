"""The learner and the evaluator across a change of task, and across a change of one setting."""

from dataclasses import replace

import numpy as np

from mqrl.run.stored.best import best
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.worker import Outcome
from mqrl.wire.segment import Segment, encode
from tests.learner.test_target_watcher import skill  # noqa: F401
from tests.support.rig import BATCH, DQN, OFTEN, SEGMENT


def change_task(rig):
    rig.record = replace(rig.record, task="second")
    rig.revise()


def with_returns(sender, value):
    arrays = sender.arrays()
    arrays["episodes"] = np.full((8, 2), float(value))
    return sender.payload(arrays)


def test_segments_of_the_old_task_are_dropped_even_if_they_are_ahead_of_the_checkpoint(new_rig):
    rig = new_rig({"staleness.max_lag": 100})
    learner, old = rig.learner(), rig.sender()
    old.train(1)
    learner.stop()
    learner = rig.learner()
    old.train(3)
    late = old.credit().version.update
    learner.kill()  # three updates after its last checkpoint

    change_task(rig)
    learner = rig.take_over(learner)
    old.push(late, with_returns(old, 500))
    rig.wait_for(dropped=3 * BATCH + SEGMENT, return_mean=None)
    new = rig.sender()
    for _ in range(BATCH // SEGMENT):
        credit = new.credit()
        arrays = new.arrays() | {"episodes": np.full((8, 2), 7.0)}
        new.push(credit.version.update, encode(Segment(credit.version.number, new.member.slot, arrays)))
    rig.wait_for(consumed=2 * BATCH, return_mean=7.0, lost=0)


def test_a_high_score_on_the_old_task_neither_ends_a_judged_run_nor_stays_best(new_rig, skill):  # noqa: F811
    rig, skill.level = new_rig({**DQN, "eval.every_s": 0.01, "stop.target_return": 100}), 200.0
    learner, evaluator = rig.learner(), rig.evaluator()
    assert [learner.join(), evaluator.join()] == [Outcome.FINISHED] * 2
    old_best = best(rig.objects)[0].number

    change_task(rig)  # as by a command that was killed before it had pinned the best
    skill.level, learner, evaluator = 10.0, rig.learner(), rig.evaluator()
    rig.wait_for(state="running")  # the change of task counts as an update
    rig.sender().train(1)
    rig.wait_for(state="running", best_mean=10.0)
    assert best(rig.objects)[0].number > old_best
    assert [pin.number for pin in rig.objects.bundles("pins")] == [old_best]


def test_the_minutes_go_on_across_a_change_of_one_setting_and_start_again_with_a_new_command(new_rig):
    rig = new_rig({**OFTEN, "stop.minutes": 0.01})
    assert rig.learner().join() == Outcome.FINISHED
    spent_s = rig.saved()["learner_seconds"]

    rig.record = replace(rig.record, clock_from=rig.record.revision)
    rig.revise()
    assert rig.learner().join() == Outcome.FINISHED
    progress = newest_state(rig.objects)["progress"]
    assert progress["earlier_s"] == 0
    assert progress["seconds"] >= spent_s

    rig.record = replace(rig.record, clock_from=0)
    rig.revise()
    assert rig.learner().join() == Outcome.FINISHED
    assert newest_state(rig.objects)["progress"]["earlier_s"] == progress["seconds"]
