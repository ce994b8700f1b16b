from types import SimpleNamespace

import numpy as np
import pytest

from mqrl.acting.evaluation import Score
from mqrl.run.stored.best import best
from mqrl.run.stored.versions import load_version
from mqrl.run.worker import Outcome
from tests.support.rig import DQN

JUDGED = {**DQN, "eval.every_s": 0.01, "stop.target_return": 100}


@pytest.fixture
def skill(monkeypatch):
    """Every episode that the evaluator plays returns `skill.level`."""

    def play(envs, actor, episodes, *_):
        return Score([skill.level] * episodes, [1] * episodes, 0, [{}] * episodes)

    skill = SimpleNamespace(level=10.0)
    monkeypatch.setattr("mqrl.evaluator.scoring.play", play)
    return skill


def wait_for_score(rig):
    number = rig.version().number
    rig.wait(lambda _: any(bundle.number == number for bundle in rig.objects.bundles("scores")))


def test_the_version_that_the_evaluator_passes_ends_the_run_and_is_best(new_rig, skill):
    rig = new_rig(JUDGED)
    learner, evaluator, sender = rig.learner(), rig.evaluator(), rig.sender()
    sender.train(2)
    wait_for_score(rig)
    rig.wait_for(state="running", best_mean=10.0)
    skill.level = 100.0
    sender.train(1)
    assert [learner.join(), evaluator.join()] == [Outcome.FINISHED] * 2
    status = rig.wait_for(state="finished", best_mean=100.0, updates=3)
    assert load_version(rig.objects, "best")[0] == status["version"]
    assert rig.saved()["reached"] is True


def test_training_episodes_above_the_target_do_not_end_a_replay_run(new_rig):
    rig = new_rig(JUDGED)
    rig.learner()
    sender = rig.sender()
    for _ in range(14):
        arrays = sender.arrays()
        arrays["episodes"] = np.full((8, 2), 500.0)
        sender.push(sender.credit().version.update, sender.payload(arrays))
    rig.wait_for(episodes=112, return_mean=500.0)
    sender.train(1)
    rig.wait_for(state="running", best_mean=None)


def test_a_verdict_given_while_no_learner_lived_ends_the_run_even_if_redis_has_lost_it(new_rig, skill):
    rig = new_rig(JUDGED)
    learner = rig.learner()
    rig.sender().train(1)
    learner.kill()
    skill.level, evaluator = 200.0, rig.evaluator()
    rig.wait(lambda _: best(rig.objects))
    evaluator.kill()
    rig.broker.command("HDEL", rig.broker.keys["tally"], "best")
    assert rig.replace(learner).join() == Outcome.FINISHED
    rig.wait_for(state="finished", best_mean=200.0)


def test_a_lucky_score_of_few_episodes_neither_ends_a_resumed_run_nor_hides_its_verdict(new_rig, skill):
    rig, skill.level = new_rig({**DQN, "eval.every_s": 0.01, "eval.episodes": 2}), 500.0
    learner, evaluator = rig.learner(), rig.evaluator()
    rig.sender().train(1)
    rig.wait(lambda _: best(rig.objects))
    evaluator.kill(), learner.stop()

    rig.revise({"eval.episodes": 20, "stop.target_return": 100})
    learner, skill.level = rig.learner(), 150.0
    rig.sender().train(1)
    rig.evaluator()
    assert learner.join() == Outcome.FINISHED
    status = rig.wait_for(best_mean=150.0, updates=2)
    assert load_version(rig.objects, "best")[0] == status["version"]
