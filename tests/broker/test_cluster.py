"""Runs on a real Redis Cluster, under the shipped users, while its slots move and its nodes die."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import closing

import pytest

from mqrl.broker import cluster as routing
from mqrl.broker.connection import Broker, Denied
from mqrl.broker.registry import remove_worker
from mqrl.broker.view import read_totals, read_view
from mqrl.cli.queue import findings_of
from mqrl.cli.status import snapshot_for_reading
from mqrl.errors import BadInput, MqrlError, Unavailable
from mqrl.fleet.location import RunLocation
from mqrl.run.retry import Retrier
from tests.support.redis_cluster import RUN, SLOT, Node, redis_cluster
from tests.support.rig import SEGMENT, rigs, up_to
from tests.support.scraping import get
from tests.support.servers import HOST, RedisServer, free_port, wait_until
from tests.support.shell import NO_EVALUATOR, SMALL, balances

slow = pytest.mark.slow  # a cluster takes seconds to form


def connect(url, run=RUN, role="learner"):
    return closing(Broker(url, run, "id", 5, role))


@pytest.fixture(scope="module")
def cluster(binary, tmp_path_factory):
    with redis_cluster(tmp_path_factory.mktemp("cluster"), binary) as cluster:
        yield cluster


@pytest.fixture
def new_rig(tmp_path_factory, monkeypatch):
    with rigs(tmp_path_factory, monkeypatch) as make:
        yield make


def keys_declared(node, broker):
    """The number of keys with which the node gets a script."""
    read_view(broker)
    with node.client() as admin:
        admin.config_set("slowlog-log-slower-than", 0)
        read_view(broker)
        admin.config_set("slowlog-log-slower-than", -1)
        calls = [entry["command"].split() for entry in admin.slowlog_get(100)]
    return next(int(words[2]) for words in calls if words[0] == b"EVALSHA")


def audit(rig):
    findings = findings_of(
        snapshot_for_reading(RunLocation.of(RUN, rig.url, rig.objects.store.url)), actions=False
    )
    assert [problem for finding in findings.values() for problem in finding.problems] == []
    assert findings["ledger"].result == "ok"


def goes_on(rig):
    start = rig.wait(lambda _: True)["updates"]
    return rig.wait(lambda status: status["updates"] >= start + 3)


@slow
def test_any_node_leads_to_any_run(cluster):
    for run in ("a", "b", RUN, "é +1"):
        for n, node in enumerate(cluster.nodes):
            with connect(node.url, run) as broker:
                broker.check()
                assert broker.command("HINCRBY", broker.keys["drops"], "visits", 1) == n + 1
                assert read_view(broker).drops == {"visits": n + 1}
    with connect(f"redis://{HOST}:{free_port()},{HOST}:{cluster.replica.port}", "a") as broker:
        assert read_view(broker).drops == {"visits": 4}


@slow
def test_the_check_reaches_the_runs_own_node_and_names_what_a_cluster_lacks(cluster):
    url = cluster.others[0].url
    with connect(url.replace("/0", "/3")) as broker, pytest.raises(Denied, match="Take the database's"):
        broker.check()
    cluster.owner.ask("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    try:
        with connect(url) as broker, pytest.raises(MqrlError, match="allkeys-lru"):
            broker.check()
    finally:
        cluster.owner.ask("CONFIG", "SET", "maxmemory-policy", "noeviction")


@slow
def test_a_script_declares_every_key_that_its_user_may(cluster, caplog):
    rights = ["on", ">secret", "+@all", f"~mqrl:{{{RUN}}}:in:*", f"%R~mqrl:{{{RUN}}}:ctl:*"]
    for node in cluster.nodes:
        node.ask("ACL", "SETUSER", "no-selector", *rights)
        node.ask("ACL", "SETUSER", "no-list", *rights, "-cluster")
    for user in ("learner", "collector", "viewer", "no-selector", "no-list"):
        with connect(cluster.others[0].url_of(user), role=None) as broker:
            broker.check()
            assert keys_declared(cluster.owner, broker) == (2 if "no-" in user else len(broker.keys))
        assert ("Give it +cluster|slots" in caplog.text) == (user == "no-list")


@pytest.mark.parametrize("hides_shards", [False, True])
def test_only_a_server_that_may_be_sharded_is_sent_every_key(tmp_path, hides_shards):
    args = ["--rename-command", "CLUSTER", ""] if hides_shards else []
    with RedisServer(tmp_path, args=args) as server, connect(server.url) as broker:
        assert keys_declared(server, broker) == (len(broker.keys) if hides_shards else 2)
    assert routing.with_spare_nodes(server.url) == server.url


@slow
@pytest.mark.parametrize("declared", ["all", "two"])
def test_no_script_runs_on_half_of_the_keys(cluster, new_rig, monkeypatch, declared):
    monkeypatch.setattr(routing, "MIGRATION_WAIT_S", 0.001)
    if declared == "two":
        monkeypatch.setattr(routing.Router, "may_be_sharded", lambda _: False)
    node = cluster.others[1]
    rig = new_rig(node.url_of("viewer"))
    learner, sender = rig.learner(url=node.url_of("learner")), rig.sender(node.url_of("collector"))
    sender.train(1)
    payload, before = sender.payload(), sender.member.accepted
    sender.push(1, payload)
    sender.member.accepted = before  # as if the reply had been lost
    stages = 0
    for _ in cluster.migration():
        stages += 1
        for script in (lambda: sender.producer.push(payload, SEGMENT, 1), sender.claim, sender.beat):
            with pytest.raises(Unavailable, match="moving the run's hash slot.*--cluster fix"):
                script()
    assert stages > 10
    sender.push(1, payload)
    sender.send()
    status = rig.wait_for(produced=4 * SEGMENT, consumed=4 * SEGMENT)
    assert (learner.trainer.tags, status["quarantine"]["entries"]) == (up_to(4), 0)
    assert read_view(rig.broker).tally["promised"] == 0
    assert not any(node.ask("CLUSTER", "COUNTKEYSINSLOT", SLOT) for node in cluster.others)
    learner.stop()
    cluster.owner.ask("FLUSHALL")


@slow
def test_a_run_loses_nothing_to_migrations_and_goes_on_after_a_failover(binary, tmp_path, new_rig):
    with redis_cluster(tmp_path, binary) as cluster:
        first = cluster.owner
        rig = new_rig(first.url_of("viewer"))
        learner = rig.learner(url=first.url_of("learner"))
        # The pause leaves the servers their share of a small machine.
        fleet = [rig.collector(first.url_of("collector"), lambda: time.sleep(0.01)) for _ in range(2)]
        goes_on(rig)
        list(cluster.migration())
        goes_on(rig)
        cluster.migrate_atomically() if "valkey" in binary else list(cluster.migration())
        status = goes_on(rig)
        assert (status["steps"]["lost"], status["quarantine"]["entries"]) == (0, 0)
        audit(rig)

        assert cluster.owner is first
        cluster.replicate()
        goes_on(rig)
        first.kill()
        for _ in range(10):  # other nodes answer, which must not pass for a limit on size
            with pytest.raises(Unavailable):
                rig.broker.script("flag", "full", memoryview(bytes(1_100_000)))
        cluster.fail_over()
        goes_on(rig)
        for collector in fleet:
            collector.stop()
        status = rig.wait(lambda status: status["steps"]["queued"] < 2 * SEGMENT)
        assert status["steps"]["consumed"] == learner.trainer.steps
        assert status["steps"]["produced"] == sum(end for _, end in read_totals(rig.broker).senders.values())
        learner.stop()  # its checkpoint covers what it had read and the replica lacked
        audit(rig)


@slow
def test_what_a_frozen_primary_had_not_replicated_is_counted_as_lost(tmp_path, new_rig):
    with redis_cluster(tmp_path) as cluster:
        cluster.replicate()
        rig = new_rig(cluster.owner.url)
        learner, sender = rig.learner(), rig.sender()
        sender.train(1)
        learner.awake.clear()
        wait_until(lambda: not cluster.owner.ask("INFO", "clients")["blocked_clients"])
        with cluster.owner.client(single_connection_client=True) as admin:
            admin.set(f"{{{RUN}}}:mark", 1)
            assert admin.wait(1, 9000) == 1
        cluster.owner.ask("ACL", "SETUSER", "default", "-psync", "-sync")  # the replica cannot link up again
        cluster.owner.ask("CLIENT", "KILL", "TYPE", "replica")
        sender.send(3)
        cluster.owner.freeze()
        cluster.fail_over()
        learner.awake.set()
        Retrier().retry("Redis", sender.beat)
        rig.wait_for(produced=5 * SEGMENT)
        sender.train(1)
        rig.wait_for(produced=7 * SEGMENT, consumed=4 * SEGMENT, lost=3 * SEGMENT)
        assert learner.trainer.tags == [1, 2, 6, 7]
        learner.stop()


@pytest.mark.parametrize("gone", ["stream", "tally", "senders", "credits", "state", "version cache"])
def test_a_run_goes_on_from_some_of_its_keys(redis_url, new_rig, monkeypatch, gone):
    """That is what a replica has whose primary died in the middle of a migration."""
    monkeypatch.setattr("mqrl.learner.intake.RECONCILE_S", 0.1)
    rig = new_rig(redis_url)
    learner, sender = rig.learner(), rig.sender()
    sender.train(1)
    others = [rig.sender()]
    while not isinstance(others[-1].claim(), str):  # until they hold every credit
        others.append(rig.sender())
    rig.broker.command("DEL", *(rig.broker.keys[name] for name in gone.split()))
    for other in others:
        remove_worker(rig.broker, other.id)
    sender.send(4)
    rig.wait_for(produced=6 * SEGMENT, consumed=6 * SEGMENT)
    assert learner.trainer.tags == up_to(6)
    rig.wait(lambda _: read_view(rig.broker).tally["promised"] == 0)


@slow
def test_commands_work_through_a_migration_and_after_the_urls_node_has_died(tmp_path, shell):
    with redis_cluster(tmp_path) as cluster:
        first, port = cluster.others[0], free_port()
        url = first.url_of("learner")
        shell.env["MQRL_REDIS"] = f"{url},{HOST}:{cluster.others[1].port}"
        words = ["--run", RUN, "--algo", "ppo", "--redis", url, "--http", port, *SMALL, *NO_EVALUATOR]
        train = shell.start("train", "CartPole-v1", *words)
        shell.trains(train)
        list(cluster.migration())
        shell.trains(train)
        assert shell.status()["steps"]["lost"] == 0
        assert shell.run("queue", "audit", "--json").json["ok"]
        shell.run("pause")
        assert [(row["run"], row["state"]) for row in shell.run("runs", "--json").json] == [(RUN, "paused")]

        assert cluster.owner is first
        cluster.replicate()
        [collector] = shell.workers("collector")
        first.kill()
        os.kill(collector["pid"], signal.SIGKILL)  # the next one never sees the node that the URL names
        cluster.fail_over()
        shell.run("resume")
        shell.trains(train, 5)
        train.until(lambda: get(f"http://{HOST}:{port}/readyz")[0] == 200, "being ready")
        shell.run("stop", "--yes")
        train.ends()
        assert shell.run("queue", "audit", "--json").json["ok"]
        status = shell.run("status", "--json").json
        assert (status["state"], balances(status)) == ("finished", True)


@slow
def test_nodes_that_announce_an_ip_address_or_none_are_reached_by_the_certificates_name(tmp_path):
    key, certificate, ports = tmp_path / "key.pem", tmp_path / "certificate.pem", []
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost"
    command = ["openssl", *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)

    def with_tls():
        ports.append(free_port())
        files = ["--tls-cert-file", certificate, "--tls-key-file", key]
        return ["--tls-port", ports[-1], *files, "--tls-auth-clients", "no"]

    with redis_cluster(tmp_path, args=with_tls) as cluster:
        for visits, announced in enumerate(("ip", "unknown-endpoint"), 1):
            cluster.others[0].ask("CONFIG", "SET", "cluster-preferred-endpoint-type", announced)
            with connect(f"rediss://localhost:{ports[1]}?ssl_ca_certs={certificate}") as broker:
                assert broker.command("HINCRBY", broker.keys["drops"], "visits", 1) == visits


def test_a_cluster_without_slots_is_an_outage_and_its_socket_is_refused(binary, tmp_path):
    with (
        tempfile.TemporaryDirectory() as short,  # a socket's path has a limit
        Node(tmp_path, binary, ["--unixsocket", f"{short}/s"]) as node,
    ):
        with connect(node.url) as broker, pytest.raises(Unavailable, match="--cluster check") as caught:
            broker.check()
        assert type(caught.value) is Unavailable
        with connect(f"unix://{short}/s") as broker, pytest.raises(MqrlError, match="Write redis://HOST"):
            broker.check()


def test_several_hosts_must_be_of_a_cluster(redis_server):
    hosts = f"{HOST}:{free_port()},{HOST}:{redis_server.port}"
    with connect(f"redis://{hosts}") as broker, pytest.raises(Denied, match="nodes of one cluster"):
        broker.check()
    with pytest.raises(BadInput, match="is not valid"):
        connect(f"redis://{hosts},{HOST}:port")
