"""The gateway's loop on real Redis and real sockets, in a run that also has a Python environment."""

import contextlib
import re
import shutil
import subprocess
import sys

import msgpack
import numpy as np
import pytest
import zmq

from mqrl.acting.forward import OnnxForward
from mqrl.errors import BadInput
from mqrl.gateway import client as client_module
from mqrl.gateway import loop as gateway
from mqrl.gateway.client import Client, Finished, GatewayError
from mqrl.gateway.endpoint import DEFAULT_ADDRESS, Endpoint
from mqrl.gateway.keys import make_keys
from mqrl.nets.export import export_graphs
from mqrl.run.stored.graphs import write_export
from mqrl.run.stored.orders import give_order
from mqrl.run.stored.versions import copy_version, pin
from mqrl.run.worker import Outcome
from tests.gateway.offline import opening
from tests.gateway.simulator import CHECKOUT
from tests.support.parts import network_for
from tests.support.rig import BATCH, OFTEN, SEGMENT, Recorder
from tests.support.servers import free_port

OBS = np.zeros(4, np.float32)


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda worker, **options: stack.enter_context(Client(worker.address, **options))


def start(rig, address=None, keys=None):
    worker = rig._worker(None)
    worker.address = address or f"tcp://127.0.0.1:{free_port()}"
    worker.start(lambda job: gateway.serve(job, Endpoint(worker.address, keys, False)))
    return worker


def walk(episode, steps, *, close=True):
    for _ in range(steps - close):
        episode.step(OBS, 1)
    if close:
        episode.close(OBS, 1, terminated=True)


@contextlib.contextmanager
def plain_socket(worker, kind):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(worker.address)
        yield socket


def request(*envs, seq=1):
    return msgpack.packb({"v": 1, "seq": seq, "client": "plain", "envs": envs})


class Witness(Recorder):
    def __init__(self):
        super().__init__()
        self.segments = []

    def update(self, segments, updates, steps):
        self.segments += segments
        return super().update(segments, updates, steps)


def test_two_gateways_serve_a_run_whose_ledger_counts_each_step_once(new_rig, connect):
    rig = new_rig({"staleness.max_lag": 50, "collector.segment_max_s": 0.2})
    learner = rig.learner(Witness())
    first, second = start(rig), start(rig)
    episodes = [connect(worker).open(OBS) for worker in (first, first, second)]
    for n in range(120):
        episode = episodes[0 if n % 7 == 0 else 1 + n % 2]
        episode.step(OBS, episode.action)  # the policy picks its update's parity
    status = rig.wait(lambda s: s["steps"]["produced"] == 120 and s["updates"] == 120 // BATCH)
    assert [worker["role"] for worker in status["workers"]].count("gateway") == 2
    assert (status["steps"]["dropped"], status["steps"]["quarantined"]) == (0, 0)
    actions = [set(s["choice"][s["valid"]].ravel().tolist()) for s in learner.trainer.segments]
    assert {frozenset(each) for each in actions} == {frozenset([0]), frozenset([1])}
    assert all((s["reward"] == s["choice"][..., 0]).all() for s in learner.trainer.segments)


def test_with_no_learner_a_client_is_told_why_it_waits_and_is_served_once_there_is_one(new_rig):
    rig = new_rig()
    with plain_socket(start(rig), zmq.REQ) as socket:

        def ask():
            socket.send(request(opening([0] * 4)))
            return msgpack.unpackb(socket.recv())

        assert "waiting for a learner" in ask()["message"]
        rig.learner()
        while (reply := ask()).get("error") == "busy":
            rig.raise_errors()
        assert reply["envs"][0]["recorded"]


def test_a_gateway_stops_recording_where_a_collector_would_stop_collecting(new_rig, connect):
    rig = new_rig({"staleness.max_lag": 2})
    learner, worker = rig.learner(), start(rig)
    rig.wait_for(state="running")
    client = connect(worker)
    episode = client.open(OBS)
    learner.awake.clear()
    allowed = (rig.record.config.run_ahead + 1) * BATCH
    walk(episode, allowed - 1, close=False)
    client.wait = False
    for _ in range(3 * SEGMENT):
        episode.step(OBS, 1)
        assert not episode.recorded
    rig.wait_for_worker(worker, "state", "waiting for credit")
    assert rig.status()["steps"]["produced"] == allowed
    learner.awake.set()
    client.wait = True
    episode.step(OBS, 1)
    assert episode.recorded


def test_at_max_reuse_a_gateway_records_nothing_until_there_is_a_new_version(new_rig, connect):
    rig = new_rig({"staleness.max_reuse": 1, "collector.segment_max_s": 600})
    learner, worker = rig.learner(), start(rig)
    client = connect(worker)
    episode = client.open(OBS)
    used = episode.version
    learner.awake.clear()
    walk(episode, SEGMENT - 1, close=False)
    assert (episode.recorded, episode.version) == (True, used)
    client.wait = False
    episode.step(OBS, 1)
    rig.wait_for_worker(worker, "state", "waiting for a fresh version")
    assert (episode.recorded, rig.status()["steps"]["produced"]) == (False, SEGMENT)
    learner.awake.set()
    client.wait = True
    episode.step(OBS, 1)
    assert (episode.recorded, episode.version > used) == (True, True)


def test_a_version_that_passes_max_age_ends_a_gateways_credit(new_rig, connect):
    rig = new_rig({"staleness.max_age_s": 0.3, "collector.segment_max_s": 600})
    learner, worker = rig.learner(), start(rig)
    client = connect(worker)
    episode = client.open(OBS)
    episode.step(OBS, 1)
    rig.wait_for(produced=1)  # long before the segment is full, or its time is up
    learner.awake.clear()
    client.wait = False
    rig.wait(
        lambda s: (episode.step(OBS, 1), "fresh version" in str(s["workers"]))[1] and not episode.recorded
    )


def test_under_onnx_clients_are_told_to_wait_for_the_export_and_then_act_through_it(
    new_rig, connect, monkeypatch
):
    rig, rows, forward = new_rig({"collector.backend": "onnx"}), [], OnnxForward.__call__
    worker = start(rig)
    with plain_socket(worker, zmq.REQ) as socket:

        def ask():
            socket.send(request(opening([0] * 4)))
            return msgpack.unpackb(socket.recv())

        rig.wait(lambda _: "to export the network" in ask()["message"])
        assert ask().items() >= {"seq": 1, "error": "busy"}.items()
    net_spec = rig.record.net_spec
    graphs = export_graphs(net_spec, network_for(net_spec))
    monkeypatch.setattr(OnnxForward, "__call__", lambda *a: rows.append(len(a[2])) or forward(*a))
    write_export(rig.objects, rig.record, 0, graphs)
    rig.learner()
    episode = connect(worker).open(OBS)
    assert (episode.action, rows) == (0, [1])
    rig.wait(lambda _: episode.step(OBS, 1) == 1)  # which only an updated policy picks


def test_an_idle_gateway_takes_no_credit_and_follows_the_versions_that_others_train(new_rig, connect):
    rig = new_rig()
    rig.learner()
    episode = connect(start(rig)).open(OBS, train=False)
    rig.sender().train(3)
    rig.wait(lambda _: (episode.step(OBS, 0), episode.version) == (1, rig.version().number))
    assert not rig.broker.command("HGETALL", rig.broker.keys["credits"])
    assert rig.status()["steps"]["produced"] == 3 * BATCH


@pytest.mark.parametrize("verb", ["pause", "block"])
def test_a_gateway_that_is_refused_credit_follows_a_rollback(new_rig, connect, verb):
    rig = new_rig(OFTEN)
    rig.learner()
    rig.sender().train_and_save(2)
    pin(rig.objects, copy_version(rig.objects, None, "1"))
    worker = start(rig)
    client = connect(worker)
    client.wait = False
    watcher = client.open(OBS, train=False)
    [name] = [w["id"] for w in rig.status()["workers"] if w["role"] == "gateway"]
    give_order(rig.objects, rig.broker, verb, name=name, senders=[])
    assert not client.open(OBS).recorded
    rig.wait_for_worker(worker, "state", {"pause": "paused", "block": "blocked"}[verb])
    assert (watcher.action, watcher.version) == (0, 2)
    give_order(rig.objects, rig.broker, "rollback", version=1)
    rig.wait(lambda _: (watcher.step(OBS, 0), watcher.version) == (1, 3))


def test_a_stored_policy_is_played_with_no_learner_and_an_empty_redis(new_rig, connect):
    rig = new_rig(OFTEN)
    learner = rig.learner()
    rig.sender().train(1)
    learner.stop()
    rig.broker.command("FLUSHALL")
    assert connect(start(rig)).open(OBS, train=False).action == 1


def test_a_client_goes_on_through_a_restart_and_a_stop_loses_no_step(new_rig, connect):
    rig = new_rig()
    rig.learner()
    worker = start(rig)
    client = connect(worker)
    episode = client.open(OBS)
    walk(episode, 3, close=False)
    assert worker.stop() is Outcome.AGAIN
    assert rig.status()["steps"]["produced"] == 3
    start(rig, worker.address)
    walk(episode, 6)  # the first of these has lost its action
    walk(client.open(OBS), 11)
    status = rig.wait_for(produced=19, updates=1)
    assert status["episodes"] == 1
    with pytest.raises(ValueError, match="closed"):
        episode.step(OBS, 1)


def test_clients_hear_that_the_run_has_finished(new_rig, connect, monkeypatch):
    monkeypatch.setattr(gateway, "FAREWELL_S", 2)
    rig = new_rig({"stop.steps": 2 * BATCH})
    rig.learner()
    worker = start(rig)
    with pytest.raises(Finished):
        walk(connect(worker).open(OBS), 10**6)
    assert worker.join() is Outcome.FINISHED


def test_a_revised_run_restarts_its_gateway(new_rig):
    rig = new_rig()
    worker = start(rig)
    rig.revise({"gateway.max_idle_s": 5})
    rig.learner()
    assert worker.join() is Outcome.AGAIN


def test_keys_admit_the_listed_clients_and_no_others(new_rig, connect, tmp_path, caplog):
    rig = new_rig()
    listed, removed = make_keys(tmp_path, ["listed", "removed"])
    (tmp_path / "removed.allowed").unlink()
    worker = start(rig, keys=tmp_path)
    assert connect(worker, keys=listed).describe()["observation"]["shape"] == [4]
    for keys in (None, removed):
        with pytest.raises(GatewayError, match="no_answer"):
            connect(worker, keys=keys, timeout_s=0.5).describe()
    rig.wait(lambda _: "Refused a client" in caplog.text)
    assert connect(worker, keys=make_keys(tmp_path, ["later"])[0]).describe()


def test_oversized_and_misframed_messages_get_replies_and_harm_nobody(new_rig, connect):
    rig = new_rig({"gateway.max_request_mb": 0.01})
    rig.learner()
    worker = start(rig)
    episode = connect(worker).open(OBS)
    with plain_socket(worker, zmq.DEALER) as socket:
        for frames, code in (([request(bytes(20_000_000))], "too_large"), ([b"x"] * 9, "bad_request")):
            socket.send_multipart(frames)
            assert msgpack.unpackb(socket.recv())["error"] == code
        socket.send(bytes(65_000_000))
        with pytest.raises(GatewayError, match=r"too_large.*max_request_mb = 0\.01"):
            episode.step(np.zeros(65_000_000, np.uint8), 1)
        with pytest.raises(GatewayError, match=r"bad_shape: obs has shape \[40\]"):
            episode.step(np.zeros(40), 1)
    walk(episode, SEGMENT)
    rig.wait_for(produced=SEGMENT, quarantined=0)


def test_a_lockstep_run_refuses_a_gateway_by_name(new_rig):
    with pytest.raises(BadInput, match="staleness.lockstep"):
        start(new_rig({"staleness.lockstep": True, "collector.count": 1})).join()


def test_the_client_works_as_a_copied_file_without_mqrl(new_rig, tmp_path):
    shutil.copy(client_module.__file__, tmp_path / "copied.py")
    script = (
        "import sys; sys.modules['mqrl'] = None; import copied; "
        "print(copied.Client(sys.argv[1]).describe()['action']['kind'])"
    )
    command = [sys.executable, "-c", script, start(new_rig()).address]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "discrete\n"


def test_the_numbers_in_a_clients_info_are_charted_however_they_are_nested(new_rig, connect):
    rig = new_rig({"env.info": ["speed", "arm.angle"]})
    learner = rig.learner(Witness())
    episode = connect(start(rig)).open(OBS)
    for _ in range(BATCH):
        episode.step(OBS, 1, info={"speed": np.array([2]), "arm": {"angle": np.float32(3)}, (1, 2): object()})
    rig.wait_for(updates=1)
    assert sum(s["info"] for s in learner.trainer.segments).tolist() == [
        [2 * BATCH, BATCH],
        [3 * BATCH, BATCH],
    ]


def test_a_client_takes_an_address_without_tcp_and_names_a_wrong_one(new_rig):
    with Client(start(new_rig()).address.removeprefix("tcp://")) as client:
        assert not client.describe()["masked"]
    with pytest.raises(ValueError, match="tcp://HOST:PORT"):
        Client("127.0.0.1")


def test_the_manuals_client_trains_until_the_run_has_finished(new_rig, monkeypatch):
    monkeypatch.setattr(gateway, "FAREWELL_S", 2)
    rig = new_rig({"stop.steps": 4 * BATCH})
    rig.learner()
    example = re.search(r"```python\n(.*?)```", (CHECKOUT / "docs/gateway.md").read_text(), re.DOTALL)[1]
    exec(example.replace(DEFAULT_ADDRESS, start(rig).address), {})
    assert rig.status()["updates"] >= 4
