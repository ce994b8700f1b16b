import shutil
import subprocess
from contextlib import ExitStack

import pytest

from mqrl.broker.registry import remove_worker
from mqrl.errors import MqrlError, Unavailable
from mqrl.run.stored.epochs import BLOCK
from tests.support.rig import BATCH, SEGMENT
from tests.support.servers import HOST, RedisServer, free_port, wait_until


def goes_on(rig, updates=5):
    start = rig.wait(lambda _: True)["updates"]
    return rig.wait(lambda status: status["updates"] >= start + updates)


def snapshot(rig):
    """Returns what takes Redis back to now, at once, as a failover to a replica that was behind does."""
    dump = (
        "local all = {} for i, key in ipairs(KEYS) do all[i] = redis.call('DUMP', key) or '' end return all"
    )
    restore = """for i, key in ipairs(KEYS) do
        redis.call('DEL', key)
        if ARGV[i] ~= '' then redis.call('RESTORE', key, 0, ARGV[i]) end
    end"""
    keys = [len(rig.broker.keys), *rig.broker.keys.values()]
    values = rig.broker.command("EVAL", dump, *keys)
    return lambda: rig.broker.command("EVAL", restore, *keys, *values)


def test_a_restart_with_its_data_costs_nothing(new_rig, tmp_path):
    with RedisServer(tmp_path, persist=True) as server:
        rig = new_rig(url=server.url)
        rig.learner(), rig.collector()
        goes_on(rig)
        server.restart(keep_data=True)
        status = goes_on(rig)
        assert status["steps"]["lost"] == status["quarantine"]["entries"] == 0


def test_after_an_empty_restart_a_living_learner_goes_on_from_memory(new_rig, redis_server):
    rig = new_rig()
    learner, sender = rig.learner(), rig.sender()
    sender.train(2)
    learner.awake.clear()
    # Whatever read was under way ends first.
    wait_until(lambda: not rig.broker.command("INFO", "clients")["blocked_clients"])
    sender.send(3)
    redis_server.restart(keep_data=False)
    learner.awake.set()
    rig.wait_for(state="running", version=BLOCK)
    sender.beat()
    status = rig.wait_for(produced=7 * SEGMENT, consumed=2 * BATCH, lost=3 * SEGMENT)
    sender.train(1)
    assert (status["updates"], learner.trainer.tags) == (2, [1, 2, 3, 4, 8, 9])


def test_with_redis_and_the_learner_both_gone_the_run_goes_on_from_the_store(new_rig, redis_server):
    rig = new_rig()
    learner, sender = rig.learner(), rig.sender()
    sender.train(1)
    learner.stop()
    learner = rig.learner()
    sender.train(2)
    learner.kill()
    redis_server.restart(keep_data=False)
    learner = rig.learner()
    rig.wait_for(state="running", version=2 * BLOCK, produced=BATCH)
    sender.train(1)
    rig.wait_for(produced=4 * BATCH, consumed=2 * BATCH, lost=2 * BATCH)
    assert learner.trainer.tags == [1, 2, 7, 8]


@pytest.mark.parametrize("settings", [{}, {"staleness.lockstep": True, "collector.count": 1}])
def test_the_run_goes_on_when_redis_goes_back_in_time_with_the_lease_intact(new_rig, settings):
    rig = new_rig(settings)
    learner, collector = rig.learner(), rig.collector()
    goes_on(rig)
    go_back = snapshot(rig)
    goes_on(rig, 10)
    collector.stop()
    status = rig.wait(lambda status: status["steps"]["queued"] < rig.record.config.batch_size)
    go_back()
    remove_worker(rig.broker, collector.id)
    rig.collector()
    after = rig.wait(lambda now: now["updates"] > status["updates"] + 5)
    assert after["steps"]["lost"] == 0
    assert learner.trainer.steps >= after["steps"]["consumed"]


def test_a_failover_does_not_hand_the_run_back_to_a_deposed_learner(new_rig):
    rig = new_rig()
    old, sender = rig.learner(), rig.sender()
    sender.train(1)
    old.awake.clear()
    rig.expire_lease()
    go_back = snapshot(rig)
    new = rig.learner()
    sender.train(1)
    new.kill()
    go_back()
    sender.send(2)
    published = len(rig.published)
    old.awake.set()
    old.join()
    assert not rig.published[published:]


@pytest.mark.slow
def test_a_pause_longer_than_every_time_out_costs_nothing(new_rig, redis_server, monkeypatch):
    rig = new_rig()
    monkeypatch.setattr("mqrl.broker.lease.LEASE_S", 1)
    fleet = rig.learner(), rig.collector(), rig.collector()
    goes_on(rig)
    redis_server.freeze()
    wait_until(lambda: all(worker.retrier.problems for worker in fleet))
    redis_server.thaw()
    status = goes_on(rig, 20)
    assert status["steps"]["lost"] == status["quarantine"]["entries"] == 0
    places = [(fields[b"sender"], fields[b"seq"]) for _, fields in rig.log()]
    assert len(places) == len(set(places))


def test_a_learner_that_is_stopped_while_redis_is_down_still_saves(new_rig, redis_server):
    rig = new_rig()
    learner = rig.learner()
    rig.sender().train(2)
    redis_server.kill()
    learner.stop()
    assert rig.saved()["updates"] == 2


def test_full_memory_holds_collectors_back_and_is_shown(new_rig):
    rig = new_rig()
    _, collector = rig.learner(), rig.collector()
    goes_on(rig)
    rig.broker.command("CONFIG", "SET", "maxmemory", 1)
    rig.wait_for_worker(collector, "problem", "is full")
    rig.wait_for_trim()
    rig.broker.command("CONFIG", "SET", "maxmemory", 0)
    assert goes_on(rig)["steps"]["lost"] == 0


def test_a_learner_refuses_an_evicting_server(new_rig):
    rig = new_rig()
    rig.broker.command("CONFIG", "SET", "maxmemory-policy", "allkeys-lfu")
    with pytest.raises(MqrlError, match="would evict the queue"):
        rig.learner().join()


@pytest.mark.slow
def test_a_run_rides_out_a_sentinel_failover(new_rig, tmp_path, caplog):
    login = ["--requirepass", "kqz1", "--masterauth", "kqz1", "--repl-diskless-sync-delay", 0]
    with ExitStack() as stack:
        primary = stack.enter_context(RedisServer(tmp_path, args=login))
        replica = stack.enter_context(RedisServer(tmp_path, args=[*login, "--replicaof", HOST, primary.port]))
        admin = stack.enter_context(replica.client(password="kqz1"))
        wait_until(lambda: admin.info("replication")["master_link_status"] == "up")
        sentinel = stack.enter_context(RedisServer(tmp_path, args=["--sentinel", "--requirepass", "kqz2"]))
        watcher = stack.enter_context(sentinel.client(password="kqz2"))
        watcher.execute_command("SENTINEL", "MONITOR", "main", HOST, primary.port, 1)
        timers = ("down-after-milliseconds", 2000, "failover-timeout", 3000)
        watcher.execute_command("SENTINEL", "SET", "main", "auth-pass", "kqz1", *timers)
        places = f"{HOST}:{free_port()},{HOST}:{sentinel.port}"
        rig = new_rig(url=f"redis+sentinel://:kqz1@{places}/main?sentinel_password=kqz2")
        wait_until(lambda: [r for r in watcher.sentinel_slaves("main") if r["master-link-status"] == "ok"])
        learner, _ = rig.learner(), rig.collector()
        goes_on(rig)
        primary.kill()
        # Sentinel is asked, as it drops every connection to a replica that it promotes.
        wait_until(lambda: watcher.sentinel_master("main")["port"] == replica.port, 60)
        updates = learner.trainer.updates
        status = rig.wait(lambda status: status["updates"] > updates + 20)
        learner.stop()
    assert status["steps"]["lost"] <= 3 * BATCH
    assert learner.trainer.steps == rig.saved()["steps"]["consumed"]
    assert "Retrying" in caplog.text
    assert "kqz" not in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_run_works_over_tls_and_refuses_an_unknown_certificate(new_rig, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}".split()
    subprocess.run(
        ["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    args = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(tmp_path, args=[*args, "--tls-auth-clients", "no", "--requirepass", "kqz1"]):
        url = f"rediss://:kqz1@{HOST}:{port}"
        rig = new_rig(url=f"{url}?ssl_ca_certs={certificate}")
        with pytest.raises(Unavailable, match=r"Add \?ssl_ca_certs=FILE"):
            rig.connect(url).check()
        learner, _ = rig.learner(), rig.collector()
        assert "kqz" not in str(goes_on(rig))
        learner.stop()
    store = rig.objects.store
    assert not any(b"kqz1" in store.get(key) for key in store.keys("rig"))
