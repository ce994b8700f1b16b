import pytest

import mqrl
from mqrl.run.configure import load_config
from tests.support.shell import NO_EVALUATOR, SMALL, balances, settings

DQN = ["--algo", "dqn", *SMALL, *settings("algo.warmup_steps=64", "algo.samples_per_step=2")]


@pytest.mark.slow
def test_a_run_keeps_an_archive_from_which_only_a_run_of_the_same_spaces_trains_offline(shell):
    keep = settings("archive.enabled=true")
    words = ["train", "CartPole-v1", *DQN, *NO_EVALUATOR, "--json"]
    source = shell.run(*words, *keep, "--run", "source", "--steps", 320).json
    segments = list(mqrl.read_archive("source", store=shell.folder / "runs"))
    assert balances(source)
    assert sum(segment["valid"].sum() for segment in segments) == source["steps"]["consumed"] >= 320

    offline = settings("start.archive=source", "algo.offline=true")
    heir = shell.run(*words, *offline, "--run", "heir", "--steps", 640).json
    assert (heir["state"], heir["updates"], heir["steps"]["produced"]) == ("finished", 10, 0)
    assert heir["replay"]["replay_steps"] == source["steps"]["consumed"]
    assert heir["replay"]["samples_per_step"] == 2
    assert "takes no collectors" in shell.run("collector", "--run", "heir", status=2).err

    other = shell.run("train", "Acrobot-v1", *DQN, *offline, "--run", "other", status=2).err
    assert "The archive of 'source' does not fit this run" in other
    assert "Discrete(2) -> Discrete(3)" in other
    missing = shell.run(*words, *settings("start.archive=sourse"), "--run", "other", status=2).err
    assert "holds no run 'sourse'" in missing
    assert "Traceback" not in other + missing
    assert not (shell.folder / "runs" / "other").exists()
    for key, value in (("replay_steps", 5000), ("clip_rewards", 1)):
        refusal = shell.run(*words, "--run", "source", *settings(f"algo.{key}={value}"), status=2).err
        assert f"cannot change once a run has a replay:\n  algo.{key}" in refusal


ENVS = """
import gymnasium as gym
import numpy as np

def many():
    return gym.make_vec("CartPole-v1", 256)

def unbounded():
    env = gym.Wrapper(gym.make("Pendulum-v1"))
    env.action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    return env
"""


def test_a_vector_factory_too_large_for_the_replay_is_refused_before_anything_is_recorded(shell):
    (shell.folder / "envs.py").write_text(ENVS)
    words = ["init", "envs.py:many", "--algo", "dqn", "--run", "many"]
    assert "12,288 or more" in shell.run(*words, *settings("algo.replay_steps=10000"), status=2).err
    assert not (shell.folder / "runs" / "many").exists()

    shell.run(*words, *settings("algo.replay_steps=2e6"))
    shell.run(*words, *settings("algo.replay_steps=20000"))  # as after a smaller host's learner has refused
    assert shell.run("config", "--run", "many", "--json").json["algo"]["replay_steps"] == 20000


def test_an_archive_of_unbounded_actions_does_not_fit_a_run_that_bounds_them(shell):
    (shell.folder / "envs.py").write_text(ENVS)
    shell.run("init", "envs.py:unbounded", "--run", "source")
    heir = settings("start.archive=source", "algo.action_bounds=[-1,1]")
    refusal = shell.run("init", "envs.py:unbounded", "--algo", "td3", *heir, status=2).err
    assert "algo.action_bounds: None -> (-1.0, 1.0)" in refusal


@pytest.mark.slow
def test_a_target_that_only_the_last_version_is_scored_on_counts_as_reached(shell):
    late = settings("eval.every_s=1000")
    result = shell.run(
        "train", "CartPole-v1", *DQN, *late, "--steps", 128, "--target-return", 5, "--json"
    ).json
    assert result["reached"] is True
    assert result["best_mean"] >= 5


def test_settings_that_would_have_no_effect_are_refused():
    with pytest.raises(mqrl.BadInput, match="^algo.loss needs algo.atoms = 1"):
        load_config("CartPole-v1", {"algo.name": "rainbow", "algo.loss": "mse"})
    offline = {"algo.name": "dqn", "algo.offline": True, "start.archive": "source"}
    with pytest.raises(mqrl.BadInput, match="archive.enabled would keep nothing"):
        load_config("CartPole-v1", {**offline, "archive.enabled": True})


def test_the_store_of_an_archive_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("CartPole-v1", {"algo.name": "dqn", "start.archive": "a", "start.store": "old"})
    assert config.start.store == str(tmp_path / "old")
