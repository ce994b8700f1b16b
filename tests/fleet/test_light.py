"""Collectors in a virtual environment that has no torch, beside a learner of the full install."""

import tomllib

import psutil
import pytest

from tests.install.environments import environment
from tests.support.shell import CHECKOUT, NO_EVALUATOR, balances, settings

pytestmark = pytest.mark.slow

FOURIER = f"network.encoder={CHECKOUT}/examples/fourier_encoder.py:Fourier"
BRANCHING = f"network.encoder={CHECKOUT}/tests/nets/branching.py:Branching"


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    """Its `mqrl`."""
    folder = tmp_path_factory.mktemp("light")
    project = tomllib.loads((CHECKOUT / "light/pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    site = environment(folder, [*project["dependencies"], *extras["games"], *extras["multiagent"]])
    (site / "mqrl").symlink_to(CHECKOUT / "mqrl")
    (command := folder / "bin/mqrl").write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -P -m mqrl "$@"\n')
    command.chmod(0o755)
    return command


def libraries(worker):
    paths = " ".join(mapped.path for mapped in psutil.Process(worker["pid"]).memory_maps())
    return [name for name in ("libtorch", "onnxruntime") if name in paths]


def test_a_light_collector_alone_solves_cartpole_through_onnx_runtime(shell, light):
    shell.run("init", "CartPole-v1", "--target-return", 475, *settings("collector.backend=onnx"))
    collector, learner = shell.spawn(light, "collector", PYTHONPATH=""), shell.start("learner", "--json")
    assert learner.ends().json["return_mean"] >= 475
    assert learner.err.count("Exported the network") == 1
    collector.ends()


def test_both_back_ends_serve_one_run_of_a_users_encoder_and_algorithm(shell, light):
    shell.run("init", "CartPole-v1", "--algo", f"{CHECKOUT}/examples/a2c.py:A2c", *settings(FOURIER))
    learner = shell.start("learner")
    collector = shell.spawn(light, "collector", PYTHONPATH="")
    collector.until(lambda: shell.status()["updates"], "the export")  # which training would only hold up
    shell.start("collector", *settings("collector.backend=torch"))
    collector.until(lambda: sum(w["rate"] > 0 for w in shell.workers("collector")) == 2, "both have sent")
    shell.trains(learner)
    assert sorted(map(libraries, shell.workers("collector"))) == [["libtorch"], ["onnxruntime"]]
    status = shell.status()
    assert balances(status)
    assert status["steps"]["quarantined"] == 0


@pytest.mark.parametrize(
    "words",
    [
        ["OpenSpiel/connect_four", "--algo", "alphazero", *settings("algo.simulations=4")],
        [CHECKOUT / "examples/sticks.toml"],
    ],
    ids=["tree search", "opponents"],
)
def test_a_light_collector_plays_games(shell, light, words):
    shell.run("init", *words, *settings("collector.backend=onnx"))
    shell.start("learner")
    collector = shell.spawn(light, "collector", PYTHONPATH="")
    collector.until(lambda: shell.status()["updates"] >= 3, "training")
    assert [libraries(worker) for worker in shell.workers("collector")] == [["onnxruntime"]]
    assert shell.status()["steps"]["quarantined"] == 0


def test_a_network_that_cannot_be_exported_trains_on_torch_and_is_an_error_under_onnx(shell, light):
    train = shell.start("train", "CartPole-v1", "--collectors", 1, *NO_EVALUATOR, *settings(BRANCHING))
    train.says("Collectors stay off ONNX Runtime")
    shell.trains(train)
    assert train.err.count("cannot be exported") == 1
    shell.run("pause")  # or it would take both cores from the two that follow
    refused = shell.run("collector", *settings("collector.backend=onnx"), status=2)
    assert "Branching cannot be exported" in refused.err
    assert "with torch" in shell.spawn(light, "collector", PYTHONPATH="").ends(2).err


def test_the_light_install_names_what_it_lacks(shell, light):
    def run(*words, status=0):
        return shell.spawn(light, *words, PYTHONPATH="").ends(status)

    run("init", "CartPole-v1")
    for words in (["train", "CartPole-v1"], ["learner"], ["evaluator"]):
        assert "Use the full install" in run(*words, status=2).err
    assert "can run collectors" in run("check").out
