"""What the probe makes of goal environments, and what a run then chooses."""

import functools
import logging
import math

import pytest
from gymnasium import spaces

from mqrl.errors import BadInput
from mqrl.fleet import choosing
from mqrl.fleet.revising import revise
from tests.fleet.test_choosing import BOX, CHEAP, DISCRETE, Runs
from tests.support import goal_envs
from tests.support.probing import probed
from tests.support.scheduling import slow_except

ENVS = goal_envs.__name__
USABLE, WRONG, DOUBTED = (
    {"obstacle": why, "sure": why != "doubt", "time_limit": 50} for why in (None, "it is wrong", "doubt")
)


def doubling(what):
    return [{"name": f"{ENVS}:Doubling", "kwargs": {"what": what}}]


@pytest.mark.parametrize(
    ("env", "kwargs", "wrappers", "status", "text"),
    slow_except(
        [
            ("Walk", {}, [], "ok", "episodes end at their goal"),
            ("Walk", {"goal": 50}, [], "ok", "until one is seen not to"),
            ("Walk", {"ends": False}, ["FlattenObservation"], "ok", "episodes go on at their goal"),
            ("Announcing", {}, [], "ok", "compute_terminated says"),
            ("Walk", {"fault": "other reward"}, [], "failed", "of -1.01 where compute_reward gives -0.01"),
            ("Walk", {"fault": "bonus"}, [], "failed", "where compute_reward gives"),
            ("Announcing", {"fault": "false end", "ends": False}, [], "failed", "did not terminate"),
            ("Broken", {}, [], "failed", "failed with KeyError('never given')"),
            (
                "OffTheGrid",
                {},
                [],
                "failed",
                "achieved_goal cannot stand in for desired_goal (The observation",
            ),
            ("Near", {"goal": 50, "tells": False}, [], "ok", "go on at their goal, until one is seen not to"),
            ("Walk", {"fault": "own goal"}, [], "warning", "the same whatever its desired_goal"),
            ("Unpaid", {}, [], "warning", "or the method compute_reward"),
            ("hidden_vector", {}, [], "warning", "hides its copies"),
            ("Walk", {}, doubling("reward"), "warning", "turned a reward of -0.01 into -0.02"),
            (
                "Walk",
                {"goal": 50},
                doubling("success"),
                "warning",
                "changes the reward for reaching the goal",
            ),
            ("Walk", {}, ["NormalizeReward"], "warning", "turned a reward"),
            ("Walk", {}, doubling("goals"), "warning", "changes observations in a way"),
            ("Walk", {}, ["FlattenObservation", "NormalizeObservation"], "warning", "or remove it"),
        ],
        ("Walk", {}, [], "ok", "episodes end at their goal"),
        ("Walk", {"fault": "bonus"}, [], "failed", "where compute_reward gives"),
    ),
)
def test_the_probe_names_what_keeps_steps_from_being_relabelled(
    env, kwargs, wrappers, status, text, monkeypatch
):
    monkeypatch.setattr("mqrl.checks.probe.BRIEF", (80, math.inf))  # however busy the host is
    found = probed(f"{ENVS}:{env}", {"env.wrappers": wrappers, "collector.envs": 1}, **kwargs)
    (finding,) = (own for own in found["findings"] if own["name"] == "goals")
    assert (finding["status"], text in finding["text"]) == (status, True), finding
    assert (found["goals"]["obstacle"] is None) == (status == "ok")
    assert found["goals"]["time_limit"] == (goal_envs.LENGTH if status == "ok" else 0)


def test_truncations_at_several_times_are_no_time_limit():
    assert probed(f"{ENVS}:Straying", {"collector.envs": 1}, goal=50)["goals"]["time_limit"] == 0
    assert probed("tests.support.awkward_envs:Cue", {"collector.envs": 1})["goals"] is None


@pytest.mark.parametrize(("env", "wrappers"), [("Telling", []), ("Walk", [f"{ENVS}:Hinting"])])
def test_a_goal_that_is_elsewhere_in_the_observation_too_is_named(record, caplog, env, wrappers):
    found = probed(f"{ENVS}:{env}", {"collector.envs": 1, "env.wrappers": wrappers})
    assert record(findings=found["findings"]).config.hindsight
    assert "observation['observation'] holds the goal too" in caplog.text


@pytest.fixture
def record(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mqrl")
    monkeypatch.setattr(choosing, "host_has_gpu", lambda: False)
    return functools.partial(Runs(tmp_path / "runs"), step=CHEAP, goals=USABLE)


@pytest.mark.parametrize(
    ("given", "action", "name"),
    [
        ({}, DISCRETE, "dqn"),
        ({"algo.hindsight": "Auto"}, BOX, "sac"),
        ({}, spaces.MultiDiscrete([2, 2]), "td3"),
        ({"algo.replay_steps": 9000}, spaces.MultiBinary(2), "td3"),
        ({"algo.name": "ddpg"}, BOX, "ddpg"),
        ({"algo.replay_steps": 9000}, DISCRETE, "dqn"),
    ],
)
def test_goals_get_a_replay_with_hindsight_however_cheap_their_steps(record, caplog, given, action, name):
    config = record(given, action).config
    assert (config.algo.name, config.algo.hindsight, config.algo.n_steps, config.algo.gamma) == (
        name,
        True,
        1,
        0.98,
    )
    assert "Chose algo.hindsight = true, as the environment has goals." in caplog.messages


def test_a_run_does_without_where_it_must_or_is_told_to_and_says_why(record, caplog):
    assert record({"network.memory": "gru"}, run="memory").config.algo.name == "ppo"
    assert "the environment has goals, but a replay would refuse" in caplog.text
    assert record(goals=WRONG, run="auto").config.algo.name == "ppo"
    assert "there can be no hindsight, as it is wrong." in caplog.text
    assert record({"algo.name": "dqn"}, goals=WRONG, run="dqn").config.algo.hindsight is False
    assert "Chose algo.hindsight = false, as it is wrong." in caplog.messages
    told = record({"algo.hindsight": "false"}, run="told").config.algo
    assert (told.hindsight, told.n_steps, told.gamma) == (False, 3, 0.99)
    assert record({"algo.hindsight": True}, goals=DOUBTED, run="sure").config.hindsight
    for goals, why in ((WRONG, "is true, but it is wrong"), (None, "needs a Python environment")):
        with pytest.raises(BadInput, match=why):
            record({"algo.hindsight": True}, goals=goals)


def test_only_a_run_that_could_have_hindsight_tries_it():
    def seeks(given):
        return choosing.seeks_goals(revise(f"{ENVS}:Walk", given, None))

    assert all(map(seeks, [{}, {"algo.name": "dqn"}, {"algo.hindsight": True}]))
    assert not any(map(seeks, [{"algo.name": "ppo"}, {"algo.entropy": 0}, {"algo.hindsight": False}]))


@pytest.mark.slow
def test_check_does_not_fail_by_a_compute_reward_that_the_run_would_never_call(shell):
    assert shell.run("check", f"{goal_envs.__file__}:Broken", "--algo", "ppo", "--json").json["ok"]


def test_a_run_that_learns_offline_from_demonstrations_does_without(record, monkeypatch):
    monkeypatch.setattr("mqrl.fleet.prepare.check_demonstrations", lambda *_, **__: "")
    offline = {"algo.offline": True, "start.demos": f"{ENVS}:onwards"}
    algo = record(offline).config.algo
    assert (algo.hindsight, algo.n_steps, algo.gamma) == (False, 3, 0.99)
    with pytest.raises(BadInput, match="is true, but an offline run has only its demonstrations"):
        record({**offline, "algo.hindsight": True}, run="told")


def test_a_change_that_stands_in_the_way_of_a_runs_hindsight_is_refused(record):
    record()
    with pytest.raises(BadInput, match="but it is wrong. To do without hindsight, pick another --run"):
        record({"env.kwargs.edited": 1}, goals=WRONG)
    assert record().config.env.kwargs == {}


def test_a_resume_never_chooses_again(record):
    record(run="on")
    assert record({"algo.hindsight": "auto"}, run="on").config.hindsight
    record({"algo.name": "dqn"}, goals=None, run="off")  # as a run from before the setting has it
    for given in ({"env.kwargs.edited": 1}, {"algo.hindsight": "auto"}, {"algo.hindsight": False}):
        assert not record(given, run="off").config.hindsight
    for run, value in (("on", False), ("off", True)):
        with pytest.raises(BadInput, match=r"cannot change .*:\s+algo.hindsight"):
            record({"algo.hindsight": value}, run=run)
