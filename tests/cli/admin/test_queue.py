from dataclasses import replace

import numpy as np
import pytest

from mqrl.acting.rollout import Rollout
from mqrl.broker.queue import last_entry
from mqrl.broker.view import read_view
from mqrl.checks.actions import ActionAudit
from mqrl.cli.queue import findings_of
from mqrl.cli.status import snapshot_for_reading
from mqrl.envs.make import make_batch
from mqrl.fleet.location import RunLocation
from mqrl.run.actors import make_actor
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.run.reports.audit import Continuity, Finding, valid_segments
from mqrl.store import open_store
from mqrl.store.layout import RunStore, list_segments, remove_segments
from mqrl.wire.segment import Segment, encode
from mqrl.wire.tensors import dump_tensors
from tests.support.parts import trainer_for
from tests.support.rig import OFTEN, SEGMENT
from tests.support.servers import wait_until


@pytest.fixture
def held_up(new_rig, mqrl):
    """A paused run with three segments in its log."""
    rig = new_rig()
    rig.leader, rig.source = rig.learner(), rig.sender()
    rig.source.train(1)
    mqrl("pause")
    for _ in range(3):
        rig.source.push(1)
    return rig


def results(report):
    return {name: check["result"] for name, check in report["checks"].items()}


def test_looking_at_the_queue_changes_nothing_in_redis_or_the_store(held_up, mqrl, redis_server):
    held_up.leader.kill()
    client = redis_server.client()

    def everything():
        return {key: client.dump(key) for key in client.scan_iter()}, held_up.objects.store.keys("")

    before = everything()
    shown, peeked = mqrl("queue", "--json").json, mqrl("queue", "--json", "peek").json
    for words in ("status", "top", "workers", "runs", "versions", "queue dead", "queue audit"):
        assert mqrl(*words.split()).out
    assert everything() == before

    log = held_up.log()
    assert (shown["segments"], shown["steps"], shown["oldest"]) == (3, 3 * SEGMENT, log[0][0].decode())
    assert shown["bytes"] == sum(len(fields[b"data"]) for _, fields in log)
    assert 0 < shown["age_s"] < 180
    assert (peeked["sender"], peeked["seq"], peeked["problem"]) == (held_up.source.id, 5, None)
    assert peeked["arrays"]["reward"].items() >= {"shape": [4, 2], "min": 5, "max": 5}.items()
    assert mqrl("queue", "peek", shown["oldest"], "--json").json["seq"] == 3
    assert "has no entry 1-1" in mqrl("queue", "peek", "1-1", status=2).err
    assert "looks like" in mqrl("queue", "peek", "-", status=2).err


def test_a_stopped_runs_queue_and_dead_are_read_from_the_store_alone(new_rig, mqrl, monkeypatch):
    rig = new_rig()
    learner, sender = rig.learner(), rig.sender()
    arrays = sender.arrays()
    arrays["obs.0"][1] = np.nan
    sender.push(0, sender.payload(arrays))
    sender.send()
    rig.wait_for(quarantined=SEGMENT)
    learner.stop()
    monkeypatch.delenv("MQRL_REDIS")
    assert mqrl("queue", "--json").json["segments"] == 1
    assert mqrl("queue", "peek", "--json").json["arrays"]["reward"]["mean"] == 2
    [note] = mqrl("queue", "dead", "--json").json
    assert (note["sender"], note["reason"]) == (sender.id, "the observation has a NaN or infinite value: nan")
    assert note["reason"] in mqrl("status").out
    assert mqrl("queue", "audit", "--json").json["ok"]


def test_peek_shows_any_arrays_and_says_why_they_would_be_refused(held_up, mqrl):
    arrays = {"gradient\x1b[2J": np.float32([1, np.inf, 3]), "steps": np.array(8), "none": np.zeros((0, 2))}
    held_up.source.push(1, encode(Segment(1, 0, arrays)))
    peeked = mqrl("queue", "peek", "--json").json
    assert peeked["arrays"]["gradient\x1b[2J"].items() >= {"mean": 2, "not_finite": 1}.items()
    assert "missing or unexpected" in peeked["problem"]
    assert "\x1b" not in mqrl("queue", "peek").out
    held_up.source.push(1, b"junk")
    assert "problem  its header" in mqrl("queue", "peek").out


def test_purge_asks_and_then_drops_and_counts_what_is_queued(held_up, mqrl):
    assert "3 segments of 24 steps" in mqrl("queue", "purge", typed="\n", status=1).err
    assert "Dropped 3 segments, of 24 steps" in mqrl("queue", "purge", "--yes").out
    held_up.wait_for(dropped=3 * SEGMENT, queued=0)
    mqrl("resume")
    held_up.source.train(1)
    assert held_up.leader.trainer.tags == [1, 2, 6, 7]


def test_a_purge_waits_for_the_next_learner_spares_later_segments_and_is_done_once(held_up, mqrl):
    held_up.leader.kill()
    held_up.broker.script("leave", held_up.leader.id)
    held_up.expire_lease()
    assert mqrl("queue", "purge", "--yes", "--json").json["done"] is False
    assert "pending  purge" in mqrl("status").out
    held_up.source.push(1)
    mqrl("resume")
    learner = held_up.learner()
    held_up.wait_for(dropped=3 * SEGMENT, queued=SEGMENT)
    learner = held_up.take_over(learner)
    held_up.source.send()
    held_up.wait_for(updates=2, dropped=3 * SEGMENT)
    assert learner.trainer.tags == [1, 2, 6, 7]


def _deleted(index):
    return lambda rig: rig.broker.command("XDEL", rig.broker.keys["stream"], rig.log()[index][0])


def _with(name, value):
    def push(rig):
        arrays = rig.source.arrays()
        arrays[name][0 if name != "stream" else 1] = value
        rig.source.push(1, rig.source.payload(arrays))

    return push


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        (_deleted(0), "sequence", "lacks segment 3 of"),
        (_deleted(-1), "sequence", "lacks segment 5 of"),
        (lambda r: r.broker.command("XADD", r.broker.keys["stream"], "*", "a", 1), "sequence", "push script"),
        (lambda r: r.broker.command("HINCRBY", r.broker.keys["tally"], "produced", 1), "ledger", "counts 41"),
        (_with("reward", np.nan), "segments", "NaN"),
        (_with("obs.0", 1), "episodes", "another 'obs.0'"),
        (_with("stream", 99), "episodes", "off by +79"),
    ],
)
def test_audit_names_each_kind_of_fault_and_only_that(held_up, mqrl, fault, check, words):
    assert set(results(mqrl("queue", "audit", "--json").json).values()) == {"ok"}
    fault(held_up)
    report = mqrl("queue", "audit", "--json", status=1).json
    assert [name for name, result in results(report).items() if result == "failed"] == [check]
    assert words in mqrl("queue", "audit", status=1).out


def test_audits_pass_while_a_real_collector_runs_and_the_log_is_trimmed(new_rig):
    rig = new_rig(OFTEN)
    rig.learner(trainer_for(rig.record.config, rig.record.spec))
    rig.collector()
    rig.collector()
    checked = dict.fromkeys(("episodes", "actions"), 0)

    def audited_enough(status):
        findings = findings_of(snapshot_for_reading(RunLocation.of(None, None, None)), actions=True)
        assert [problem for finding in findings.values() for problem in finding.problems] == []
        for name in checked:
            checked[name] += findings[name].checked
        return min(checked.values()) > 30 and status["updates"] > 30

    rig.wait(audited_enough)


class _Entry:
    id, sender, seq = "1-0", "a", 1


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("CartPole-v1", {"network.memory": "lstm"}),
        ("Taxi-v4", {}),
        ("Pendulum-v1", {}),
        ("CartPole-v1", {"algo.name": "dqn"}),
        ("CartPole-v1", {"algo.name": "dqn", "algo.hold_steps": 1}),
        ("Pendulum-v1", {"algo.name": "td3"}),
        ("Pendulum-v1", {"algo.name": "sac"}),
    ],
)
def test_actions_fit_the_version_that_chose_them_and_no_other(tmp_path, target, settings):
    config = load_config(target, {"collector.envs": 4, "collector.segment_steps": 64, **settings})
    envs = make_batch(config, 4)
    envs.reset(0)
    record, rng = Record.first(config, envs.spec), np.random.default_rng(0)
    own = trainer_for(config, envs.spec).weights()["acting"]
    orders = {"orders.epsilon": 0.02, "orders.warming_up": 0, "orders.noise_scale": 0.05}
    own |= {name: np.array(value, own[name].dtype) for name, value in orders.items() if name in own}
    own["policy.weight"] = rng.normal(0, 0.1, own["policy.weight"].shape).astype(np.float32)
    if config.algo.name == "sac":
        own["policy.bias"] = np.float32([0, -4])
    other = own | {"policy.weight": -own["policy.weight"]}
    actor = make_actor(record, rng)
    actor.load(own)
    rollout = Rollout(envs, actor, record.schema, 0)
    arrays = [rollout.record(lambda: False) for _ in range(2)][-1]
    audit = ActionAudit(
        RunStore(open_store(tmp_path), "a"), record, {1: dump_tensors(own), 2: dump_tensors(other)}
    )
    for version in (1, 2, 3):
        audit.add(_Entry, Segment(version, 0, arrays))
    [problem] = audit.finding.problems
    assert (audit.finding.checked, "does not fit version 2" in problem) == (2, True)


def test_a_check_that_does_not_apply_is_skipped_and_says_so(new_rig):
    rig = new_rig()
    for reader in (Continuity(rig.record), ActionAudit(rig.objects, rig.record, {})):
        reader.add(_Entry, Segment(0, 0, {"gradient": np.zeros(3)}))
        assert (reader.finding.result, reader.finding.note[:14]) == ("skipped", "does not apply")


def test_the_audit_misses_the_object_of_a_queued_segment_and_not_of_a_consumed_one(new_rig, mqrl):
    rig = new_rig(OFTEN)
    learner, sender = rig.learner(), rig.sender()
    sender.train_and_save(1)
    learner.kill()
    sender.push(1, b"", ref=sender.upload()[1])
    mqrl("queue", "audit")
    remove_segments(rig.objects, list_segments(rig.objects))
    assert "its object is not in the store" in mqrl("queue", "audit", status=1).out
    consumed = replace(last_entry(rig.broker), id="1-0")
    assert not list(valid_segments(rig.objects, rig.record, [consumed], finding := Finding()))
    assert finding.problems == []


def test_a_purge_without_the_runs_redis_promises_only_the_checkpoints_segments(new_rig, mqrl, monkeypatch):
    rig = new_rig()
    rig.learner()
    rig.sender().send()
    wait_until(lambda: not read_view(rig.broker).unread_entries)
    mqrl("pause")
    monkeypatch.delenv("MQRL_REDIS")
    result = mqrl("queue", "purge", typed="n\n", status=1)
    assert "only what the last checkpoint" in result.err
