"""The five replay algorithms on environments whose answers are known."""

import numpy as np
import pytest

from mqrl.errors import BadInput
from tests.support.small_runs import fitting_action, small_run, steps_of

CRITICS = ["ddpg", "td3", "sac"]
MASKING = ["dqn", "rainbow", "ddpg", "td3"]


def decaying(updates):
    return {"kind": "linear", "start": 0.03, "end": 0.002, "steps": 128 * updates}


def trained(env, algo, updates, kwargs=None, **settings):
    rates = ("algo__lr", "algo__critic_lr") if algo in CRITICS else ("algo__lr",)
    run = small_run(env, algo, kwargs, **{**dict.fromkeys(rates, decaying(updates)), **settings})
    assert run.train(updates)["skipped"] == 0
    return run


def optimised(env, algo, updates, **settings):
    """For a reward that is curved in the action: a deeper critic, which leads its actor."""
    settings = {
        "network__activation": "relu", "network__hidden": [32, 32], "network__normalize_obs": False,
        "algo__minibatch_size": 64, "algo__samples_per_step": 4, "algo__warmup_steps": 512, "algo__lr": 0.002,
        "algo__critic_lr": {"kind": "linear", "start": 0.015, "end": 0.001, "steps": 128 * updates},
        **({"algo__actor_every_minibatches": 1} if algo == "sac" else {}), **settings,
    }  # fmt: skip
    return trained(env, algo, updates, **settings)


@pytest.mark.parametrize(("end", "low", "high"), [("truncated", 9.5, 10.5), ("terminated", 2, 3.5)])
def test_the_value_is_ten_under_truncation_and_not_under_termination(replay_algo, end, low, high):
    kwargs = {"end": end, "action": fitting_action(replay_algo)}
    more = {"algo__temperature": 1e-6} if replay_algo == "sac" else {}
    run = trained(
        "Constant", replay_algo, 20, kwargs, algo__target_tau=1, algo__target_every_minibatches=1, **more
    )
    assert low < run.policy().value([1]) < high


@pytest.mark.parametrize("algo", ["dqn", "rainbow"])
def test_each_arm_is_valued_at_its_prize(algo):
    policy = trained("Arms", algo, 15, {"prize": 1.5}, algo__reward_scale=2).policy()
    assert [policy.value([1], action=arm) for arm in (0, 1, None)] == pytest.approx([0, 1.5, 1.5], abs=0.1)


@pytest.mark.parametrize("algo", CRITICS)
def test_the_optimum_is_found_in_ranges_that_differ_fifty_fold(algo):
    run = optimised("Target", algo, 35)
    (action,) = run.best_action([1.0])
    assert (abs(action - [11.5, 0, 7]) <= [0.2, 0.004, 0]).all(), action  # a tenth of each range


@pytest.mark.parametrize("algo", CRITICS)
def test_unbounded_actions_need_a_setting_and_then_work(algo):
    with pytest.raises(BadInput, match=r"algo\.action_bounds.*--algo ppo"):
        small_run("UnboundedTarget", algo)
    run = optimised("UnboundedTarget", algo, 30, algo__action_bounds=[-1, 3])
    assert run.best_action([1.0])[0] == pytest.approx(2, abs=0.3)


def test_bounds_that_leave_an_action_no_room_are_refused():
    with pytest.raises(BadInput, match=r"algo\.action_bounds = \[-1, 1\] .* \[5, inf\]"):
        small_run("Strict", "sac", {"action": "one bound"}, algo__action_bounds=[-1, 1])
    run = small_run(
        "Strict", "sac", {"action": "one bound"}, algo__action_bounds=[-9, 9], algo__warmup_steps=999
    )
    actor = run.actor()
    (played,) = actor.act([np.zeros((2000, 1))], None, actor.blank_state(2000)).action
    np.testing.assert_allclose([played.min(0), played.max(0)], [[5, -9], [9, -7]], atol=0.05)


@pytest.mark.parametrize("algo", ["ddpg", "td3"])
def test_a_choice_and_floats_are_learned_together(algo):
    run = optimised("Shuffled", algo, 30)
    assert run.score(64) > 0.9


@pytest.mark.slow
def test_choices_are_learned_from_a_picture_and_a_symbol():
    run = optimised(
        "Lamp",
        "ddpg",
        35,
        algo__minibatch_size=32,
        algo__samples_per_step=2,
        algo__critic_lr=0.003,
        algo__lr=0.001,
    )
    assert run.score(32) == 2


@pytest.mark.parametrize("algo", MASKING)
def test_one_legal_action_of_500_is_all_that_is_played_in_warm_up_and_after(algo):
    run = small_run("OneLegal", algo, algo__warmup_steps=128, algo__samples_per_step=0.5)
    charts = run.train(3)
    assert (charts["gradient_steps"], charts["skipped"]) == (4, 0)
    assert all(np.isfinite(array).all() for array in run.trainer.save().values())
    assert run.score(8) > 0


@pytest.mark.parametrize("mask_in", ["info", "observation"])
def test_mixed_actions_train_where_the_last_mask_is_empty(mask_in):
    charts = small_run("MaskedCounter", "ddpg", {"mask_in": mask_in}).train(2)
    assert charts["skipped"] == 0
    assert np.isfinite(list(charts.values())).all()


@pytest.mark.parametrize(
    ("algo", "action"),
    [
        *((algo, "discrete of 300") for algo in MASKING),
        *(("td3", name) for name in ("multi-discrete 2x2", "multi-binary 2x3", "nested")),
        *((algo, name) for algo in ("ddpg", "sac") for name in ("scalar", "float16", "integers", "bools")),
        ("sac", "unbounded integers"),
    ],
)
def test_the_environment_gets_actions_in_their_declared_form(algo, action):
    more = {"algo__action_bounds": [-2.5, 4]} if "unbounded" in action else {}
    run = small_run("Strict", algo, {"action": action}, collector__envs=2, algo__warmup_steps=32, **more)
    assert run.train(3)["skipped"] == 0
    run.score(2)


@pytest.mark.parametrize("observation", ["nested", "10x10x4", "camera and joints"])
def test_any_observation_is_trained_on_in_the_dtype_that_it_came_in(replay_algo, observation):
    kwargs = {"observation": observation, "action": fitting_action(replay_algo)}
    run = small_run(
        "Strict", replay_algo, kwargs, collector__envs=2, collector__segment_steps=4, algo__minibatch_size=8
    )
    before, segment = run.trainer.save(), run.collect()
    assert run.update(segment)["skipped"] == 0
    for n, leaf in enumerate(run.remembered().obs):
        np.testing.assert_array_equal(leaf.numpy(), steps_of([segment], f"obs.{n}"), strict=True)
    for name, _ in run.trainer.network.named_parameters():
        assert (run.trainer.save()[name] != before[name]).any(), name
    run.collect()


@pytest.mark.parametrize(
    ("algo", "action", "other"),
    [
        ("dqn", "one float", "sac"),
        ("rainbow", "multi-discrete with starts", "td3"),
        ("dqn", "nested", "td3"),
        ("sac", "two", "dqn"),
        ("sac", "nested", "td3"),
    ],
)
def test_a_refusal_names_an_algorithm_that_can(algo, action, other):
    with pytest.raises(BadInput, match=f"{algo} needs .* Use --algo {other}"):
        small_run("Strict", algo, {"action": action})
    small_run("Strict", other, {"action": action}, collector__envs=1).train(1)


@pytest.mark.parametrize(
    ("algo", "settings", "complaint"),
    [
        ("dqn", {"network__memory": "gru"}, "cannot train network.memory; use --algo ppo"),
        ("dqn", {"algo__warmup_steps": 4001}, r"warmup_steps = 4,001 .*replay_steps = 4,000"),
        ("dqn", {"algo__replay_steps": 383}, "must hold three segments: 384"),
        ("impala", {"algo__temperature": 0.1}, r"(?s)algo\.temperature.*sac"),
        ("rainbow", {"algo__value_range": [1, 1]}, r"\[lowest, highest\]"),
        ("sac", {"algo__action_bounds": [1, -1]}, r"\[low, high\]"),
    ],
)
def test_settings_that_cannot_work_are_refused(algo, settings, complaint):
    with pytest.raises(BadInput, match=complaint):
        small_run("Counter", algo, **settings)


def test_a_replay_too_large_for_memory_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr("mqrl.training.host.memory_bytes", lambda: 2e9)
    # 9e8 rows, of 4 bytes each for observation, choice and reward, 8 for a link, 2 of flags and 10 besides.
    with pytest.raises(BadInput, match=r"about 28\.8 GB.* 2\.0 GB.*algo\.replay_steps below 44,444,444"):
        small_run("Counter", "dqn", algo__replay_steps=800_000_000)
