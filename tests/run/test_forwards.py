"""Which back end a worker takes, and how graphs reach it."""

import logging
import subprocess
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from mqrl.acting.forward import NumpyForward, OnnxForward
from mqrl.broker.connection import Broker
from mqrl.config import packages
from mqrl.envs.describe import describe
from mqrl.errors import BadInput
from mqrl.learner import exporter
from mqrl.nets.export import export_graphs
from mqrl.nets.network import TorchForward
from mqrl.run import forward as forwards
from mqrl.run.configure import load_config
from mqrl.run.forward import await_graphs, make_forward
from mqrl.run.record import Record
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored import graphs
from mqrl.run.worker import Job
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from tests.support.parts import network_for
from tests.support.servers import wait_until

ROOT = Path(__file__).parents[2]
VECTOR, BOARD = spaces.Box(-1, 1, (4,)), spaces.Box(0, 1, (5, 5, 2))
REFUSAL = graphs.Refusal("It branches.")


@pytest.fixture
def job_of(tmp_path, redis_url, monkeypatch):
    monkeypatch.setattr(forwards, "LOOK_EVERY_S", 0)

    def job_of(space, settings=None):
        config = load_config("Own-v0", settings or {})
        record = Record.first(config, describe(space, spaces.Discrete(3)))
        objects = RunStore(open_store(tmp_path), "run")
        return Job("a", objects, record, Broker(redis_url, "run", record.id), Retrier(), lambda: None)

    return job_of


@pytest.fixture
def no_torch(monkeypatch):
    for module in (forwards, packages):
        monkeypatch.setattr(module, "is_installed", lambda package: package != "torch")


def store_export(job, export=None):
    export = export or export_graphs(job.record.net_spec, network_for(job.record.net_spec))
    graphs.write_export(job.objects, job.record, 0, export)
    return export


def start(job):
    """A worker's forward pass, with weights."""
    assert await_graphs(job, SimpleNamespace(check=job.retrier.stop)) is None  # a wait raises Stopped
    forward = make_forward(job.record, job.record.net_spec, job.objects)
    forward.load(network_for(job.record.net_spec).arrays())
    return forward


def kind(forward):
    return type(getattr(forward, "_forward", forward))


@pytest.mark.parametrize(
    ("space", "settings", "expected"),
    [
        (VECTOR, {}, NumpyForward),
        (VECTOR, {"network.hidden": [512, 512]}, OnnxForward),
        (VECTOR, {"collector.backend": "onnx"}, OnnxForward),
        (VECTOR, {"collector.backend": "torch"}, TorchForward),
        (BOARD, {}, OnnxForward),
        (BOARD, {"collector.backend": "torch"}, TorchForward),
        (BOARD, {"staleness.lockstep": True, "collector.count": 1}, TorchForward),
    ],
)
def test_the_back_end_follows_the_setting_and_the_network(job_of, space, settings, expected):
    job = job_of(space, settings)
    store_export(job)
    assert kind(start(job)) is expected
    assert not graphs.export_is_wanted(job.objects)


def test_auto_starts_at_once_on_torch_and_changes_over_with_the_same_results(job_of):
    job = job_of(BOARD)
    forward, acting = start(job), network_for(job.record.net_spec).arrays()
    inputs = [np.random.default_rng(0).random((3, 5, 5, 2), np.float32)], np.zeros((3, 0), np.float32)
    forward.load(acting)
    before = forward(*inputs)[0]
    assert (kind(forward), graphs.export_is_wanted(job.objects)) == (TorchForward, True)
    store_export(job)
    wait_until(lambda: forward.load(acting) or kind(forward) is OnnxForward)
    assert forward(*inputs)[0] == pytest.approx(before, abs=1e-6)


def test_without_torch_an_mlp_needs_no_graph_and_a_cnn_waits_for_one(job_of, no_torch):
    assert kind(start(job_of(VECTOR))) is NumpyForward
    with pytest.raises(Stopped):
        start(job := job_of(BOARD))
    assert graphs.export_is_wanted(job.objects)
    with pytest.raises(BadInput, match="collector.backend = torch needs torch"):
        start(job_of(VECTOR, {"collector.backend": "torch"}))


def test_a_refusal_is_one_line_under_auto_and_an_error_under_onnx(job_of, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mqrl"), "propagate", True)
    store_export(job := job_of(BOARD), REFUSAL)
    assert kind(start(job)) is TorchForward
    assert caplog.messages == ["Staying off ONNX Runtime. It branches."]
    with pytest.raises(BadInput, match="It branches.\nSet collector.backend=auto"):
        start(job_of(BOARD, {"collector.backend": "onnx"}))


def test_a_graph_that_this_runtime_cannot_read_is_left_under_auto_and_an_error_under_onnx(job_of):
    export = store_export(job := job_of(BOARD))
    store_export(job, export._replace(act=export.act._replace(fed=b"from the future")))
    assert kind(start(job)) is TorchForward
    with pytest.raises(BadInput, match="may be too old"):
        start(job_of(BOARD, {"collector.backend": "onnx"}))


def test_a_graph_outlasts_a_resume_and_a_refusal_does_not(job_of):
    job = job_of(VECTOR)
    resumed = replace(job.record, revision=2)
    store_export(job, REFUSAL)
    assert graphs.unexported(job.objects, resumed) == [0]
    store_export(job)
    assert graphs.unexported(job.objects, resumed) == []


def test_a_damaged_graph_is_asked_for_again_and_replaced(job_of):
    store_export(job := job_of(BOARD))
    job.objects.store.put(job.objects.key(job.objects.bundles("graphs")[0], "graphs"), b"damaged")
    assert (kind(start(job)), graphs.export_is_wanted(job.objects)) == (TorchForward, True)
    export = store_export(job)
    assert graphs.read_export(job.objects, job.record, 0) == export


def test_an_export_that_keeps_dying_is_refused_so_that_nobody_waits_for_ever(job_of, monkeypatch):
    job, starts = job_of(BOARD), []

    def dying(command, real=subprocess.Popen, **options):
        starts.append(command)
        return real([command[0], "-I", "-c", "exit('Out of memory')"], **options)

    monkeypatch.setattr(exporter.subprocess, "Popen", dying)
    graphs.ask_for_export(job.objects)
    with exporter.exporting(job):
        wait_until(lambda: not graphs.export_is_wanted(job.objects))
    assert len(starts) == exporter.ATTEMPTS
    assert graphs.read_export(job.objects, job.record, 0).reason.endswith("status 1. Out of memory")


def test_the_light_project_is_the_full_one_less_what_is_left_out():
    full, light = (tomllib.loads((ROOT / f / "pyproject.toml").read_text())["project"] for f in ("", "light"))
    names = {need.split(">")[0].split("[")[0] for need in {*full["dependencies"]} - {*light["dependencies"]}}
    assert names == {*packages.LEFT_OUT, "honcho"}
    assert {*light["dependencies"]} < {*full["dependencies"]}
    assert light["optional-dependencies"].items() <= full["optional-dependencies"].items()
    assert light["version"] == full["version"]


def test_a3c_refuses_onnx_since_its_collectors_would_import_torch():
    with pytest.raises(BadInput, match="needs torch; remove collector.backend"):
        load_config("CartPole-v1", {"algo.name": "a3c", "collector.backend": "onnx"})
