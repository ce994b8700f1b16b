import errno
import os
import threading
import time

import pytest

from mqrl.errors import Corrupt, MqrlError, Unavailable
from mqrl.run.stored.versions import load_version
from mqrl.store import Missing
from mqrl.store.layout import list_segments, put_segment
from tests.support.rig import BATCH, OFTEN, SEGMENT, Recorder
from tests.support.servers import wait_until

BY_REFERENCE = {"queue.inline_mb": 0}


def failing(is_down, *methods):
    def on_call(name, *_):
        if is_down() and name in methods:
            raise Unavailable("The store timed out.")

    return on_call


def references(rig):
    return {reference.name for reference in list_segments(rig.objects)}


def test_a_full_disk_is_retried_and_shown_and_nothing_is_trimmed_meanwhile(new_rig, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    rig = new_rig(OFTEN)
    learner, sender = rig.learner(), rig.sender()
    wait_until(rig.saved)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        sender.train(3)
        rig.wait_for_worker(learner, "problem", "No space left on device. Free some space")
        assert len(rig.log()) == 6
    rig.wait_for_trim()
    rig.wait(lambda status: not any(worker["problem"] for worker in status["workers"]))
    assert rig.saved()["updates"] == 3


def test_a_takeover_waits_for_the_store(new_rig):
    rig, back = new_rig(), threading.Event()
    learner = rig.learner(on_call=failing(lambda: not back.is_set(), "keys", "get", "put"))
    rig.wait_for_worker(learner, "problem", "The store timed out")
    assert rig.version() is None
    back.set()
    rig.sender().train(1)


def test_a_learner_that_cannot_save_at_its_end_says_so_and_leaves_the_log(new_rig, monkeypatch):
    for module in ("checkpointer", "publisher"):
        monkeypatch.setattr(f"mqrl.learner.{module}.SAVE_GRACE_S", 0.2)
    rig = new_rig()
    learner = rig.learner()
    rig.sender().train(1)
    learner.on_call = failing(lambda: True, "put")
    with pytest.raises(MqrlError, match="Could not save a last checkpoint. The store timed out"):
        learner.stop()
    assert len(rig.log()) == 2


def test_the_version_key_never_names_what_a_slow_and_failing_store_lacks(new_rig):
    rig = new_rig({**OFTEN, "publish.cache_mb": 0, "publish.keep": 2})
    puts, checked = [], []

    def on_call(name, *_):
        if name == "put":
            puts.append(time.sleep(0.005))
            if len(puts) % 7 == 0:
                raise Unavailable("The store timed out.")

    def fetch_after(name, *_):
        if name in ("script", "delete") and (version := rig.version()):
            whole = all(rig.file(version.bundle, part).exists() for part in ("acting", "rest"))
            checked.append(whole or rig.version() != version)

    rig.learner(on_call=on_call).after_call = fetch_after
    rig.collector()
    rig.wait(lambda status: status["version"] >= 12)
    assert len(checked) >= 12
    assert all(checked)
    assert not rig.broker.command("EXISTS", rig.broker.keys["cache"])


def test_every_fetch_checks_its_hash(new_rig):
    rig = new_rig()
    learner = rig.learner()
    rig.sender().train(1)
    learner.stop()
    version = rig.version()
    rig.broker.command("HSET", rig.broker.keys["cache"], f"{version.number}:rest", b"damaged")
    assert rig.fetch(version, "rest")["updates"] == 1
    file = rig.file(version.bundle, "rest")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(Corrupt, match="does not match its SHA-256"):
        rig.fetch(version, "rest")
    with pytest.raises(Corrupt, match="Version 1 is damaged"):
        load_version(rig.objects, "latest")


def test_a_large_version_is_hashed_only_when_it_is_stored_and_is_found_there(new_rig, monkeypatch):
    monkeypatch.setattr("mqrl.learner.publisher.HASHED_AT_ONCE_BYTES", 0)
    rig = new_rig()
    learner = rig.learner()
    rig.sender().train(1)
    learner.stop()
    version = rig.version()
    assert not version.hashed
    rig.broker.command("DEL", rig.broker.keys["cache"])
    assert rig.fetch(version, "rest")["updates"] == 1
    stored = rig.objects.bundles("versions")[-1]
    rig.damage(stored, "rest")
    with pytest.raises(Corrupt, match="does not match its SHA-256"):
        rig.fetch(version, "rest")
    rig.objects.remove([stored])
    with pytest.raises(Missing, match="neither in the cache nor in the store"):
        rig.fetch(version, "rest")


def test_a_version_that_is_damaged_in_the_store_is_replaced(new_rig, caplog):
    rig = new_rig({"publish.cache_mb": 0})
    rig.learner()
    rig.file(wait_until(rig.version).bundle, "acting").write_bytes(b"damaged")
    rig.collector()
    rig.wait(lambda status: status["updates"])
    assert "Refused version 0" in caplog.text


def test_a_large_segment_travels_through_the_store_until_trimming_deletes_it(new_rig):
    rig = new_rig(BY_REFERENCE)
    learner, collector = rig.learner(), rig.collector()
    rig.wait(lambda status: status["updates"] >= 3)
    collector.stop()
    entries = [fields for _, fields in rig.log()]
    assert not any(b"data" in fields for fields in entries)
    assert {fields[b"ref"].decode() for fields in entries} == references(rig)
    learner.stop()
    assert len(references(rig)) == rig.saved()["held"]["segments"] < len(entries)
    assert rig.saved()["steps"]["quarantined"] == 0


def test_references_are_fetched_ahead_of_the_update_that_needs_them(new_rig):
    rig, trainer, go, fetched = new_rig(), Recorder(), threading.Event(), set()
    first, sender = rig.learner(), rig.sender()
    sender.credit()
    first.kill()
    for _ in range(6):
        payload, name = sender.upload()
        sender.push(0, payload, ref=name)
    trainer.before_update = lambda: go.wait(60)
    rig.expire_lease()
    rig.learner(trainer, on_call=lambda name, key="", *_: name == "get" and fetched.add(key))
    wait_until(lambda: sum("/segments/" in key for key in list(fetched)) == 6)
    go.set()
    rig.wait_for(consumed=3 * BATCH)


def test_a_reference_that_cannot_be_fetched_for_now_is_waited_for(new_rig):
    rig, back = new_rig(), threading.Event()
    learner, sender = rig.learner(), rig.sender()
    sender.send()
    learner.on_call = failing(lambda: not back.is_set(), "get")
    payload, name = sender.upload()
    sender.push(0, payload, ref=name)
    rig.wait_for_worker(learner, "problem", "The store timed out")
    back.set()
    rig.wait_for(consumed=BATCH)


@pytest.mark.parametrize("reason", ["not in the store", "does not match its SHA-256", "not the name of"])
def test_a_bad_reference_is_quarantined(new_rig, reason):
    rig = new_rig()
    rig.learner()
    sender = rig.sender()
    payload, name = sender.upload()
    rig.objects.store.delete([f"rig/segments/{name}"])
    if "SHA" in reason:
        rig.objects.store.put(f"rig/segments/{name}", payload[:-1])
    sender.push(0, payload, ref="../config" if "name" in reason else name)
    assert reason in rig.wait_for(quarantined=SEGMENT)["quarantine"]["last"]["reason"]
    sender.train(1)


def test_a_reference_that_a_damaged_checkpoint_covered_is_lost_and_not_its_senders_fault(new_rig):
    rig = new_rig()
    sender = rig.sender()
    for updates in (0, 1):
        learner = rig.learner()
        payload, name = sender.upload()
        sender.push(0, payload, ref=name)
        rig.wait_for(updates=updates)
        learner.stop()
    rig.file(rig.objects.bundles("checkpoints")[-1], "tensors").write_bytes(b"")
    rig.learner()
    rig.wait_for(lost=BATCH, quarantined=0, queued=0)


def test_an_object_that_was_never_pushed_is_deleted_once_it_is_old(new_rig):
    rig = new_rig()
    learner = rig.learner()
    put_segment(rig.objects, "dead", 1, b"old", int(time.time()) - 7200)
    young = put_segment(rig.objects, "slow", 1, b"young", int(time.time()))
    wait_until(rig.version)
    learner.stop()
    assert references(rig) == {young}


def test_a_learner_that_cannot_write_to_the_store_gives_way_only_to_a_standby(new_rig, monkeypatch):
    monkeypatch.setattr("mqrl.run.worker.GIVE_WAY_S", 0)
    rig, back, looks = new_rig(OFTEN), threading.Event(), []
    first, sender = rig.learner(), rig.sender()
    sender.train(1)
    rig.wait_for_trim()
    first.on_call = failing(lambda: not back.is_set(), "put", "check")
    first.after_call = lambda *call: call[:2] == ("script", "view") and looks.append(call)
    sender.train(1)
    wait_until(lambda: len(looks) >= 2)
    assert rig.broker.command("HGET", rig.broker.keys["state"], "holder") == first.id.encode()

    second = rig.learner()
    rig.wait_for_worker(first, "state", "waiting for the store")
    rig.wait_for_trim()
    sender.train(1)
    assert second.trainer.tags == [1, 2, 3, 4, 5, 6]
    back.set()
    rig.wait_for_worker(first, "state", "standby")
    assert rig.broker.command("HGET", rig.broker.keys["state"], "holder") == second.id.encode()


def test_a_finished_run_leaves_no_cache_and_its_last_version_is_in_the_store(new_rig):
    rig = new_rig({"stop.steps": 2 * BATCH})
    learner, sender = rig.learner(), rig.sender()
    cache = rig.broker.keys["cache"], rig.broker.keys["cached"]
    sender.train(1)
    assert rig.broker.command("EXISTS", *cache) == 2
    sender.train(1)
    learner.join()
    assert rig.broker.command("EXISTS", *cache) == 0
    assert rig.fetch(rig.version(), "rest")["updates"] == 2
