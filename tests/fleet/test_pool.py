"""Hosts and autoscalers on a real Redis, turned by hand."""

import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqrl.autoscaler import sizing
from mqrl.autoscaler.loop import Autoscaler, reading
from mqrl.broker import steering as scaling
from mqrl.broker.registry import Member
from mqrl.broker.steering import Host, announce_count, read_hosts, read_scale
from mqrl.broker.view import read_view
from mqrl.fleet import pool
from mqrl.fleet.pool import CapacityMeter, Pool, collector_capacity, free_memory, shares
from mqrl.run.stored import orders as override
from mqrl.run.stored.orders import give_order, give_scale_order
from tests.support.rig import BATCH, SEGMENT
from tests.support.servers import wait_until


@pytest.fixture
def new_rig(new_rig, monkeypatch):
    monkeypatch.setattr(scaling, "TTL_S", 600)
    monkeypatch.setattr(pool, "SETTLE_S", 0)
    monkeypatch.setattr(override, "REREAD_S", 0)
    return lambda settings=None: new_rig({"collector.count": "auto", **(settings or {})})


@pytest.fixture
def rig(new_rig):
    return new_rig()


@pytest.fixture
def host(monkeypatch):
    def make(rig, cores, fixed=None):
        monkeypatch.setattr(pool, "usable_cores", lambda: cores)
        return Pool(rig.objects, lambda: rig.record, rig.connect(), list, fixed)

    return make


def counts(*hosts):
    """Once each has heard of the others."""
    for host in hosts * 3:
        host.tick()
    return [host.count for host in hosts]


def word(rig, autoscaler):
    autoscaler.tick(rig.record.config, rig.record.revision)
    return autoscaler.decision


HOSTS = st.builds(Host, st.integers(0, 9), st.integers(0, 16), st.integers(0, 16))


@given(st.integers(0, 100), st.dictionaries(st.sampled_from("abcde"), HOSTS))
def test_shares_make_up_the_count_and_a_larger_one_takes_from_no_host(total, hosts):
    dealt, fixed = shares(total, hosts), {name: h.count for name, h in hosts.items() if not h.weight}
    assert fixed.items() <= dealt.items()
    assert sum(dealt.values()) == max(sum(fixed.values()), total if len(fixed) < len(hosts) else 0)
    assert all(count >= dealt[name] for name, count in shares(total + 1, hosts).items())
    assert shares(total, dict(reversed(hosts.items()))) == dealt, "every host must come to the same answer"


def test_a_host_that_is_full_is_passed_over_while_another_has_room():
    hosts = {"full": Host(2, weight=8, room=2), "roomy": Host(0, weight=2, room=10)}
    assert shares(9, hosts) == {"full": 2, "roomy": 7}


def test_hosts_share_the_count_by_their_cores_around_those_with_a_fixed_one(rig, host):
    large, small = host(rig, cores=12), host(rig, cores=4)
    announce_count(rig.broker, "autoscaler", 8, "Because.")
    assert counts(large, small) == [6, 2]
    assert counts(large, small, host(rig, cores=64, fixed=4)) == [3, 1, 4]


def test_the_share_of_a_host_that_falls_silent_goes_to_the_others(rig, host, monkeypatch):
    staying, dying = host(rig, cores=4), host(rig, cores=4)
    announce_count(rig.broker, "autoscaler", 6, "Because.")
    assert counts(staying, dying) == [3, 3]
    with monkeypatch.context() as patch:
        patch.setattr(scaling, "TTL_S", 0)
        dying.tick()
    assert counts(staying) == [6]


def test_a_host_that_joins_takes_no_more_until_the_others_have_had_time_to_report(rig, host, monkeypatch):
    monkeypatch.setattr(pool, "SETTLE_S", 600)
    announce_count(rig.broker, "autoscaler", 1000, "Because.")
    newcomer = host(rig, cores=4)
    before = newcomer.count
    assert counts(newcomer) == [before]


def test_a_blocked_host_leaves_its_share_to_the_others(rig, host, monkeypatch):
    hosts = {"good": host(rig, cores=4), "bad": host(rig, cores=4)}

    def counts_by_name():
        for name in [*hosts] * 3:
            monkeypatch.setattr(socket, "gethostname", lambda name=name: name)
            hosts[name].tick()
        return [host.count for host in hosts.values()]

    announce_count(rig.broker, "autoscaler", 6, "Because.")
    give_order(rig.objects, rig.broker, "block", name="bad", senders=[])
    assert counts_by_name() == [6, 0]
    give_order(rig.objects, rig.broker, "unblock", name="bad")
    assert counts_by_name() == [3, 3]


def test_what_a_collector_scribbles_among_the_hosts_is_ignored(rig, host):
    for name, text in {"a": "junk", "b": "9" * 15 + ":1:99999999:1", "c": "9" * 15 + ":-1:1:1"}.items():
        rig.broker.command("HSET", rig.broker.keys["hosts"], name, text)
    announce_count(rig.broker, "autoscaler", 5, "Because.")
    assert counts(host(rig, cores=2)) == [5]
    assert len(read_hosts(rig.broker)) == 1


def test_an_order_beats_the_autoscaler_and_its_limits_until_it_is_handed_back(new_rig, host):
    rig = new_rig({"autoscale.max": 4})
    only, autoscaler = host(rig, cores=2), Autoscaler(rig.objects, rig.broker, "one")
    for count in (0, 9):
        give_scale_order(rig.objects, rig.broker, count)
        word(rig, autoscaler)
        assert counts(only) == [count] == [rig.status()["scale"]["override"]]
    give_scale_order(rig.objects, rig.broker, None)
    assert word(rig, autoscaler)[0] == 4
    assert (counts(only), rig.status()["scale"]["override"]) == ([4], None)


def test_an_order_needs_no_autoscaler_and_beats_a_count_in_the_settings(new_rig, host):
    rig = new_rig({"collector.count": 2})
    only = host(rig, cores=8)
    give_scale_order(rig.objects, None, 5)
    assert counts(only) == [5]
    give_scale_order(rig.objects, None, None)
    assert counts(only) == [2]


def test_an_order_outlasts_redis(rig, redis_server):
    give_scale_order(rig.objects, rig.broker, 5)
    with redis_server.client() as client:
        client.flushall()
    assert read_scale(rig.broker) is None
    word(rig, Autoscaler(rig.objects, rig.broker, "new"))
    assert read_scale(rig.broker)["override"] == 5


def test_a_lockstep_run_keeps_its_slots_whatever_was_ordered(new_rig, host):
    rig = new_rig({"staleness.lockstep": True, "collector.count": 2})
    give_scale_order(rig.objects, rig.broker, 5)
    assert counts(host(rig, cores=8)) == [2]
    assert word(rig, Autoscaler(rig.objects, rig.broker, "one"))[0] == 2


def test_a_standby_goes_on_from_the_count_of_the_autoscaler_before_it(rig, host):
    announce_count(rig.broker, "first", 7, "Because.")
    standby = Autoscaler(rig.objects, rig.broker, "second")
    assert word(rig, standby) is None
    scaling.resign(rig.broker, "first")
    assert read_scale(rig.broker)["reason"] == "No autoscaler is running, so the count stays."
    assert counts(host(rig, cores=2)) == [7]
    assert word(rig, standby)[0] == 7


@pytest.mark.parametrize("why", ["No learner leads the run", "The run is paused"])
def test_a_dead_learner_or_a_pause_takes_the_count_to_the_minimum(new_rig, monkeypatch, why):
    monkeypatch.setattr(sizing, "HALTED_S", 0)
    rig = new_rig({"autoscale.min": 2})
    learner, autoscaler = rig.learner(), Autoscaler(rig.objects, rig.broker, "one")
    rig.sender().train(1)
    announce_count(rig.broker, "one", 7, "Because.")
    assert word(rig, autoscaler)[0] == 7
    if "paused" in why:
        give_order(rig.objects, rig.broker, "pause")
    else:
        learner.kill()
        rig.expire_lease()
    assert word(rig, autoscaler) == (2, f"{why}, so the fleet is at autoscale.min.")


def test_a_reading_weighs_waiting_by_rate_and_passes_over_nonsense(rig):
    learner, sender = rig.learner(), rig.sender()
    sender.train(1)
    fleet = [
        {"rate": 300.0, "waiting": 0.0},
        {"rate": 100.0, "waiting": 0.8, "copies": 1},
        {"rate": 900.0, "waiting": 1.0, "state": "blocked"},
        {"rate": 900.0, "state": "starting"},
        {"rate": 900.0, "role": "evaluator"},
        *({"rate": junk} for junk in (float("nan"), -1, 1e300, "fast")),
    ]
    for number, about in enumerate(fleet):
        Member(rig.broker, f"w{number}").beat({"role": "collector", **about})
    seen = reading(read_view(rig.broker), {}, 0, 4)
    assert (seen.collectors, seen.rate, seen.waiting, seen.fed) == (7.25, 200, 0.2, False)
    learner.kill()  # its lease holds, so it looks as it would in a long update
    sender.send(BATCH // SEGMENT)
    assert reading(read_view(rig.broker), {}, 0, 4).fed


@pytest.mark.parametrize(
    ("load", "learner_load", "free_mb", "expected"),
    [(1.0, 0, 1e6, 8), (0.1, 0, 1e6, 80), (1.0, 2.0, 1e6, 4), (0.1, 0, 400, 5)],
)
def test_room_is_what_cores_and_memory_would_hold(load, learner_load, free_mb, expected):
    assert collector_capacity(2, load, learner_load, 8, 100e6, free_mb * 1e6) == expected


@pytest.mark.parametrize(
    ("cores", "learner_load", "expected"), [(2, 0.5, 2), (2, 0.9, 1), (8, 0.5, 5), (1, 0.2, 1), (1, 1.0, 0)]
)
def test_a_small_machine_takes_one_more_collector_for_what_the_learner_leaves(cores, learner_load, expected):
    assert collector_capacity(1, 1.0, learner_load, cores, 100e6, 1e12) == expected


def test_a_gauge_tells_a_collector_that_computes_from_one_that_sleeps(monkeypatch):
    monkeypatch.setattr(pool, "MEASURE_EVERY_S", 0.5)
    monkeypatch.setattr(pool, "free_memory", lambda: 10**12)

    def room_beside(code):
        words = [sys.executable, "-S", "-uc", f"import time; print(); {code}"]
        with subprocess.Popen(words, stdout=subprocess.PIPE) as collector:
            try:
                collector.stdout.readline()
                gauge = CapacityMeter(cores=4)
                return wait_until(lambda: gauge.capacity([collector.pid], None))
            finally:
                collector.kill()

    assert room_beside("sum(range(10**12))") < 20 < room_beside("time.sleep(600)")


def test_a_containers_memory_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 99999\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert free_memory(tmp_path) == 2000
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(tmp_path) > 10**6
