"""All that docs/compatibility.md calls public, against the lists in surface/."""

import json
import re

import numpy as np
import onnx
import pytest

from mqrl.api import logs
from mqrl.fleet.endpoint import Endpoint, Source
from mqrl.nets import export
from tests.release import names
from tests.release.commands import mqrl, mqrl_process
from tests.release.lists import FOLDER, read, require_listed
from tests.release.outputs import Outputs, fields
from tests.release.stored_runs import RELEASES, copy_store
from tests.support.rig import DQN, OFTEN, SEGMENT, rigs
from tests.support.servers import free_port
from tests.support.shell import CHECKOUT
from tests.support.sweeps import finished_sweep

ROLES = ("learner", "collector", "evaluator", "gateway", "autoscaler")


@pytest.fixture
def store(tmp_path):
    return copy_store(RELEASES[-1], tmp_path)


@pytest.mark.parametrize("name", ["python", "commands", "settings", "metric_names"])
def test_the_names_in_the_code_are_the_listed_ones(name):
    require_listed(name, getattr(names, name)())


def test_the_json_about_a_live_run_has_the_listed_fields(redis_url, tmp_path_factory, monkeypatch):
    with rigs(tmp_path_factory, monkeypatch) as make:
        rig = make(redis_url, DQN | OFTEN)
        out = Outputs("--store", rig.objects.store.url, "--redis", redis_url)
        rig.learner()
        sender = rig.sender()
        sender.train_and_save(3)
        damaged = sender.arrays()
        damaged["obs.0"][1] = np.nan
        sender.push(3, sender.payload(damaged))
        rig.wait_for(quarantined=SEGMENT)
        out.run("scale", 2)
        out.run("pause")
        sender.push(3)
        for command in ("status", "workers", "runs", "queue", "queue peek", "queue dead"):
            out.run(command)
        out.run("queue audit", "--actions")
        out.run("queue purge", "--yes")
        out.run("block", sender.id, "--yes")
        scale = out.run("status")["scale"]
        out.run("unblock", sender.id)
        out.run("resume")
        out.run("versions pin", "latest")
        out.run("versions unpin", "latest", "--yes")
        out.run("versions rollback", "latest", "--yes")
        out.run("versions promote", "latest", "--yes")
        changed = mqrl("set", "algo.lr=1e-4", "--store", rig.objects.store.url, "--redis", redis_url)
        out.note("mqrl set", changed | {"settings": {}})  # whose keys are those given
        out.run("stop", "--yes")
        out.run("versions gc", "--keep", 1, "--yes")

        with Endpoint("127.0.0.1:0", None) as endpoint:
            endpoint.source = Source("rig", rig.broker, None, lambda: scale, None)
            out.note("GET /scale", json.loads(endpoint.answer("/scale").body))
            out.found["HTTP routes"] = re.findall(r"/\w+", endpoint.answer("/").body.decode())
    require_listed("json_of_live_runs", out.found)


def test_the_json_about_stored_runs_has_the_listed_fields(store, tmp_path):
    out = Outputs("--store", store)
    for run in ("on-policy", "self-play", "two-policies"):
        status = out.run("status", "--run", run)
        out.run("versions", "--all", "--run", run)
    out.note("mqrl top", _beside(status, mqrl("top", "--run", "self-play", "--store", store)))
    out.note("mqrl config", dict.fromkeys(mqrl("config", "CartPole-v1")))  # settings.txt has the rest
    out.note("mqrl keys", mqrl("keys", tmp_path / "keys"))
    out.run("plot", tmp_path / "plot.png", "--run", "on-policy")
    finished_sweep(store, tmp_path / "rates.toml")
    out.run("sweep", tmp_path / "rates.toml")
    out.run("plot", tmp_path / "plot.png", "--run", "rates")
    out.run("events", tmp_path / "events", "--run", "on-policy")
    out.run("play", "--run", "self-play", typed="quit\n")
    require_listed("json_of_stored_runs", out.found)


def test_the_json_of_evaluations_and_checks_has_the_listed_fields(store, tmp_path):
    out = Outputs("--store", store)
    out.run("eval", "--run", "on-policy", "--video", tmp_path / "episode.gif")
    out.run("eval", "--run", "self-play")
    out.run("eval", "--run", "two-policies")
    out.run("check", "--run", "on-policy")
    require_listed("json_of_evaluations", out.found)


def test_an_export_and_its_json_have_the_listed_fields(store, tmp_path):
    out = Outputs("--store", store)
    out.run("export", tmp_path / "policy.onnx", "--run", "on-policy")
    model = onnx.load(tmp_path / "policy.onnx")
    about = {entry.key: entry.value for entry in model.metadata_props}
    assert about["mqrl.format"] == str(export.FORMAT)
    out.found["an export's metadata"] = [key for key in about if key.startswith("mqrl.")]
    out.found["an export's ports"] = [port.name for port in (*model.graph.input, *model.graph.output)]
    require_listed("json_of_exports", out.found)


def test_the_json_of_training_and_roles_has_the_listed_fields(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MQRL_GATEWAY", f"tcp://127.0.0.1:{free_port()}")
    out, where = Outputs(), ("--store", store, "--run", "replay")
    status = mqrl("status", *where)
    for role in ROLES:  # they find the run finished
        out.note(f"mqrl {role}", _beside(status, mqrl_process(role, *where)[0]))
    out.note("mqrl init", _beside(status, mqrl_process("init", "Pendulum-v1", *where)[0]))
    limits = ("--steps", 400, "--target-return", 1, "--set", "eval.episodes=20", "--log-format", "json")
    ending, log = mqrl_process("train", "Pendulum-v1", *where, *limits, status=3)
    out.note("mqrl train", _beside(status, ending))
    for line in map(json.loads, log.splitlines()):
        if line["message"] != "progress":  # which a quick run does not log
            out.note("a log line", line)
    out.found["a log line of progress"] = ["run", *logs._PROGRESS]
    require_listed("json_of_training", out.found)


def test_every_command_has_its_json_listed():
    with_json = {
        re.sub(r" [A-Z].*", "", command)
        for command, options in read(FOLDER / "commands.txt").items()
        if "--json" in options
    }
    listed = {name for file in FOLDER.glob("json_*.txt") for name in read(file)}
    assert with_json
    assert with_json - listed == set(), "Run these in one of the tests above."


def test_the_manual_and_the_examples_use_only_public_python():
    listed = (FOLDER / "python.txt").read_text()
    files = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("examples/*.py")]
    for file in [*files, *CHECKOUT.glob("workers/*.py")]:
        text = file.read_text()
        assert not re.search(r"^\s*(from|import) mqrl\.", text, re.MULTILINE), file.name
        for name in re.findall(r"(?<![\w/.-])mqrl\.([A-Z]\w+|\w+(?=\())", text):
            assert re.search(rf"mqrl\.{name}\b", listed), f"{file.name} uses mqrl.{name}"
    extending = (CHECKOUT / "docs" / "extending.md").read_text()
    for owner, pattern in (
        (("Trainer", "OffPolicyTrainer"), r"`self\.(\w+)"),
        (("Batch", "Transitions"), r"\bbatch\.(\w+)"),
    ):
        public = {member for name in owner for member in names.FOR_EXTENSIONS[name].split()}
        assert set(re.findall(pattern, extending)) <= public


@pytest.mark.parametrize(
    ("found", "mode", "complaint"),
    [
        ({"f(a)": ["x:text"]}, "", r"would break:\s+f\(a\): y"),
        ({"f(a)": ["x:text"]}, "add", "would break"),
        ({"f(a)": ["x:number", "y"]}, "", r"would break:\s+f\(a\): x:text"),
        ({"f(a, b)": ["x:text", "y"]}, "", r"would break:\s+f\(a\)\n"),
        ({"f(a)": ["x:text", "y", "z"]}, "", r"(?s)are new.*f\(a\): z.*SURFACE=add"),
    ],
)
def test_a_break_or_an_addition_fails_and_says_what_to_do(found, mode, complaint, tmp_path, monkeypatch):
    monkeypatch.setenv("SURFACE", "add")
    require_listed("list", {"f(a)": list(fields({"x": "", "y": None}))}, tmp_path)
    monkeypatch.setenv("SURFACE", mode)
    require_listed("list", {"f(a)": ["x", "y:number"]} if not mode else read(tmp_path / "list.txt"), tmp_path)
    with pytest.raises(pytest.fail.Exception, match=complaint):
        require_listed("list", found, tmp_path)


def _beside(status, document):
    """What it has beside the fields of `mqrl status`, all of which it must have."""
    assert status.keys() <= document.keys()
    return {"(status)": None, **{key: value for key, value in document.items() if key not in status}}
