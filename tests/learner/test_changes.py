"""Live changes and curricula, with the real learner, collector and evaluator."""

from dataclasses import replace

import numpy as np
import pytest

from mqrl.collector.following import starting_config
from mqrl.config.curriculum import Stage
from mqrl.envs.metrics import EpisodeMetrics
from mqrl.errors import BadInput
from mqrl.fleet.revising import revise_only
from mqrl.learner.curriculum import why_over
from mqrl.run.changes import Place, is_live
from mqrl.run.configure import load_config
from mqrl.run.record import write_record
from mqrl.run.reports.changes import read_changes
from mqrl.run.stored.best import best_score
from mqrl.run.stored.orders import give_order
from mqrl.run.worker import Outcome
from mqrl.wire.segment import Segment, encode
from tests.support.in_process import InProcessRun, first_record
from tests.support.rig import BATCH, SEGMENT, Recorder
from tests.support.small_runs import (
    CONTINUOUS,
    DISCRETE,
    SEPARATE,
    assert_same_tensors,
    small_config,
)

STAGES = [{"kwargs": {"max_episode_steps": 3}, "until_return": 3}, {"kwargs": {"max_episode_steps": 5}}]


class RateRecorder(Recorder):
    """Its tags are the rate of each update."""

    lr = 1

    def apply_settings(self, config, of_policy):
        self.lr = int(config.algo.lr.at(0))

    def update(self, segments, updates, steps):
        return super().update([{"reward": np.array([[self.lr]])}], updates, steps)


def change(rig, settings, task=None, *, ordered=True):
    """Does what `mqrl set` does once it has checked the settings. New workers get the new record."""
    config, old = revise_only(settings, rig.record).config, rig.record
    rig.record = replace(old, config=config, changes=old.changes + 1, task=task or old.task)
    write_record(rig.objects, rig.record)
    if ordered:
        give_order(rig.objects, rig.broker, "set", revision=old.revision, changes=old.changes + 1)


def await_change(rig):
    rig.wait(lambda _: rig.saved().get("changes") == rig.record.changes)


def recorder_for(rig):
    trainer = RateRecorder()
    trainer.apply_settings(rig.record.config, {})
    return trainer


def test_lost_updates_are_repeated_at_the_rates_that_they_had(new_rig):
    rig = new_rig({"algo.lr": 1})
    learner, sender = rig.learner(recorder_for(rig)), rig.sender()
    sender.train(2)
    change(rig, {"algo.lr": 2})
    await_change(rig)
    sender.train(3)
    learner.kill()  # three updates after its last checkpoint
    change(rig, {"algo.lr": 3})
    learner = rig.replace(learner, recorder_for(rig))
    await_change(rig)
    sender.train(1)
    assert learner.trainer.tags == [1, 1, 2, 2, 2, 3]
    assert [(own["updates"], own["settings"]) for own in read_changes(rig.objects)] == [
        (2, {"algo.lr": [1, 2]}),
        (5, {"algo.lr": [2, 3]}),
    ]


def test_a_change_whose_command_was_killed_before_its_order_is_still_taken(new_rig):
    rig = new_rig({"algo.lr": 1, "checkpoint.every_s": 0.01})
    learner, sender = rig.learner(recorder_for(rig)), rig.sender()
    sender.train(1)
    change(rig, {"algo.lr": 2}, ordered=False)
    sender.train(1)
    await_change(rig)
    assert learner.trainer.lr == 2


def test_a_lower_limit_ends_a_run_and_a_higher_one_keeps_a_waiting_learner_going(new_rig):
    rig = new_rig({"stop.steps": 10 * BATCH})
    learner, sender = rig.learner(RateRecorder()), rig.sender()
    sender.train(2)
    change(rig, {"stop.steps": BATCH})
    assert learner.join() == Outcome.FINISHED
    change(rig, {"stop.steps": 3 * BATCH})
    learner = rig.learner(RateRecorder())
    await_change(rig)
    rig.wait_for(state="running")
    sender.train(1)
    assert learner.join() == Outcome.FINISHED


def test_new_kwargs_restart_nothing_drop_nothing_and_are_scored_afresh(new_rig):
    rig = new_rig({"env.kwargs.max_episode_steps": 6, "eval.every_s": 0.01, "eval.episodes": 2})
    workers = [rig.learner(RateRecorder()), rig.collector(), rig.evaluator()]
    rig.wait_for(return_mean=6, best_mean=6)
    change(rig, {"env.kwargs.max_episode_steps": 4}, task="second")
    await_change(rig)
    assert rig.wait(lambda status: status["return_mean"])["return_mean"] == 4
    rig.wait_for(return_mean=4, best_mean=4, dropped=0)
    assert len(rig.objects.bundles("pins")) >= 1
    assert all(worker.thread.is_alive() for worker in workers)


def test_a_curriculum_is_played_in_order_and_scored_on_its_last_stage(new_rig):
    stages = [STAGES[0], {"kwargs": {"max_episode_steps": 4}, "until_steps": 20 * BATCH}, STAGES[1]]
    rig = new_rig({"curriculum.stages": stages, "stop.target_return": 2, "eval.every_s": 0.01})
    rig.learner(), rig.evaluator()
    rig.wait_for(best_mean=5, curriculum={"stage": 1, "stages": 3})
    rig.collector()
    assert rig.wait_for(state="finished")["return_mean"] == 5  # though each earlier stage met the target
    second, third = read_changes(rig.objects)
    assert (second["why"], third["steps"] - second["steps"]) == ("return 3 over 100 episodes", 20 * BATCH)
    assert best_score(rig.objects)["mean"] == 5


def test_a_killed_learner_changes_stage_at_the_same_update_and_a_late_collector_starts_there(new_rig):
    rig = new_rig({"curriculum.stages": [STAGES[0], {**STAGES[0], "until_return": 4}, STAGES[1]]})
    learner, sender = rig.learner(), rig.sender()

    def send(value, version=None):
        for _ in range(BATCH // SEGMENT):
            played = version or sender.credit().version
            arrays = sender.arrays() | {"episodes": np.full((SEGMENT, 2), float(value))}
            sender.push(played.update, encode(Segment(played.number, sender.member.slot, arrays)))

    for updates in range(1, 8):
        earlier = sender.credit().version
        send(3)
        rig.wait_for(updates=updates)
    send(1000, earlier)  # played in the first stage, and consumed in the second
    expected = {"updates": 8, "return_mean": None, "curriculum": {"stage": 2, "stages": 3}}
    rig.wait_for(**expected)
    learner = rig.take_over(learner)
    rig.wait_for(**expected)
    assert Place.of(rig.fetch(rig.version(), "acting")).stage == 1
    learner.stop()
    assert [own["updates"] for own in read_changes(rig.objects)] == [7]

    assert starting_config(learner.job).env.kwargs == STAGES[0]["kwargs"]


@pytest.mark.parametrize(
    ("stage", "episodes", "length", "is_over"),
    [
        ({"until_return": 1}, 100, 5, True),
        ({"until_return": 1.01}, 100, 5, False),
        ({"until_return": 1}, 99, 5, False),
        ({"until_return": 1}, 10, 1000, True),
        ({"until_return": 1}, 9, 5000, False),
        ({"until_metric": {"is_success": 0.5, "-cost": 2}}, 100, 5, True),
        ({"until_metric": {"is_success": 0.6, "-cost": 2}}, 100, 5, False),
        ({"until_metric": {"is_success": 0.5, "-cost": 1.9}}, 100, 5, False),
        ({"until_metric": {"-length": 5}}, 100, 5, True),
        ({"until_metric": {"-never": 5}}, 100, 5, False),
        ({"until_return": 2, "until_steps": 50}, 0, 5, True),
        ({"until_steps": 51}, 100, 5, False),
    ],
)
def test_a_stage_ends_at_its_first_condition_on_enough_episodes(stage, episodes, length, is_over):
    numbers = [{"cost": 2.0} | ({"is_success": 1.0} if n % 2 else {}) for n in range(episodes)]
    metrics = EpisodeMetrics({"is_success": "last", "cost": "sum", "never": "last"})
    why = why_over(Stage(**stage), 50, ([1.0] * episodes, [length] * episodes, numbers), metrics)
    assert bool(why) == is_over


@pytest.mark.parametrize(
    ("stages", "complaint"),
    [
        ([{}, {}], "stage 1 of 2 would never end"),
        ([{"until_steps": 5}], "the last stage is the task itself"),
        ([{"until_retrun": 1}, {}], "until_return"),
        ([{"until_metric": {"is_sucess": 1}}, {}], "Did you mean 'is_success'"),
        ([{"until_metric": "is_success"}, {}], "as in {is_success = 0.9}"),
        ([{"until_steps": 1}] * 100 + [{}], "at most 100"),
    ],
)
def test_a_curriculum_that_cannot_work_is_refused_with_its_cause(stages, complaint):
    with pytest.raises(BadInput, match=complaint):
        load_config("CartPole-v1", {"curriculum.stages": stages})


def other_values(run):
    """Returns another value for each live setting of the run's algorithm."""
    names = [name for name in type(run.config.algo).model_fields if is_live(run.record, f"algo.{name}")]
    names = [name for name in names if name != "bc_alpha" or not run.record.mapping]  # maddpg refuses it
    table = run.config.table()["algo"]
    return {name: table[name] + 1 if type(table[name]) is int else 0.37 for name in names}


@pytest.mark.parametrize("algo", [*DISCRETE, *CONTINUOUS, "maddpg", "ppo of two policies"])
def test_a_trainer_that_takes_live_settings_learns_as_one_that_was_built_with_them(algo):
    def config(**settings):
        given = {f"algo__{name}": value for name, value in settings.items()}
        if algo in (*DISCRETE, *CONTINUOUS):
            return small_config("Pendulum-v1" if algo in CONTINUOUS else "CartPole-v1", algo, **given)
        return small_config("tests.support.staged_envs:Pair", algo.split()[0], policies=SEPARATE, **given)

    changed = InProcessRun(config())
    built = InProcessRun(config(**other_values(changed)))
    changed.learner.apply_settings(built.record)
    built.record.algorithm.apply_to_sampler(changed.sampler())
    for run in (changed, built):
        for _ in range(3):
            run.update(*run.batch())
    assert_same_tensors(changed.trainer.save(), built.trainer.save())
    assert_same_tensors(changed.acting(), built.acting())


def test_only_a_rate_that_would_stay_at_0_is_stretched_by_a_higher_limit():
    def lengths(lr):
        record = first_record(load_config("Acrobot-v1", {"stop.steps": 1000, "stop.minutes": 5} | lr))
        record = replace(record, origins={"typed": []})
        config = revise_only({"stop.steps": 5000}, record).config
        return config.algo.lr.steps, config.stop.minutes

    assert lengths({}) == (1000, 5)
    assert lengths({"algo.lr": {"kind": "linear", "start": 1e-3, "end": 0}}) == (5000, 5)
