"""The example in C, built with the manual's commands against conda-forge's ONNX Runtime."""

import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import mqrl
from tests.docs.pages import ROOT, blocks
from tests.support.runs import EXAMPLES, random_weights, record_run, store_version
from tests.support.servers import MissingServer, find_program

RUNTIME = ROOT / ".venv" / "servers" / "onnxruntime"
SOURCE = EXAMPLES / "run_policy.c"
BLOCKS = blocks(ROOT / "docs" / "policies.md")


def test_the_manual_quotes_the_example_as_it_is():
    (quoted,) = (block.text for block in BLOCKS if block.language == "c")
    assert textwrap.indent(quoted, " " * 8) in SOURCE.read_text()


@pytest.mark.slow
def test_the_example_acts_as_the_loaded_policy_does(cli):
    if not RUNTIME.exists():
        raise MissingServer("ONNX Runtime's C library is not installed; `make servers` gets it.")
    find_program("cc")
    Path("ort").symlink_to(RUNTIME)
    Path("examples").symlink_to(EXAMPLES)

    def exported(name, *arguments):
        objects, record = record_run("runs", name, "Own-v0", *arguments)
        store_version(objects, 1, random_weights(record))
        assert cli("export", f"{name}.onnx", "--run", name).status == 0
        return mqrl.load(name)

    def run(*words, typed=""):
        return subprocess.run(words, input=typed, capture_output=True, text=True, check=False)

    policy = exported("policy", Box(-3, 3, (4,)), Discrete(2, start=7))
    (script,) = (block.text.partition("\n")[2] for block in BLOCKS if "./run_policy" in block.text)
    done = run("bash", "-ec", script)
    assert (done.stderr, done.stdout) == ("", f"{policy.act([0.01, 0.2, -0.03, 0.1])[0]}\n")
    for language in ("c", "c++"):
        headers = "-isystem", "ort/include/onnxruntime/core/session"
        assert run("cc", "-x", language, "-fsyntax-only", "-Wall", "-Wextra", *headers, SOURCE).stderr == ""

    observation = Dict(lane=Discrete(3), speed=Box(-3, 3, (2,), np.float64))
    action = Dict(gear=Discrete(4, start=-1), push=Box(0, 2, (2,)))
    policy = exported("memory", observation, action, {"network.memory": "lstm"}, {"action_mask": []})
    observation.seed(0)
    rng, state, typed, wanted = np.random.default_rng(0), None, "", []
    for _ in range(20):
        obs, mask = observation.sample(), rng.permutation([1, 1, 0, 0])
        chosen, state = policy.act(obs, state, mask)
        typed += " ".join(map(str, [obs["lane"], *obs["speed"], *mask])) + "\n"
        wanted.append([chosen["gear"], *chosen["push"]])
    done = run("./run_policy", "memory.onnx", typed=typed)
    assert np.loadtxt(done.stdout.splitlines()) == pytest.approx(np.array(wanted), abs=1e-4)

    for file, complaint in (("memory.onnx", "lacks a number"), ("absent.onnx", "absent.onnx")):
        done = run("./run_policy", file, typed="1 2")
        assert (done.returncode, done.stdout, complaint in done.stderr) == (1, "", True)
