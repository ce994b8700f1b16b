"""The parts of `sac`'s recipe: distributions, unit weights, the second core, and held actions."""

from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from mqrl.algorithms.sac import trainer as sac_trainer
from mqrl.training import second_core
from tests.support.small_runs import assert_same_tensors, small_run

FOLLOWING = {"algo__reward_scale": None, "algo__n_steps": 1}


def sure_of(critic, *atoms):
    """Makes each critic put all its weight on one atom, whatever it sees."""
    weight, bias = critic.head
    weight.data.zero_()
    bias.data.fill_(-50)
    for own, atom in zip(bias.data, atoms, strict=True):
        own[0, atom] = 0


def test_the_target_is_the_lower_critics_distribution_moved_by_the_reward():
    run = small_run("Constant", "sac", {"action": "one float"}, algo__gamma=0.5, algo__n_steps=1)
    run.trainer.remember([run.collect()])
    critic, batch = run.trainer.target.critic, run.remembered()
    sure_of(critic, 9, 5)
    targets = run.trainer.targets(batch)
    assert (batch.discount > 0).any()
    np.testing.assert_allclose(targets.sum(1), 1, rtol=1e-5)
    expected = batch.reward + batch.discount * critic.support[5]
    np.testing.assert_allclose(targets @ critic.support, expected, rtol=1e-4)
    assert (targets > 1e-6).sum(1).max() <= 2


def test_values_stay_as_they_were_when_larger_rewards_widen_the_atoms():
    run = small_run("Constant", "sac", {"action": "one float"}, algo__atoms=201, **FOLLOWING)
    run.train(2)
    trainer, batch = run.trainer, run.remembered()
    trainer.network.critic.head[1].data[:] = -((torch.arange(201) - 120) / 15).square()

    def values_and_top():
        with torch.no_grad():
            q = trainer.network.q(batch.obs, batch.continuous).mean()
        return float(q) * trainer.scale.unit, float(trainer.network.critic.support[-1]) * trainer.scale.unit

    (before, top), richer = values_and_top(), run.collect()
    trainer.remember([{**richer, "reward": 3 * richer["reward"]}])
    after, wider = values_and_top()
    assert wider > 1.5 * top
    assert after == pytest.approx(before, rel=0.02)


def test_normalised_units_keep_weights_of_length_one_as_they_learn():
    run = small_run("Features", "sac", network__hidden=[16, 8], network__layer_norm=True)
    before = {name: array.copy() for name, array in run.trainer.save().items()}
    run.train(2)
    after = run.trainer.save()
    names = [n for n in after if n.startswith(("encoder.", "critic.weights")) and after[n].ndim > 1]
    names.remove("critic.weights.2")  # the head, which is not normalised
    assert len(names) == 4
    for name in names:
        assert not np.allclose(before[name], after[name])
        np.testing.assert_allclose(np.linalg.norm(after[name], axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(("every", "actor_steps"), [(1, 8), (2, 4), (4, 2)])
def test_the_actor_steps_once_for_so_many_steps_of_the_critics(every, actor_steps):
    run = small_run("Features", "sac", algo__actor_every_minibatches=every)
    assert run.train(1)["gradient_steps"] == 8
    assert run.trainer.save()["optimizer.actor.steps.log_temperature"] == actor_steps


def test_the_temperature_learns_at_its_multiple_of_the_actors_rate():
    run = small_run("Features", "sac", algo__temperature_lr_ratio=5, algo__actor_every_minibatches=8)
    before = {name: array.copy() for name, array in run.trainer.save().items()}
    run.train(1)  # Adam's first step is as long as its rate
    moved = [
        np.abs(run.trainer.save()[name] - before[name]).max() for name in ("log_temperature", "policy.bias")
    ]
    assert moved == pytest.approx([0.05, 0.01], rel=1e-3)


def test_neither_a_second_core_nor_its_death_changes_a_bit_of_what_is_learned(monkeypatch, caplog):
    saved = []
    for pays in (False, True):
        monkeypatch.setattr(second_core, "pays", lambda *_, pays=pays: pays)
        before = set(psutil.Process().children())
        run = small_run("Features", "sac", network__activation="relu", network__layer_norm=True)
        run.train(2)
        started = set(psutil.Process().children()) - before
        assert len(started) == pays
        assert not caplog.messages
        for process in started:
            process.kill()
        saved.append({"entropy": run.train(2)["entropy"], **run.trainer.save()})
    assert_same_tensors(*saved)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"network__layer_norm": True, "network__hidden": [16, 8, 12]},
        {"algo__atoms": 1, "algo__critics": 3, "network__hidden": [16, 8]},
        {"algo__atoms": 1, "algo__loss": "huber", "algo__reward_scale": 30, "network__layer_norm": True},
        {"algo__critics": 1, "network__hidden": []},
    ],
    ids=str,
)
def test_the_step_that_is_written_out_in_numpy_equals_autograds(monkeypatch, settings):
    given = {"network__activation": "relu", "algo__prioritized": True, "algo__optimizer": "sgd", **settings}
    fast = small_run("Features", "sac", **given)
    fast.train(2)
    fast.trainer.network.policy.bias.data[-1] += 2  # which puts some deviations past their bound
    batch = fast.remembered()
    batch = replace(batch, weight=torch.linspace(0.1, 1, len(batch.weight)))
    monkeypatch.setattr(sac_trainer, "suits", lambda *_: False)
    slow, found = small_run("Features", "sac", **given), []
    slow.trainer.restore(fast.trainer.save())
    for trainer in (fast.trainer, slow.trainer):
        trainer.rng = np.random.default_rng(0)
        found.append(trainer.learn(batch) | trainer.settle() | trainer.save())  # SGD's state has the gradient
    assert "entropy" in found[0]
    assert [each["value_loss"].requires_grad for each in found] == [False, True]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


def test_a_held_action_lasts_for_n_steps_with_a_chance_that_falls_as_one_over_n():
    actor = small_run("Counter", "sac", {"action": "one float"}, algo__warmup_steps=1).actor()
    state, actions = actor.blank_state(8000), []
    for _ in range(5):
        decision = actor.act([np.ones((len(state), 1), np.float32)], None, state)
        state = decision.state
        actions.append(decision.continuous[:, 0])
    lengths = (np.array(actions) == actions[0]).cumprod(0).sum(0)
    odds = 1 / np.arange(1, 5)
    assert np.bincount(lengths)[1:] / len(lengths) == pytest.approx(odds / odds.sum(), abs=0.02)


def orders_after_each(rewards, terminated=False, **settings):
    """(holding, warming up) after each segment of 128 steps, which pays one of `rewards` at every step."""
    run, found = small_run("Counter", "sac", {"action": "one float"}, **settings), []
    for reward in rewards:
        segment = dict(run.collect())
        segment["reward"] = np.full_like(segment["reward"], reward)
        segment["terminated"] = np.zeros_like(segment["terminated"])
        segment["terminated"][-1, 0] = terminated
        run.trainer.remember([segment])
        orders = run.actor().exploration
        found.append((orders["holding"], orders["warming_up"]))
    return found


def test_actions_are_held_for_half_the_warm_up():
    assert orders_after_each([0, 1, 2, 1], algo__warmup_steps=512) == [(1, 1), (0, 1), (0, 1), (0, 0)]


@pytest.mark.parametrize("usual", [0, -1, 0.1])
def test_actions_are_held_past_the_warm_up_until_a_reward_differs(usual):
    found = orders_after_each([usual] * 3 + [1, usual], algo__warmup_steps=64)
    assert found == [(1, 1)] * 3 + [(0, 0)] * 2


@pytest.mark.parametrize(("reward", "holding"), [(-1, 0), (0, 1)])
def test_an_episodes_end_is_something_to_learn_from_only_if_steps_pay_or_cost(reward, holding):
    assert orders_after_each([reward], terminated=True, algo__warmup_steps=64) == [(holding, holding)]


def test_a_run_that_starts_from_weights_plays_them_though_it_has_seen_no_reward():
    assert orders_after_each([0], algo__warmup_steps=64, start__run="trained") == [(0, 0)]
