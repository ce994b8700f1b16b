import threading

import pytest

from mqrl.broker.connection import Broker
from mqrl.broker.queue import Credit
from mqrl.run.worker import Outcome
from tests.support.rig import BATCH, SEGMENT
from tests.support.servers import wait_until
from tests.support.shell import Shell


def test_a_paused_run_is_saved_gives_no_credit_and_goes_on_when_resumed(new_rig, mqrl):
    rig = new_rig()
    learner, sender = rig.learner(), rig.sender()
    sender.train(2)
    assert mqrl("pause", "--json").json == {"run": "rig", "order": "pause", "done": True}
    assert (rig.status()["state"], rig.saved()["updates"], sender.claim()) == ("paused", 2, "paused")
    assert "already paused" in mqrl("pause").out

    sender.push(2)
    sender.push(2)
    assert "ledger    ok" in mqrl("queue", "audit").out
    rig.wait_for(updates=2, queued=BATCH)
    mqrl("resume")
    rig.wait_for(state="running", updates=3)
    assert learner.trainer.tags == [1, 2, 3, 4, 5, 6]


def test_a_pause_and_a_block_outlast_the_learner_and_an_emptied_redis(new_rig, mqrl, redis_server):
    rig = new_rig()
    learner, good, bad = rig.learner(), rig.sender(), rig.sender()
    good.train(1)
    mqrl("block", bad.id, "--yes")
    mqrl("pause")
    learner.kill()
    redis_server.client().flushall()
    assert (rig.status()["state"], rig.status()["blocked"]) == ("paused", [bad.id])
    rig.learner()
    assert wait_until(lambda: (answer := good.claim()) != "no_learner" and answer) == "paused"
    mqrl("resume")
    good.train(1)
    assert bad.claim() == "blocked"


def test_a_blocked_collector_loses_its_queued_segments_and_sends_no_more_until_unblocked(new_rig, mqrl):
    rig = new_rig({"algo.batch_steps": 3 * SEGMENT})
    learner, good, bad = rig.learner(), rig.sender(), rig.sender()
    good.send()
    bad.send()
    result = mqrl("block", bad.id, "--yes", "--json").json
    assert (result["segments"], result["steps"]) == (1, SEGMENT)
    assert bad.producer.push(bad.payload(), SEGMENT, 0) == "blocked"
    assert {w["id"]: w["dropped"] for w in mqrl("workers", "--json").json if w["dropped"]} == {
        bad.id: SEGMENT
    }
    good.send(2)
    rig.wait_for(updates=1, dropped=SEGMENT, queued=0)
    assert learner.trainer.tags == [1, 4, 5]
    mqrl("unblock", bad.id)
    assert isinstance(bad.claim(), Credit)
    assert "is not blocked" in mqrl("unblock", bad.id, status=2).err


def test_a_blocked_host_cannot_come_back_under_a_new_id(new_rig, mqrl):
    rig = new_rig()
    rig.learner()
    first, second, other = rig.sender(), rig.sender(), rig.sender()
    first.member.beat({"role": "collector", "host": "spot-7"})
    other.credit()
    assert "Did you mean 'spot-7'" in mqrl("block", "spot7", "--yes", status=2).err
    mqrl("block", "spot-7", "--yes")
    second.member.beat({"role": "collector", "host": "spot-7"})
    assert (first.claim(), second.claim()) == ("blocked", "blocked")
    other.train(1)


@pytest.mark.parametrize("paused", [False, True])
def test_stop_finishes_the_run_until_it_is_recorded_again(new_rig, mqrl, paused):
    rig = new_rig()
    learner, sender = rig.learner(), rig.sender()
    sender.train(1)
    if paused:
        mqrl("pause")
    assert "Nothing was changed" in mqrl("stop", typed="n\n", status=1).err
    assert "has saved and finished" in mqrl("stop", typed="Y\r\n").out
    assert (learner.join(), sender.claim(), rig.saved()["state"]) == (
        Outcome.FINISHED,
        "finished",
        "finished",
    )
    assert "has finished" in mqrl("pause", status=2).err
    rig.revise()
    rig.learner()
    rig.sender().train(1)


@pytest.mark.parametrize("before", ["view", "scale"])
@pytest.mark.parametrize("words", [["stop", "--yes"], ["status"]], ids=["stop", "status"])
def test_a_redis_that_ends_with_its_run_is_no_failure_between_any_two_reads(
    new_rig, mqrl, redis_server, monkeypatch, words, before
):
    rig = new_rig()
    learner = rig.learner()
    rig.sender().train(1)
    script = Broker.script

    def end_first(broker, name, *args):
        is_the_commands = threading.current_thread() is threading.main_thread()
        if is_the_commands and name == before and rig.objects.bundles("orders") and redis_server.alive:
            learner.join()
            redis_server.kill()
        return script(broker, name, *args)

    if words == ["status"]:
        mqrl("stop", "--yes")
    monkeypatch.setattr(Broker, "script", end_first)
    assert "finished" in mqrl(*words).out
    assert not redis_server.alive


def test_stop_with_no_learner_sends_the_other_roles_home(new_rig, mqrl):
    sender = new_rig().sender()
    assert mqrl("stop", "--yes", "--json").json["done"] is False
    assert sender.claim() == "finished"


def test_a_script_that_gives_no_answer_changes_nothing(new_rig, tmp_path):
    rig = new_rig()
    with Shell(tmp_path) as shell:
        assert "Give --yes" in shell.run("stop", status=2).err
    assert rig.objects.bundles("orders") == []
