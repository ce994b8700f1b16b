"""The files in deploy/redis, filled in as docs/redis.md says, under the real roles."""

import hashlib
import json
import re
import threading
from pathlib import Path

import pytest
import redis

from mqrl.autoscaler.loop import Autoscaler
from mqrl.broker.connection import Broker, Denied
from mqrl.broker.lease import Lease
from mqrl.broker.steering import ScaleOrder, announce_order
from mqrl.broker.view import read_view
from mqrl.cli.check import try_redis
from mqrl.cli.listings import runs
from mqrl.cli.queue import findings_of
from mqrl.cli.status import snapshot_for_reading
from mqrl.cli.steer import pause, scale
from mqrl.errors import Unavailable
from mqrl.fleet.location import RunLocation
from mqrl.fleet.pool import Pool
from mqrl.learner.recovery import Recovery
from mqrl.learner.state import LearnerState
from mqrl.run.record import write_record
from mqrl.run.retry import Retrier
from mqrl.run.stored.orders import give_scale_order
from mqrl.run.worker import Heartbeat, Outcome, open_job
from mqrl.store.layout import RunStore
from tests.support.rig import DQN, OFTEN, SEGMENT, Recorder, rigs
from tests.support.servers import HOST, RedisServer, wait_until

SHIPPED = Path(__file__).parents[2] / "deploy" / "redis"
USERS = ("learner", "collector", "viewer")


class ShippedServer(RedisServer):
    def __init__(self, folder, binary, filled_in):
        super().__init__(folder, binary)
        self._args = ["--port", self.port]
        acl = (SHIPPED / "users.acl").read_text()
        for user in USERS if filled_in else ():
            digest = hashlib.sha256(f"{user}-secret".encode()).hexdigest()
            acl = re.sub(f"(?m)^user {user} .*", rf"\g<0> #{digest}", acl.replace("{RUN}", "{rig}"))
        self._data.mkdir()
        (self._data / "users.acl").write_text(acl)
        (self._data / "redis.conf").write_text((SHIPPED / "redis.conf").read_text())

    def url_of(self, user):
        return f"redis://{user}:{user}-secret@{HOST}:{self.port}/1"

    def client_of(self, user):
        return self.client(username=user, password=f"{user}-secret", db=1)


@pytest.fixture(scope="module")
def server(binary, tmp_path_factory):
    with ShippedServer(tmp_path_factory.mktemp("redis"), binary, filled_in=True) as server:
        yield server


@pytest.fixture
def new_rig(server, tmp_path_factory, monkeypatch):
    """Its status is read as the viewer."""
    with rigs(tmp_path_factory, monkeypatch) as make:
        yield lambda settings=None: make(server.url_of("viewer"), settings)


def test_the_files_as_shipped_let_nobody_in(binary, tmp_path):
    assert not re.search(r"nopass| [>#]", (SHIPPED / "users.acl").read_text())
    with ShippedServer(tmp_path, binary, filled_in=False) as server:
        logins = [{"username": user, "password": word} for user in ("default", *USERS) for word in ("", user)]
        for login in ({}, *logins):
            with server.client(**login) as client, pytest.raises(redis.AuthenticationError):
                client.ping()


@pytest.mark.parametrize("settings", [{}, {"staleness.lockstep": True, "collector.count": 2}])
def test_a_run_trains_to_its_end_under_the_shipped_users(server, new_rig, settings, caplog):
    rig = new_rig({**settings, "stop.steps": 400, "queue.max_mb": 0.006, "staleness.max_reuse": 1})
    learner = rig.learner(url=server.url_of("learner"))
    wait_until(rig.version)
    with server.client_of("collector") as client:
        client.xadd(rig.broker.keys["stream"], {"junk": 1})
    fleet = [rig.collector(server.url_of("collector")) for _ in range(2)]
    assert [worker.join() for worker in (learner, *fleet)] == [Outcome.FINISHED] * 3
    status = rig.wait_for(state="finished", consumed=400, lost=0, workers=[])
    assert status["quarantine"]["entries"] == 1
    assert not rig.log()
    assert "Retrying" not in caplog.text
    assert read_view(rig.connect(server.url_of("collector"))).finished(1)


@pytest.mark.parametrize("user", ["collector", "learner"])  # `mqrl train` runs every role as the learner
def test_a_replay_run_gets_its_ladder_and_its_verdict_under_the_shipped_users(server, new_rig, user, caplog):
    rig = new_rig({**DQN, "stop.target_return": 5, "eval.every_s": 0.01})
    learner = rig.learner(url=server.url_of("learner"))
    credit = rig.sender(server.url_of(user)).credit()
    assert (credit.rank, credit.fleet) == (0, 1)
    evaluator = rig.evaluator(server.url_of(user))
    assert [learner.join(), evaluator.join()] == [Outcome.FINISHED] * 2
    assert "Retrying" not in caplog.text


def test_the_viewer_may_audit_and_only_the_learners_user_may_steer(server, new_rig):
    rig = new_rig()
    rig.learner(url=server.url_of("learner"))
    rig.sender(server.url_of("collector")).train(1)
    store = rig.objects.store.url
    findings = findings_of(
        snapshot_for_reading(RunLocation.of("rig", server.url_of("viewer"), store)), actions=True
    )
    assert (findings["ledger"].result, findings["segments"].checked) == ("ok", 2)
    for user in ("viewer", "collector"):
        with pytest.raises(Denied, match="may not steer"):
            pause(run="rig", redis=server.url_of(user), store=store)
        with pytest.raises(Denied, match="may not steer"):
            scale(count="0", run="rig", redis=server.url_of(user), store=store)
    assert rig.objects.bundles("orders") == rig.objects.bundles("scale") == []
    pause(run="rig", redis=server.url_of("learner"), store=store)
    assert rig.status()["state"] == "paused"


def test_an_earlier_run_that_the_acl_hides_leaves_the_live_one_in_sight(server, new_rig, capsys):
    rig = new_rig()
    rig.learner(url=server.url_of("learner"))
    rig.sender(server.url_of("collector")).train(1)
    write_record(RunStore(rig.objects.store, "earlier"), rig.record)
    runs(redis=server.url_of("viewer"), store=rig.objects.store.url, as_json=True)
    assert [row["state"] for row in json.loads(capsys.readouterr().out)] == ["created", "running"]


def test_a_collectors_user_can_follow_the_count_and_cannot_set_it(server, new_rig, monkeypatch):
    monkeypatch.setattr("mqrl.fleet.pool.SETTLE_S", 0)
    rig = new_rig({"collector.count": "auto", "autoscale.min": 3})
    learner, collector = (rig.connect(server.url_of(user)) for user in ("learner", "collector"))
    Autoscaler(rig.objects, learner, "one").tick(rig.record.config, rig.record.revision)
    give_scale_order(rig.objects, learner, 5)
    host = Pool(rig.objects, lambda: rig.record, collector, list)
    host.tick()
    assert host.count == rig.status()["scale"]["collectors"] == 5
    with pytest.raises(Unavailable, match=r"(?i)ACL|permission"):
        announce_order(collector, ScaleOrder(2**50, 4096))


@pytest.mark.parametrize("user", ["collector", "viewer"])
def test_only_the_learner_can_publish_trim_or_delete(server, new_rig, user):
    rig = new_rig()
    learner = rig.learner(url=server.url_of("learner"))
    rig.sender(server.url_of("collector")).train(1)
    learner.kill()
    keys, log, version = rig.broker.keys, rig.log(), rig.version()
    stream, other = keys["stream"], keys["stream"].replace("{rig}", "{rig2}")
    forbidden = [
        ("HSET", keys["version"], "number", 99),
        ("HDEL", keys["state"], "holder"),
        ("XTRIM", stream, "MAXLEN", 0),
        ("XDEL", stream, log[0][0]),
        *((command, stream) for command in ("DEL", "UNLINK")),
        *((command, stream, 0) for command in ("SET", "EXPIRE")),
        ("RENAME", stream, keys["turns"]),
        ("XADD", other, "*", "a", 1),
        ("XRANGE", other, "-", "+"),
        *([("XADD", stream, "*", "a", 1)] if user == "viewer" else []),
    ]
    with server.client_of(user) as client:
        for command in forbidden:
            with pytest.raises(redis.exceptions.NoPermissionError):
                client.execute_command(*command)
            for declared in ([], list(keys.values())):  # to declare a key gives no right to it
                with pytest.raises(redis.ResponseError, match=r"(?i)can't|ACL failure"):
                    client.eval("return redis.call(unpack(ARGV))", len(declared), *declared, *command)
    with pytest.raises(Unavailable, match="deploy/redis/users.acl"):
        Lease(rig.connect(server.url_of(user)), learner.id, 1).trim(log[-1][0])
    assert (rig.log(), rig.version()) == (log, version)


@pytest.mark.parametrize("user", USERS)
def test_no_user_reaches_another_run(server, user):
    broker = Broker(server.url_of(user), "other", "id")
    with pytest.raises(Unavailable, match="deploy/redis/users.acl"):
        read_view(broker)
    broker.close()


@pytest.mark.parametrize("sends_again", [True, False])
def test_the_gap_that_xadd_maxlen_leaves_is_counted_as_lost(server, new_rig, sends_again):
    rig, trainer, busy, go = new_rig(OFTEN), Recorder(), threading.Event(), threading.Event()
    trainer.before_update = lambda: busy.set() or go.wait(60)
    rig.learner(trainer, server.url_of("learner"))
    sender = rig.sender(server.url_of("collector"))
    sender.send(2)
    assert busy.wait(60)
    sender.send(3)
    with server.client_of("collector") as client:
        client.xadd(rig.broker.keys["stream"], {"junk": 1}, maxlen=0, approximate=False)
    if sends_again:
        sender.push(update=0)
    go.set()
    rig.wait_for(consumed=2 * SEGMENT, lost=3 * SEGMENT, queued=SEGMENT * sends_again)
    sender.train(1)
    assert trainer.tags == [1, 2, 6, 7]


@pytest.mark.parametrize(
    ("role", "user"), [("learner", "collector"), ("learner", "viewer"), ("evaluator", "viewer")]
)
def test_a_role_with_the_wrong_user_stops_with_the_error(server, new_rig, role, user):
    rig = new_rig()
    orders = {"store": rig.objects.store.url, "run": "rig", "redis": server.url_of(user), "overrides": {}}
    job = open_job(role, {**orders, "worker": "abc"}, Retrier(), lambda: None)
    with pytest.raises(Denied, match="deploy/redis/users.acl"), Heartbeat(job, role):
        Recovery(job, LearnerState(job, Recorder(), "cpu")).wait_for_lease()
    job.broker.close()
    with pytest.raises(Denied, match="deploy/redis/users.acl"):
        RunLocation.of("rig", server.url_of(user), rig.objects.store.url).check(role)


def test_check_tries_the_users_rights(server, tmp_path):
    def found(user, run="rig"):
        return try_redis(RunLocation.of(run, server.url_of(user), tmp_path))["status"]

    assert [found("learner"), found("collector"), found("collector", None)] == ["ok", "warning", "ok"]
    with pytest.raises(Denied):
        found("learner", "other")
