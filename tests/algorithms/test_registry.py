"""An algorithm is one folder, and nothing outside the folders knows which ones there are."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mqrl
from mqrl import algorithms
from mqrl.run.configure import load_config, stored_config
from tests.support.in_process import InProcessRun
from tests.support.runs import EXAMPLES

PACKAGE = Path(mqrl.__file__).parent
_NAMES = [name for name in algorithms.BUILT_IN if name != algorithms.DEFAULT]
_CLASSES = [algorithms.built_in(name).__name__ for name in algorithms.BUILT_IN]
# As a setting's value, a part of a variable's name, or the start of a class's. A paper's title is none.
NAMED = re.compile(rf"(?<![a-zA-Z])({'|'.join(_NAMES)})(?![a-z])|\b({'|'.join(_CLASSES)})(?![a-z\"])")


def mentions(text):
    return [found[0] for found in NAMED.finditer(text)]


def test_no_code_outside_the_algorithms_names_one():
    files = [file for suffix in ("py", "lua") for file in PACKAGE.rglob(f"*.{suffix}")]
    outside = [file for file in files if not file.is_relative_to(PACKAGE / "algorithms")]
    assert len(outside) > 100
    assert {str(file): found for file in outside if (found := mentions(file.read_text()))} == {}


@pytest.mark.parametrize(
    "line", ['if name == "sac":', "isinstance(algo, DqnSettings)", "is_ars = True", "-- of td3", "PpoTrainer"]
)
def test_such_a_mention_would_be_found(line):
    assert mentions(line)


def test_algorithms_are_described_without_torch():
    script = """
import sys
from mqrl import algorithms
print(*(algorithms.built_in(name).Settings().name for name in algorithms.BUILT_IN), "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert printed == [*algorithms.BUILT_IN, "False"]


@pytest.mark.slow
def test_a_folder_and_a_line_of_the_registry_add_a_built_in_off_policy_algorithm(shell):
    package = shutil.copytree(PACKAGE, shell.folder / "checkout" / "mqrl")
    (package / "algorithms" / "qr").mkdir()
    shutil.copy(EXAMPLES / "qr_dqn.py", package / "algorithms" / "qr" / "__init__.py")
    registry = package / "algorithms" / "__init__.py"
    registry.write_text(registry.read_text().replace("BUILT_IN = {\n", 'BUILT_IN = {\n"qr": "qr:QrDqn",\n'))
    shell.env["PYTHONPATH"] = str(package.parent)

    train = ["train", "CartPole-v1", "--algo", "qr", "--steps", 1500, "--set", "eval.enabled=false", "--json"]
    status = shell.run(*train, "--set", "algo.quantiles=4").json
    assert status["replay"]["gradient_steps"] > 0
    assert shell.run("config", "--json").json["algo"]["name"] == "qr"
    assert shell.run("eval", "--episodes", 2, "--json").json["mean"] > 5
    assert (
        "algo.quantiles: 4 -> 5"
        in shell.run("init", "--run", "cartpole", "--set", "algo.quantiles=5", status=2).err
    )


def test_a_stored_maddpg_keeps_the_whole_squared_error_and_a_new_one_has_half():
    table = load_config("Own-v0", {"algo.name": "maddpg"}).table()
    assert table["algo"].pop("mse_weight") == 0.5
    assert stored_config(table).algo.mse_weight == 1

    def first_loss(**algo):
        settings = {"algo": {"name": "maddpg", "warmup_steps": 0, "samples_per_step": 1, **algo}}
        return InProcessRun(load_config("tests.support.multiagent_envs:Cues", settings)).train(1)[
            "value_loss"
        ]

    np.testing.assert_allclose(first_loss(mse_weight=1), 2 * first_loss(), rtol=1e-6)
