"""The benchmarks are run by hand, so these notice when a change to mqrl has left one behind."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import benchmarks
import mqrl
from benchmarks import agents, autoscaling, learning, live, mqrl_runs, transport
from mqrl.config.tables import parse_assignments
from mqrl.run.configure import load_config

MODULES = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
COMMANDS = [
    " ".join(mqrl_runs.w1_arguments()),
    " ".join(mqrl_runs.w4_arguments()),
    " ".join(["CartPole-v1", *live.assignments(*autoscaling.BOUND)]),
    *(line for task in learning.TASKS.values() for line in (task.arguments, task.source) if line),
    *(task.train for task in agents.TASKS.values()),
]


@pytest.mark.slow  # some import torch
@pytest.mark.parametrize("name", MODULES)
def test_every_benchmark_imports_and_says_what_it_is(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


@pytest.mark.parametrize("line", [line for line in COMMANDS if "--set" in line])
def test_the_settings_that_benchmarks_give_are_accepted(line):
    settings = parse_assignments(re.findall(r"--set (\S+)", line))
    algo = next(iter(re.findall(r"--algo (\S+)", line)), "ppo")
    assert load_config(line.split()[0], {"algo.name": algo, **settings}).algo.name == algo


@pytest.mark.parametrize("mark", [m for marks in transport.KINDS.values() for m in marks if "/" in m])
def test_the_frames_that_transport_looks_for_are_in_the_code(mark):
    file, _, function = mark.partition(":")
    assert (path := Path(mqrl.__file__).parent / file).exists()
    assert not function or f"def {function}" in path.read_text()
