"""Real runs, with MLflow's real server and with W&B's real client, offline."""

import os
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

import mqrl
from mqrl.broker.connection import Broker
from mqrl.broker.lease import Lease
from mqrl.broker.registry import remove_worker
from mqrl.fleet.process import tagged_processes
from mqrl.fleet.spawn import new_supervisor_tag
from mqrl.fleet.trackers import Trackers
from mqrl.run.configure import load_config
from mqrl.run.stored.events import Row, write_events
from mqrl.tracking.loop import Sender
from tests.support.runs import record_run
from tests.support.servers import Mlflow, Proxy, wait_until
from tests.support.shell import SIMULATOR, SMALL, settings
from tests.support.small_envs import Dice
from tests.tracking.trackers import InMlflow, charted, offline_run, wandb_curves

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


def test_both_trackers_get_each_step_once_through_kills_a_rollback_an_outage_and_a_resume(shell, server):
    shell.env |= {
        "MLFLOW_TRACKING_URI": server.url,
        "MLFLOW_TRACKING_TOKEN": "hunter2",
        "HOME": str(shell.folder),
    }
    mlflow = InMlflow(server, "live")
    tracked = settings("track.mlflow.experiment=live", "track.wandb.project=live", "algo.epochs=1")
    paced = settings("checkpoint.every_s=0.5", "eval.every_s=1", "eval.episodes=1", "publish.keep=1000")
    train = shell.start("train", SIMULATOR, "--algo", "ppo", *SMALL, *tracked, *paced)
    train.until(lambda: mlflow.last_step() and mlflow.last_step("evaluator"), "points in MLflow")
    assert mlflow.status == "RUNNING"
    assert "is live" in shell.run("track", status=2).err
    shell.run("versions", "rollback", "best", "--yes")
    os.kill(shell.workers("learner")[0]["pid"], signal.SIGKILL)

    # Training goes on beside a server that hangs, and the command ends.
    server.freeze()
    try:
        shell.trains(train, 10)
        train.stop()
    finally:
        server.thaw()
    assert "To send the rest later: mqrl track" in train.err
    shell.falls_silent()

    steps = shell.status()["steps"]["consumed"] + 200
    resumed = shell.run("train", "--run", shell.open()[0].run, "--steps", steps, "--set", "algo.epochs=2")
    if "To send the rest later" in resumed.err:  # on a machine so busy that the imports outlast the wait
        shell.run("track")
    objects, (config, history) = shell.open()[0], offline_run(shell.folder)
    assert mlflow.curves() == charted(objects) == wandb_curves(history)
    assert mlflow.last_step() == mlflow.last_step("evaluator") >= steps
    assert (mlflow.table("params")["algo.epochs"], mlflow.table("tags")["changed.algo.epochs"]) == ("1", "2")
    assert (mlflow.status, config["algo"]["epochs"]) == ("FINISHED", 2)
    assert not [
        file for file in shell.folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
    ]


def test_mlflow_takes_any_name_and_gets_nothing_twice_after_half_a_sending(tmp_path, server, monkeypatch):
    given = {
        "track.mlflow": {"experiment": "odd 'names'", "uri": server.url},
        "env.kwargs": {"a[0]": "x" * 9000},
    }
    objects, record = record_run(
        tmp_path, "a run", "Own-v0", Dice.observation_space, Dice.action_space, given
    )
    tags, mlflow = (
        ["info/a[0]", "info/a(0)", "info/../b", "info/" + "c" * 300],
        InMlflow(server, "odd 'names'"),
    )

    def chart(steps, value):
        write_events(
            objects,
            "learner",
            0,
            [Row(step=n, time=n + value, scalars=dict.fromkeys(tags, value)) for n in steps],
        )

    chart([1, 2], 1)
    sender = Sender("mlflow", objects, record)
    with monkeypatch.context() as patch:
        patch.setattr("mlflow.MlflowClient.set_tag", None)
        with pytest.raises(mqrl.MqrlError, match="Cannot send to mlflow"):
            sender.catch_up()
    chart([1, 2, 3], 5)
    assert Sender("mlflow", objects, record).catch_up() == 3
    assert list(mlflow.curves().values()) == [[(1, 1), (2, 1), (3, 5)]] * len(tags)

    for seed in (4, 0):
        Sender("mlflow", objects, replace(record, config=load_config("Own-v0", {**given, "seed": seed})))
        assert (mlflow.table("params")["seed"], mlflow.table("tags")["changed.seed"]) == ("0", str(seed))


def test_only_the_leaders_supervisor_sends_and_it_outlasts_an_outage(
    tmp_path, server, redis_url, caplog, monkeypatch
):
    monkeypatch.setattr("mqrl.fleet.trackers.RETRY_S", (0.5, 0.5))
    mlflow = InMlflow(server, "standby")
    with Proxy(server.port) as network, closing(Broker(redis_url, "run", "id", 10)) as broker:
        given = {"track.mlflow": {"experiment": "standby", "uri": f"http://127.0.0.1:{network.port}"}}
        objects, record = record_run(
            tmp_path, "run", "Own-v0", Dice.observation_space, Dice.action_space, given
        )
        write_events(objects, "learner", 0, [Row(step=10, time=1e9, scalars={"episodes/return": 1})])
        owner = SimpleNamespace(tag=new_supervisor_tag(), stopping=False, hurried=False)
        owner.living_by_role = lambda: {"learner": ["own"]}
        track = record.config.track

        assert Lease.acquire(broker, "other")
        with Trackers(owner, objects, broker, track, learns=True) as standby:
            standby.follow(track)
        assert not mlflow.last_step()

        remove_worker(broker, "other")
        assert Lease.acquire(broker, "own")
        network.cut()
        with Trackers(owner, objects, broker, track, learns=True) as leader:
            wait_until(lambda: leader.follow(track) or "Training goes on" in caplog.text, 120)
            network.mend()
            wait_until(lambda: leader.follow(track) or mlflow.last_step(), 120)
            server.freeze()
            owner.hurried = True  # as after a second Ctrl-C
        server.thaw()
    assert caplog.text.count("Cannot send to mlflow") == 1
    assert "takes too long to wait for. To send the rest later: mqrl track --run run" in caplog.text
    assert not tagged_processes(owner.tag)


def test_with_no_server_mlflow_gets_a_database_that_a_kill_cannot_spoil(shell):
    (folder := shell.folder / "my 100% project").mkdir()
    given = {"track.mlflow.experiment": "local"}
    objects, _ = record_run(
        folder / "runs", "run", "Own-v0", Dice.observation_space, Dice.action_space, given
    )
    write_events(objects, "learner", 0, [Row(step=10, time=1e9, scalars={"episodes/return": 1})])
    first = shell.start("track", cwd=folder)
    first.until(lambda: any(file.stat().st_size for file in folder.rglob("*.db")), "the first tables")
    first.stop(signal.SIGKILL, -signal.SIGKILL)
    assert not (folder / "mlflow.db").exists()
    assert "Sent 1 row to mlflow" in shell.run("track", cwd=folder).out
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        assert database.execute("select key, step from metrics").fetchall() == [("episodes/return", 10)]
