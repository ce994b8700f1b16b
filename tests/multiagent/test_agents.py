"""What the moves of several agents become, from the environment to the learner."""

import numpy as np
import pytest

from mqrl.envs.batch import Misbehaved
from mqrl.errors import Corrupt
from mqrl.wire.tensors import under
from tests.support.small_runs import SEPARATE, assert_same_tensors, moves_of, multiagent_run

EARLY = [(0, 0, 1), (1, 1, 2), (2, 2, None)]
LATE = [(2, 12, 3), (3, 13, 4), (4, 14, 5), (5, 15, 6)]
ONE, ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


@pytest.mark.parametrize("length", [1, 4, 12])
@pytest.mark.parametrize("tidy", [True, False])
def test_agents_join_and_leave_wherever_segments_are_cut(length, tidy):
    run = multiagent_run("Shifts", kwargs={"tidy": tidy}, collector__envs=2, collector__segment_steps=length)
    segments = [run.collect() for _ in range(12 // length)]
    assert [moves_of(segments, column=n) for n in range(4)] == [EARLY * 2, LATE * 2] * 2
    assert sum(segment["steps"] for segment in segments) == 24
    assert np.concatenate([s["episodes"] for s in segments]).tolist() == [[(3 + 54) / 2, 6]] * 4


@pytest.mark.parametrize("length", [1, 2, 3, 10])
@pytest.mark.parametrize("truncates", [False, True])
def test_a_reward_on_anothers_turn_goes_to_the_move_that_earned_it(length, truncates):
    sizes = {"collector__envs": 1, "collector__segment_steps": length}
    run = multiagent_run("Turns", kwargs={"truncates": truncates}, policies=SEPARATE, **sizes)
    segments, end = [run.collect() for _ in range(30 // length)], 5 if truncates else None
    leaf = [leaf.name for leaf in run.record.spec.observation.leaves].index("observation")
    assert moves_of(segments, "0", leaf=leaf) == [(0, 100, 2), (2, 302, 4), (4, 4, end)] * 6
    assert moves_of(segments, "1", leaf=leaf) == [(1, 201, 3), (3, 403, end)] * 6
    assert np.concatenate([s["returns"] for s in segments]).tolist() == [[0, 406], [1, 604]] * 6


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize(("truncates", "low", "high"), [(True, 9, 11), (False, 2, 4.5)])
def test_only_a_truncation_bootstraps(algo, truncates, low, high):
    run = multiagent_run("Steady", algo, {"truncates": truncates}, collector__envs=2, algo__lr=0.03)
    run.train(120 if algo == "ppo" else 40)
    assert low < run.policy().value(ZERO) < high  # for ever, 1 a step is worth 1 / (1 - 0.9)


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
@pytest.mark.parametrize(
    ("env", "kwargs", "policies"),
    [("Turns", {}, {}), ("Shifts", {}, {}), ("Cues", {"count": 3, "playing": 2, "floats": ["p1"]}, SEPARATE)],
)
def test_the_learner_finds_the_log_probabilities_that_collectors_recorded(memory, env, kwargs, policies):
    run = multiagent_run(
        env, kwargs=kwargs, policies=policies, network__memory=memory, collector__segment_steps=7
    )
    run.train(5)
    segments = [run.collect() for _ in range(3)]
    for name in run.record.mapping:
        # A move that was open at the last update was made by the weights before it.
        batch, seen = run.evaluate(*segments[1:], policy=name or None)
        assert batch.logp[batch.valid].std() > 1e-3
        np.testing.assert_allclose(seen.logp[batch.valid], batch.logp[batch.valid], atol=2e-4)


@pytest.mark.parametrize("algo", ["ppo", "impala", "dqn", "td3", "maddpg"])
def test_masks_hold_for_an_agent_that_joins_later(algo):
    run = multiagent_run("Shifts", algo, {"masked": ["early", "late"]}, collector__segment_steps=5)
    run.train(4)  # the environment asserts that each action is legal
    assert all(np.isfinite(array).all() for array in run.state().values())
    assert [run.policy().act(ONE, mask=np.arange(3) == n)[0] for n in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("env", "kwargs", "complaint"),
    [
        ("Turns", {"no_options_at": 3}, "Agent 'o'.*mask"),
        ("Shifts", {"stranger": True}, "'stranger' is not in possible_agents"),
    ],
)
def test_an_environment_that_breaks_the_rules_is_told_which_agent(env, kwargs, complaint):
    with pytest.raises(Misbehaved, match=complaint):
        multiagent_run(env, kwargs=kwargs).collect()


@pytest.mark.parametrize(
    ("algo", "floats"), [("ppo", ["p1"]), ("impala", ["p1"]), ("dqn", []), ("sac", ["p0", "p1"])]
)
def test_separate_policies_learn_opposite_answers(algo, floats):
    run = multiagent_run("Cues", algo, {"floats": floats}, policies=SEPARATE, algo__gamma=0.1)
    charts = run.train(20)
    for name, answers in (("p0", [False, True]), ("p1", [True, False])):
        cues = (0, 1) if name in floats else (ZERO, ONE)
        assert [bool(run.policy(name).act(cue)[0] > 0) for cue in cues] == answers
        assert charts[f"policies/{name}/return"] > 2.2  # chance is 1.5


def test_a_shared_policy_learns_from_all_its_agents_and_no_others():
    policies = {"even": {"agents": ["p0", "p2"]}, "odd": {"agents": "p1"}}
    run = multiagent_run("Cues", kwargs={"count": 3}, policies=policies)
    run.train(20)
    state = run.state()
    assert (state["even/normalizer.count"], state["odd/normalizer.count"]) == (2 * run.steps, run.steps)
    assert (run.policy("even").act(ONE)[0], run.policy("odd").act(ONE)[0]) == (1, 0)


@pytest.mark.parametrize("algo", ["ppo", "dqn", "maddpg"])
def test_each_policy_has_its_own_settings_and_curves(algo):
    policies = {"p0": {"algo": {"lr": 1e-9}}, "p1": {"network": {"hidden": [5]}}}
    run = multiagent_run("Cues", algo, policies=policies)
    before, charts, after = run.version(), run.train(2), run.version()
    moved = [np.abs(after[f"{p}/policy.weight"] - before[f"{p}/policy.weight"]).max() for p in policies]
    assert moved[0] < 1e-6 < 1e-3 < moved[1]
    assert [after[f"{p}/policy.weight"].shape[1] for p in policies] == [16, 5]
    assert {f"policies/{p}/{curve}" for p in policies for curve in ("return", "value_loss")} <= charts.keys()


@pytest.mark.parametrize("algo", ["ppo", "dqn", "maddpg"])
def test_a_frozen_policy_plays_and_never_changes(algo):
    policies = {"p0": {}, "p1": {"frozen": True}}
    run = multiagent_run("Cues", algo, policies=policies, policy_map={"capacity": 1, "spill": "store"})
    before = run.version()
    run.train(3)
    run.restart()
    charts, after, segment = run.train(3), run.version(), run.collect()
    assert_same_tensors(under("p1/", after), under("p1/", before))
    assert (after["p0/policy.weight"] != before["p0/policy.weight"]).any()
    assert [name for name in charts if name.startswith("policies/p1/")] == ["policies/p1/return"]
    assert segment["episodes"][:, 0].tolist() == segment["returns"][::2, 1].tolist()  # the learners' alone


def test_a_policy_that_seldom_plays_is_trained_when_it_has():
    sizes = {"collector__envs": 1, "collector__segment_steps": 1, "algo__minibatches": 4}
    run = multiagent_run("Cues", kwargs={"count": 4, "playing": 1}, policies=SEPARATE, **sizes)
    run.train(30)
    state = run.state()
    assert sum(state[f"p{n}/normalizer.count"] for n in range(4)) == 30
    assert all(np.isfinite(array).all() for array in state.values())


def spoilt(segment, name, index, value):
    array = segment[name].copy()
    array[index] = value
    return {**segment, name: array}


def without(segment, name):
    return {key: array for key, array in segment.items() if key != name}


@pytest.mark.parametrize(
    ("algo", "spoil", "complaint"),
    [
        ("ppo", lambda s: spoilt(s, "0/obs.0", 0, np.nan), "for the policy 'p0', the observation has a NaN"),
        ("ppo", lambda s: spoilt(s, "0/choice", 0, 2), "outside the action space"),
        ("ppo", lambda s: without(s, "0/valid"), "0/valid is missing"),
        ("ppo", lambda s: without(s, "returns"), "'returns' is missing"),
        ("ppo", lambda s: {**s, "1/valid": s["0/valid"]}, "no policy that learns"),
        ("ppo", lambda s: {**without(s, "returns"), "/returns": s["returns"]}, "missing or unexpected"),
        ("ppo", lambda s: {**s, "/extra": s["returns"]}, "missing or unexpected"),
        ("ppo", lambda s: spoilt(s, "returns", (0, 0), 2), "names no policy"),
        ("ppo", lambda s: spoilt(s, "returns", (0, 1), 1e200), "impossible total"),
        ("ppo", lambda s: {**s, "returns": s["returns"].ravel()}, "'returns' is float64"),
        ("ppo", lambda s: spoilt(s, "steps", (), 5), "5 steps where its entry says 128"),
        ("maddpg", lambda s: spoilt(s, "joint/reward", 0, np.inf), "'reward' has a NaN or infinite"),
        ("maddpg", lambda s: spoilt(s, "joint/member", 0, 1), "'member' has a value that is out of range"),
        ("maddpg", lambda s: spoilt(s, "joint/1.choice", 0, -1), "out of range"),
        ("maddpg", lambda s: {**s, "joint/acts": s["joint/acts"][1:]}, "'acts' is bool"),
    ],
)
def test_a_corrupt_segment_is_refused_by_name(algo, spoil, complaint):
    run = multiagent_run("Cues", algo, policies={"p0": {}, "p1": {"frozen": True}})
    with pytest.raises(Corrupt, match=complaint):
        run.record.schema.check(spoil(run.collect()), 128)
