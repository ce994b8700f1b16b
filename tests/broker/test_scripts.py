import secrets
from contextlib import closing

import pytest

from mqrl.broker.connection import PROTOCOL, Broker, Deposed, OutOfMemory
from mqrl.broker.lease import Lease
from mqrl.broker.queue import START, Credit, Producer, read_entries
from mqrl.broker.registry import Member, Replaced, keep_alive, remove_worker
from mqrl.broker.versions import Version, cached_part, current_version
from mqrl.broker.view import quarantined, read_view
from mqrl.errors import BadInput, MqrlError
from mqrl.store.layout import Bundle
from tests.support.servers import RedisServer, wait_until

PARTS = {"acting": b"acting", "rest": b"rest"}
LIMITS = {
    "batch": 20,
    "run_ahead": 1,
    "max_bytes": 1000,
    "max_reuse": 0,
    "max_age_ms": 0,
    "slots": 0,
    "shares": 0,
}
STATE = {
    **LIMITS,
    "gate": "open",
    "protocol": PROTOCOL,
    "revision": 1,
    "updates": 0,
    "settled": 0,
    "surplus": 0,
}


@pytest.fixture(scope="module")
def server(binary, tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), binary) as server:
        yield server


@pytest.fixture
def broker(server, monkeypatch):
    # Time passes only where a test says so.
    monkeypatch.setattr("mqrl.broker.lease.LEASE_S", 600)
    monkeypatch.setattr("mqrl.broker.registry.WORKER_TTL_S", 600)
    with closing(Broker(server.url, "run", secrets.token_hex(4))) as broker:
        yield broker


@pytest.fixture
def lease(broker):
    lease = Lease.acquire(broker, "first")
    lease.report(STATE, version(0), PARTS, 2)
    return lease


def version(number, update=0):
    return Version(Bundle.of("versions", number, 1, PARTS), update)


def join(broker, name, revision=1):
    member = Member(broker, name, lowest_slot=0)
    member.beat({})
    return member, Producer(member, revision)


def log(broker):
    return read_entries(broker, START, 100)


def fall_silent(broker, name):
    broker.command("ZADD", broker.keys["alive"], 0, name)


def expire(lease):
    lease.broker.command("HSET", lease.broker.keys["state"], "until", 0)


def test_a_retried_push_writes_one_entry(broker, lease):
    member, producer = join(broker, "a")
    producer.push(b"one", 10, 0)
    member.accepted = (0, 0)  # the reply never came
    assert producer.push(b"one", 10, 0) == "accepted"
    producer.push(b"two", 7, 0)
    assert [(e.sender, e.seq, e.steps, e.end, e.data) for e in log(broker)] == [
        ("a", 1, 10, 10, b"one"),
        ("a", 2, 7, 17, b"two"),
    ]
    assert read_view(broker).tally == {"produced": 17, "entries": 2, "bytes": 6}


def test_a_push_is_told_the_lag_that_it_will_have_when_consumed(broker, lease):
    _, producer = join(broker, "a")
    lags = [producer.push(b"x", 10, 0) and producer.last_lag for _ in range(5)]
    assert lags == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(("gate", "answer"), [("closed", "no_learner"), ("finished", "finished")])
def test_nothing_passes_a_gate_that_is_not_open(broker, lease, gate, answer):
    _, producer = join(broker, "a")
    lease.report({"gate": gate})
    assert (producer.claim(10, 600), producer.push(b"x", 10, 0), log(broker)) == (answer, answer, [])


def test_a_collector_waits_for_the_first_learner(broker):
    _, producer = join(broker, "a")
    assert (producer.claim(10, 600), producer.push(b"x", 10, 0)) == ("no_learner", "no_learner")


def test_credits_are_granted_only_for_data_that_will_be_fresh(broker, lease):
    fleet = [join(broker, name)[1] for name in "abcde"]
    assert [type(producer.claim(10, 600)) for producer in fleet] == [Credit] * 4 + [str]
    for producer in fleet[:2]:
        producer.push(b"x", 10, 0)
    assert fleet[4].claim(10, 600) == "no_credit"
    lease.report({"updates": 1, "settled": 20})
    assert fleet[4].claim(10, 600) == "no_credit"
    lease.report({}, version(1, update=1))
    assert fleet[4].claim(10, 600).version == version(1, update=1)


def test_a_collector_holds_one_credit_however_often_it_asks(broker, lease):
    _, producer = join(broker, "a")
    for _ in range(5):
        producer.claim(10, 600)
    assert read_view(broker).tally["promised"] == 10


@pytest.mark.parametrize("fate", ["is slow", "dies", "leaves"])
def test_a_credit_comes_back_when_its_holder(broker, lease, fate):
    (_, holder), (_, other) = join(broker, "a"), join(broker, "b")
    holder.claim(40, 600)
    assert other.claim(10, 600) == "no_credit"
    if fate == "is slow":
        holder.claim(40, 0.05)
    else:
        (fall_silent if fate == "dies" else remove_worker)(broker, "a")
    wait_until(lambda: isinstance(other.claim(10, 600), Credit))
    assert holder.push(b"late", 40, 0) == "accepted"
    assert read_view(broker).tally["promised"] == 10


def test_slots_are_the_lowest_free_and_come_back_from_the_dead(broker):
    members = [join(broker, name)[0] for name in "abc"]
    assert [member.slot for member in members] == [0, 1, 2]
    remove_worker(broker, "b")
    fall_silent(broker, "a")
    assert [join(broker, name)[0].slot for name in "def"] == [0, 1, 3]
    with pytest.raises(Replaced, match="slot went to another"):
        members[0].beat({})


def test_a_worker_that_was_taken_for_dead_keeps_its_slot_if_it_is_still_free(broker):
    _, (second, _) = join(broker, "a"), join(broker, "b")
    remove_worker(broker, "a")
    remove_worker(broker, "b")
    second.beat({})
    assert second.slot == 1


def test_a_supervisor_keeps_a_silent_worker_alive_but_revives_none(broker):
    join(broker, "a")
    fall_silent(broker, "a")
    keep_alive(broker, ["a", "never-seen"])
    assert list(read_view(broker).workers) == ["a"]


def test_a_collector_with_another_protocol_is_refused(broker, lease):
    lease.report({"protocol": PROTOCOL - 1})
    with pytest.raises(BadInput, match=f"protocol {PROTOCOL - 1}, and this collector speaks {PROTOCOL}"):
        join(broker, "a")[1].claim(10, 600)


def test_a_collector_with_an_older_config_is_told_to_restart(broker, lease):
    assert join(broker, "a", revision=0)[1].claim(10, 600) == "revised"


def test_the_lease_has_one_holder_and_epochs_rise(broker, lease):
    assert Lease.acquire(broker, "second") is None
    expire(lease)
    assert Lease.acquire(broker, "second").epoch > lease.epoch
    remove_worker(broker, "first")
    assert Lease.acquire(broker, "third") is None
    remove_worker(broker, "second")
    assert Lease.acquire(broker, "third", stored_epoch=10**15).epoch == 10**15 + 1


def test_a_deposed_learner_can_change_nothing(broker, lease):
    join(broker, "a")[1].push(b"x", 10, 0)
    [entry] = log(broker)
    expire(lease)
    Lease.acquire(broker, "second")
    before = [broker.command("DUMP", key) for key in broker.keys.values()]
    for attempt in (
        lambda: lease.report({"updates": 9}, version(9), PARTS, 2),
        lambda: lease.trim(entry.id),
        lambda: lease.quarantine(entry, "why"),
        lambda: lease.reconcile(entry.id, {"a": (5, 50)}, (), 0),
        lambda: lease.idle_state(entry.id),
        lease.renew,
    ):
        with pytest.raises(Deposed):
            attempt()
    assert [broker.command("DUMP", key) for key in broker.keys.values()] == before


def test_a_lease_that_ran_out_is_revived_unless_the_store_knows_of_a_successor(broker, lease):
    expire(lease)
    with pytest.raises(Deposed):
        Lease(broker, lease.token, lease.epoch, lambda: lease.epoch + 1).report({}, version(1))
    assert not read_view(broker).has_learner
    Lease(broker, lease.token, lease.epoch, lambda: lease.epoch).report({}, version(2))
    assert read_view(broker).has_learner
    assert current_version(broker).number == 2


def test_the_version_key_never_goes_back(broker, lease):
    lease.report({}, version(5))
    lease.report({}, version(4))
    assert current_version(broker) == version(5)


def test_the_cache_holds_the_last_few_versions(broker, lease):
    for number in (1, 2, 3, 3):
        lease.report({}, version(number), PARTS, 2)
    assert [cached_part(broker, version(n), "acting") for n in range(4)] == [None, None, b"acting", b"acting"]
    lease.report({}, version(4))
    assert not broker.command("EXISTS", broker.keys["cache"], broker.keys["cached"])


def test_the_queue_is_bounded_in_bytes_and_a_trim_frees_exactly_what_it_covers(broker, lease):
    _, producer = join(broker, "a")
    assert [producer.push(bytes(size), 1, 0) for size in (300, 300, 400, 1)] == ["accepted"] * 3 + ["full"]
    assert producer.claim(1, 600) == "full"
    entries = log(broker)
    assert lease.idle_state(entries[-1].id).full
    lease.trim(entries[1].id)
    assert log(broker) == entries[2:]
    assert isinstance(producer.claim(1, 600), Credit)
    assert [producer.push(bytes(size), 1, 0) for size in (601, 600)] == ["full", "accepted"]
    with pytest.raises(MqrlError, match="over queue.max_mb"):
        producer.push(bytes(1001), 1, 0)


def test_a_full_redis_refuses_pushes_whole_and_lets_the_learner_make_room(broker, lease):
    member, producer = join(broker, "a")
    producer.push(b"x", 10, 0)
    [entry] = log(broker)
    broker.command("CONFIG", "SET", "maxmemory", 1)
    try:
        with pytest.raises(OutOfMemory, match="Raise its maxmemory"):
            producer.push(b"y", 10, 0)
        member.beat({})
        assert (log(broker), read_view(broker).tally["produced"]) == ([entry], 10)
        assert lease.idle_state(entry.id).full
        lease = Lease.acquire(broker, lease.token)
        lease.reconcile(entry.id, {}, (), 0)
        lease.report({"updates": 1}, version(1), PARTS, 2)
        lease.quarantine(entry, "why")
        assert (lease.trim(entry.id), log(broker)) == (1, [])
    finally:
        broker.command("CONFIG", "SET", "maxmemory", 0)
    assert producer.push(b"y", 10, 0) == "accepted"
    assert [entry.seq for entry in log(broker)] == [2]


def test_a_heartbeat_tells_an_emptied_redis_what_it_had_accepted(broker, lease):
    member, producer = join(broker, "a")
    producer.push(b"x", 10, 0)
    broker.command("DEL", *broker.keys.values())
    member.beat({}), member.beat({})
    assert read_view(broker).tally["produced"] == 10


def test_entries_follow_the_cursor_on_a_server_whose_clock_is_behind(broker, lease):
    cursor = f"{read_view(broker).now_ms + 10**9}-5"
    lease.reconcile(cursor, {}, (), 0)
    join(broker, "a")[1].push(b"x", 10, 0)
    assert [entry.data for entry in read_entries(broker, cursor, 10)] == [b"x"]


def test_redis_forgets_only_senders_that_have_not_come_back(broker, lease):
    fleet = {name: join(broker, name) for name in ("gone", "alive", "pushed")}
    for name in ("gone", "alive", "pushed", "pushed"):
        fleet[name][1].push(b"x", 10, 0)
    fall_silent(broker, "gone"), fall_silent(broker, "pushed")
    for _ in range(2):  # the first reply is lost
        accounts = lease.reconcile(START, dict.fromkeys(fleet, (1, 10)), set(fleet), 0)
        assert (accounts.forgotten, read_view(broker).tally["produced"]) == ({"gone"}, 40)
    member, producer = fleet["gone"]
    member.heard_ms -= 3_600_000
    for attempt in (lambda: member.beat({}), lambda: producer.push(b"x", 10, 0)):
        with pytest.raises(Replaced, match="closed its account"):
            attempt()


def test_a_replayed_refusal_is_noted_once(broker, lease):
    join(broker, "a")[1].push(b"x", 10, 0)
    for _ in range(2):
        lease.quarantine(log(broker)[0], "why")
    assert [(note["sender"], note["reason"]) for note in quarantined(broker)] == [("a", "why")]


def test_the_ladder_is_dealt_among_the_living_collectors_that_have_taken_a_credit(broker, lease):
    def places(*names):
        credits = [producers[name].claim(1, 600) for name in names]
        return [(credit.rank, credit.fleet) for credit in credits]

    join(broker, "evaluator")
    producers = {name: join(broker, name)[1] for name in "abc"}
    assert places(*"cab") == [(0, 1), (0, 2), (1, 3)]
    assert places(*"abc") == [(0, 3), (1, 3), (2, 3)]
    remove_worker(broker, "a")
    assert places(*"bc") == [(0, 2), (1, 2)]
    broker.command("ZADD", broker.keys["alive"], 0, "b")  # its heartbeat has run out
    assert places("c") == [(0, 1)]
    assert places(*"bc") == [(0, 1), (0, 1)], "one that is taken for dead gets no rung by asking"
    producers["d"] = join(broker, "d")[1]
    assert places(*"dc") == [(0, 2), (1, 2)]


def test_in_lockstep_the_ladder_has_a_rung_for_each_slot_whoever_is_alive(broker, lease):
    lease.report({"slots": 4})
    join(broker, "a")
    credit = join(broker, "b")[1].claim(1, 600)
    assert (credit.rank, credit.fleet) == (1, 4)
