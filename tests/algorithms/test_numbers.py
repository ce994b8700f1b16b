"""With no settings, every algorithm learns the same whatever the size of the numbers."""

import numpy as np
import pytest
import torch

from mqrl.acting.forward import open_session
from mqrl.nets.export import to_onnx
from tests.support.parts import network_for
from tests.support.scheduling import slow_except
from tests.support.small_runs import CONTINUOUS, DISCRETE, assert_same_tensors

pytestmark = pytest.mark.filterwarnings("error")

PAIR = "tests.support.awkward_multiagent_envs:Pair"
CUES = np.eye(2)
ON_POLICY = DISCRETE[:4]
# Fewer and smaller gradient steps than by default, which only makes a task harder.
LIGHT = {"sac": {"algo.minibatch_size": 128, "algo.samples_per_step": 32}}


def units(algo):
    """Rewards at either end of the range, and observations at a seeded shift and scale."""
    rng = np.random.default_rng(list(algo.encode()))
    for reward in (1e-6, 10 ** rng.uniform(-6, 6), 1e6):
        spread = float(10 ** rng.uniform(-9, 9))
        yield {"reward": float(reward), "spread": spread, "shift": spread * rng.uniform(-1000, 1000)}


def answers(run, shift=0.0, spread=1.0, **_):
    shape = run.record.spec.observation.leaves[0].shape
    return [np.ravel(run.policy().act(np.resize(shift + spread * cue, shape))[0])[0] for cue in CUES]


@pytest.mark.parametrize("algo", slow_except([*DISCRETE, *CONTINUOUS, "maddpg"], "ppo", "dqn"))
def test_the_policy_is_the_same_in_any_units_and_values_read_in_the_users(default_run, algo):
    continuous = algo not in DISCRETE
    env, kind = (PAIR, {"kind": "Units"}) if algo == "maddpg" else ("Units", {})
    steps = {"maddpg": 5000, "ddpg": 3000, "td3": 3000, "sac": 1600}.get(
        algo, 10_000 if algo in ON_POLICY else 2000
    )
    values = []
    for own in units(algo):
        run = default_run(env, algo, continuous=continuous, **kind, **own).train_to(steps)
        assert answers(run, **own) == (pytest.approx([-0.5, 0.5], abs=0.2) if continuous else [0, 1]), own
        if algo not in ("ars", "maddpg"):
            values.append(run.policy().value(own["shift"] + own["spread"] * CUES[0]) / own["reward"])
    assert values == pytest.approx(values[:1] * len(values), rel=0.2)
    assert all(1 < value < 12 for value in values)


def test_alphazero_finds_the_same_moves_in_any_units(default_run):
    for own in units("alphazero"):
        policy = (
            default_run(
                "tests.support.awkward_multiagent_envs:Taking", "alphazero", {"algo.simulations": 8}, **own
            )
            .train_to(2000)
            .policy()
        )
        seen = [
            np.r_[own["shift"] + own["spread"] * np.eye(6)[left], seat]
            for left, seat in ((5, 0), (4, 1), (2, 0))
        ]
        assert [policy.act(obs, mask=[1, 1])[0] for obs in seen] == [1, 0, 1]
        assert 0.2 < policy.value(seen[0]) / own["reward"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "a3c", "dqn"])
def test_a_board_in_any_units_is_learned_and_exported_alike(default_run, algo):
    *_, own = units(algo)
    run = default_run("Units", algo, shape=[4, 5, 2], **own).train_to(2000 if algo == "dqn" else 4000)
    assert run.record.net_spec.images
    assert answers(run, **own) == [0, 1]
    network = network_for(run.record.net_spec)
    network.load_arrays(run.version())
    boards = np.float32([np.resize(own["shift"] + own["spread"] * cue, (4, 5, 2)) for cue in CUES])
    assert open_session(to_onnx(run.record.net_spec, network, {})).run(None, {"obs": boards})[0].tolist() == [
        0,
        1,
    ]
    (seen,) = network.inputs([torch.from_numpy(np.concatenate([boards, 1e6 * boards]))])[1]
    assert seen.abs().max() == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e3, 1e6, 1e-4])
def test_sac_earns_nearly_the_best_at_any_scale(default_run, scale):
    run = default_run("Scaled", "sac", scale=scale)
    # One version's score wanders by 0.3 or so, and where it is at a given step depends on the CPU's rounding.
    assert np.mean([run.train_to(steps).score() for steps in range(1500, 2501, 250)]) > 9.4 * scale


@pytest.mark.slow
def test_a_categorical_critics_range_follows_the_returns(default_run):
    run = default_run("Jackpot", "rainbow").train_to(3000)
    assert run.score() == 1000
    assert 400 < run.policy().value(CUES[0]) < 1000


@pytest.mark.slow
def test_an_explicit_range_and_scale_keep_their_meaning(default_run):
    run = default_run("Jackpot", "rainbow", {"algo.value_range": [0, 50]}).train_to(1500)
    assert 45 < run.policy().value(CUES[0]) <= 50.001
    run = default_run("Jackpot", "rainbow", {"algo.value_range": [0, 2], "algo.reward_scale": 0.01}).train_to(
        1500
    )
    assert 180 < run.policy().value(CUES[0]) <= 200.001
    assert run.trainer.replay.at(np.arange(8), np.ones(8)).reward.max() <= 3


@pytest.mark.parametrize("algo", ["dqn", "rainbow", "td3", "sac"])
def test_values_stay_as_they_were_when_the_unit_and_the_range_change(default_run, algo):
    run = default_run("Units", algo, LIGHT.get(algo), continuous=algo in CONTINUOUS).train_to(1600)
    before, unit = run.policy().value(CUES[0]), run.trainer.scale.unit
    segments = run.batch() + (run.batch() if algo == "sac" else [])  # 128 steps under each algorithm
    run.trainer.remember([{**segment, "reward": 6 * segment["reward"]} for segment in segments])
    assert run.trainer.scale.unit > 1.5 * unit
    assert run.policy().value(CUES[0]) == pytest.approx(before, rel=0.15 if algo == "rainbow" else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("algo", [*DISCRETE, "sac"])
def test_an_action_that_pays_more_but_rarely_costs_far_more_is_avoided(default_run, algo):
    run = default_run("Risky", algo, LIGHT.get(algo), continuous=algo == "sac").train_to(
        {"sac": 16_000}.get(algo, 100_000 if algo in ON_POLICY else 5000)
    )
    if algo == "sac":
        assert max(answers(run)) < -0.5
    else:
        assert answers(run) == [0, 0]
    if algo in ON_POLICY:
        policy = run.policy()
        assert np.mean([policy.act(CUES[n % 2], deterministic=False)[0] for n in range(400)]) < 0.08


@pytest.mark.parametrize("algo", ON_POLICY[:3])
def test_play_stays_random_until_the_first_reward(default_run, algo):
    run = default_run("Units", algo, reward=0.0).train_to(20_000)
    assert float(run.charts["entropy"]) == pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.parametrize("algo", slow_except([*ON_POLICY, "dqn"], "ppo"))
def test_a_feature_that_grows_a_thousandfold_is_followed(default_run, algo):
    policy = default_run("Growing", algo).train_to(25_000 if algo in ON_POLICY else 5000).policy()
    assert [policy.act([x])[0] for x in (1000, 2000)] == [0, 1]


@pytest.mark.parametrize("algo", slow_except([*DISCRETE, "sac", "maddpg"], "ppo", "dqn"))
@pytest.mark.parametrize(("field", "size"), [("observation", 1e6), ("reward", -1e9)])
def test_a_wild_value_is_named_and_spoils_no_algorithm(default_run, algo, field, size, caplog):
    env, kind = (PAIR, {"kind": "OnceWild"}) if algo == "maddpg" else ("OnceWild", {})
    run = default_run(
        env, algo, LIGHT.get(algo), continuous=algo not in DISCRETE, field=field, size=size, **kind
    )
    run.train_to(5000 if algo in (*ON_POLICY, "maddpg") else 2500)
    assert f"{size:g}" in caplog.text
    assert answers(run) == ([0, 1] if algo in DISCRETE else pytest.approx([-0.5, 0.5], abs=0.3))


@pytest.mark.parametrize(
    ("algo", "shape"),
    [
        ("ppo", [4, 5, 2]),
        ("a3c", [4, 5, 2]),
        ("ars", [2]),
        ("rainbow", [4, 5, 2]),
        ("sac", [2]),
        ("maddpg", [2]),
    ],
)
def test_a_killed_learner_has_the_same_scales_and_makes_the_same_updates(default_run, algo, shape):
    env, kind = (PAIR, {"kind": "OnceWild"}) if algo == "maddpg" else ("OnceWild", {})
    settings = {} if algo in ON_POLICY else {"algo.warmup_steps": 256, "algo.samples_per_step": 2}
    given = {"continuous": algo not in DISCRETE, "field": "reward", "size": -1e9, "shape": shape, **kind}
    steady, killed = (default_run(env, algo, settings, **given) for _ in range(2))
    for _ in range(6):
        segments = steady.batch()
        killed.restart()
        for run in (steady, killed):
            run.update(*segments)
    assert_same_tensors(steady.trainer.save(), killed.trainer.save())
    assert_same_tensors(steady.version(), killed.version())
