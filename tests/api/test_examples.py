import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

import mqrl
from mqrl.config.imports import load_object
from tests.support.runs import EXAMPLES

OWN = ["--algo", f"{EXAMPLES}/a2c.py:A2c", "--set", f"network.encoder={EXAMPLES}/fourier_encoder.py:Fourier"]
REPEATABLE = ["--collectors", 1, "--set", "staleness.lockstep=true", "--set", "eval.enabled=false"]


def test_the_craft_learns_to_dock(cli, docking):
    result = cli("eval", "--store", docking, "--json").json
    assert result["lengths"] == [50] * 10
    assert result["mean"] > -10  # random play scores about -48


@pytest.mark.slow
@pytest.mark.timeout(400)  # five processes import torch, and it exports
def test_an_own_encoder_and_algorithm_train_resume_and_go_home(cli):
    train = ["train", "CartPole-v1", "--run", "own", *OWN, *REPEATABLE, "--set", "collector.envs=8", "--json"]
    first = cli(*train, "--steps", 10_000, "--set", "network.options.waves=8", "--set", "algo.decay=0.8").json
    resumed = cli(*train, "--steps", 40_000)
    second = resumed.json
    assert f"Resuming at update {first['updates']}," in resumed.err
    assert cli("status", "--json").json["version"] == second["version"]
    config = cli("config", "--json").json
    assert (config["algo"]["decay"], config["network"]["options"]["waves"]) == (0.8, 8)
    assert config["staleness"]["max_lag"] == 1
    assert cli("eval", "--json").json["mean"] > 80  # random play scores 22

    assert cli("export", "own.onnx").status == 0
    obs = np.random.default_rng(0).normal(0, 0.3, (40, 4)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("own.onnx").run(None, {"obs": obs})
    policy = mqrl.load("own")
    assert actions.tolist() == [policy.act(row)[0] for row in obs]
    assert set(actions) == {0, 1}


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("network.options.wave=8", "Did you mean 'network.options.waves'"),
        ("network.options.waves=0", "network.options.waves = 0"),
        ("algo.decay=2", "algo.decay = 2"),
    ],
)
def test_own_settings_are_checked_before_anything_starts(cli, setting, complaint):
    ended = cli("train", "CartPole-v1", *OWN, "--set", setting)
    assert ended.status == 2
    assert complaint in ended.err


@pytest.mark.slow
def test_hidden_velocity_shows_position_and_angle_and_trains_with_memory(cli):
    hidden, whole = load_object(f"{EXAMPLES}/hidden_velocity.py:make")(), gym.make("CartPole-v1")
    hidden.reset(seed=1), whole.reset(seed=1)
    obs = hidden.step(0)[0]
    assert obs.tolist() == whole.step(0)[0][[0, 2]].tolist()

    target = f"{EXAMPLES}/hidden_velocity.py:make"
    assert cli("train", target, "--set", "network.memory=gru", "--steps", 2000, *REPEATABLE).status == 0
    policy = mqrl.load()
    state = policy.act(obs)[1]
    assert policy.value(obs, state) != policy.value(obs)


@pytest.mark.parametrize(
    ("page", "example"),
    [
        ("environments", "docking.py"),
        ("environments", "docking.toml"),
        ("extending", "fourier_encoder.py"),
        ("extending", "a2c.py"),
        ("extending", "dpg.py"),
    ],
)
def test_the_docs_show_the_examples_as_they_are(page, example):
    code = (EXAMPLES / example).read_text().split('"""\n\n', 1)[-1].replace("  # noqa: RUF012", "")
    assert code in (EXAMPLES.parent / "docs" / f"{page}.md").read_text()


def test_the_command_line_starts_without_the_heavy_libraries():
    heavy = {"torch", "matplotlib", "onnx", "onnxruntime", "imageio_ffmpeg", "gymnasium", "tensorboard"}
    script = "import sys, mqrl.cli.app; print(*sys.modules)"
    assert heavy.isdisjoint(subprocess.check_output([sys.executable, "-c", script], text=True).split())
