"""The guide's example, through the commands."""

import re
import shlex

import numpy as np
import onnxruntime
import pytest

import mqrl
from mqrl.errors import BadInput
from mqrl.run.configure import load_config
from mqrl.run.record import open_run
from mqrl.run.stored.start import starting_weights
from mqrl.run.stored.versions import load_version
from mqrl.store import open_store
from mqrl.wire.tensors import under
from tests.support.runs import EXAMPLES
from tests.support.small_runs import assert_same_tensors, multiagent_record

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]  # three trainings, and an export

GUIDE = (EXAMPLES.parent / "docs" / "multi-agent.md").read_text()
EXAMPLE = EXAMPLES / "signals.toml"
REPEATABLE = {"staleness.lockstep": True, "eval.enabled": False}


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Trained with one policy in the store, and then resumed."""
    store = tmp_path_factory.mktemp("signals")
    settings = {**REPEATABLE, "policy_map": {"capacity": 1, "spill": "store"}}
    for steps in (2000, 10_000):
        mqrl.train(
            EXAMPLE, run="signals", store=store, steps=steps, collectors=1, settings=settings, quiet=True
        )
    return store


@pytest.fixture
def run(cli, store, monkeypatch):
    monkeypatch.setenv("MQRL_STORE", str(store))
    return cli


def test_the_guides_commands_and_code_run_and_the_two_agree_on_words(run, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    lines = [shlex.split(line, comments=True)[1:] for line in blocks("sh")[0].splitlines()]
    ended = {words[0]: run(*words) for words in lines if words[0] != "train"}
    assert {name: (own.status, own.err) for name, own in ended.items() if own.status} == {}
    assert all(name in ended[command].out for command in ("check", "status") for name in ("scout", "runner"))
    assert run("eval", "--json").json["policies"] == {"scout": 1, "runner": 1}
    assert (
        run("eval", "--policy", "scout", "--against", "random", "--episodes", 60, "--json").json["mean"] < 0.6
    )

    exec(blocks("python")[0], names := {})
    assert names["door"] == 2
    (doors,) = onnxruntime.InferenceSession("runner.onnx").run(None, {"obs": np.arange(9)})
    assert doors.tolist() == [names["runner"].act(word)[0] for word in range(9)]


def test_a_policy_must_be_named_and_named_rightly(run):
    assert "name one: 'scout', 'runner'" in run("export", "x.onnx").err
    assert "Did you mean 'scout'" in run("eval", "--policy", "scot").err
    with pytest.raises(BadInput, match="name one"):
        mqrl.load()


def test_the_printed_config_reads_back_the_same(run, store, tmp_path):
    (tmp_path / "again.toml").write_text(run("config").out)
    assert load_config("again.toml", {}).policies == open_run(open_store(store), None)[1].config.policies


def test_a_frozen_policy_from_another_run_teaches_a_new_partner_its_words(store, tmp_path):
    scout = {"frozen": True, "start": {"run": "signals", "store": str(store)}}
    settings = {**REPEATABLE, "policies.scout": scout, "seed": 7}
    mqrl.train(EXAMPLE, run="pupil", store=tmp_path, steps=4000, collectors=1, settings=settings, quiet=True)
    versions = [
        load_version(open_run(open_store(where), None)[0], "latest")[1] for where in (store, tmp_path)
    ]
    assert_same_tensors(*(under("scout/", version) for version in versions))
    teacher, pupil = (
        mqrl.load("signals", store, policy="scout"),
        mqrl.load("pupil", tmp_path, policy="runner"),
    )
    assert [pupil.act(teacher.act(door)[0])[0] for door in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("start", "complaint"),
    [({}, "The run 'signals' has no policy 'p0'"), ({"policy": "scout"}, "do not fit the policy 'p0'")],
)
def test_a_start_that_does_not_fit_names_the_other_run(store, start, complaint):
    record = multiagent_record("Cues", policies={"p0": {"start": {"run": "signals", **start}}, "p1": {}})
    with pytest.raises(BadInput, match=complaint):
        starting_weights(open_store(store), record)
