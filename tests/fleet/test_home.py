"""A live run has one store and one Redis."""

import contextlib
import os
import shutil
import signal
import time

import psutil
import pytest

from mqrl.broker.connection import Broker
from mqrl.broker.home import redis_id
from mqrl.errors import BadInput, Unavailable
from mqrl.fleet.location import read_address
from mqrl.fleet.membership import Membership
from mqrl.run import home
from mqrl.run.stored.epochs import Epoch
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from tests.support.servers import RedisServer, wait_until
from tests.support.shell import NO_EVALUATOR, SIMULATOR, SMALL, balances, is_alive

TRAIN = ("train", SIMULATOR, *SMALL, *NO_EVALUATOR, "--run", "r")


def copy_live(source, target):
    """As `cp -r` does, it goes on past files that retention removes meanwhile."""
    with contextlib.suppress(shutil.Error):
        shutil.copytree(source, target)
    return target


def has_saved(shell):
    return bool(shell.open()[0].bundles("checkpoints"))


@pytest.mark.slow
def test_a_copy_of_a_live_store_trains_on_a_private_server_of_its_own(shell):
    original = shell.start(*TRAIN)
    shell.trains(original)
    original.until(lambda: has_saved(shell), "a checkpoint")
    server = read_address(shell.folder / "runs" / "r")["pid"]
    copy = copy_live(shell.folder / "runs", shell.folder / "copy")

    assert shell.run("status", "--store", copy, "--json").json["workers"] == []
    steps = shell.status()["steps"]["consumed"] + 128
    trained = shell.run("train", "--run", "r", "--store", copy, "--steps", steps, "--json").json
    assert (trained["state"], trained["steps"]["lost"]) == ("finished", 0)

    assert is_alive(server)
    shell.trains(original)
    original.stop()
    assert (shell.status()["steps"]["lost"], shell.open()[1].revision) == (0, 1)
    assert "has died" not in original.err


@pytest.mark.slow
def test_on_one_redis_a_copy_can_neither_feed_nor_stop_the_original_and_a_stray_learner_is_refused(
    shell, redis_url, tmp_path
):
    shell.env["MQRL_REDIS"] = redis_url
    original = shell.start(*TRAIN)
    shell.trains(original)
    original.until(lambda: has_saved(shell), "a checkpoint")
    copy = ("--run", "r", "--store", copy_live(shell.folder / "runs", tmp_path / "copy"))
    workers = {worker["id"] for worker in shell.status()["workers"]}

    from_the_copy = [
        shell.start(*words, *copy) for words in (["train"], ["collector"], ["pause"], ["scale", 0])
    ]
    strays = [shell.start(*words, MQRL_REDIS="") for words in (["learner"], [*TRAIN, "--steps", 1])]
    for command in from_the_copy:
        assert f"is live on Redis at {redis_url} from another store" in command.ends(2).err
    for command in strays:
        assert f"The run 'r' is live on another Redis: {redis_url}," in command.ends(2).err

    shell.trains(original)
    assert {worker["id"] for worker in shell.status()["workers"]} == workers
    assert shell.open()[1].revision == 1
    original.stop()
    assert (shell.status()["steps"]["lost"], shell.status()["version"] < 1000) == (0, True)

    # Once the original has stopped the copy may have that Redis, and the original may have it back after.
    mine = shell.status()["steps"]
    shell.run("train", *copy, "--steps", mine["consumed"] + 640)
    back = shell.run(*TRAIN, "--steps", mine["consumed"] + 128, "--json")
    assert "state of a later copy of this run" in back.err
    assert back.json["steps"]["consumed"] >= mine["consumed"] + 128
    assert back.json["steps"]["lost"] == 0
    assert balances(back.json)


@pytest.mark.slow
def test_a_run_whose_redis_is_gone_moves_on_and_its_old_learner_does_not_take_it_back(
    shell, redis_server, tmp_path
):
    old = shell.start(*TRAIN, MQRL_REDIS=redis_server.url)
    old.until(lambda: (shell.folder / "runs/r/checkpoints").exists() and has_saved(shell), "a checkpoint")
    redis_server.kill()

    new = shell.start("train", "--run", "r")
    new.says("Resuming at update")
    shell.trains(new)
    (leader,) = shell.workers("learner")
    redis_server.start()
    assert "is live on another Redis: its private one" in old.ends(2).err
    shell.trains(new)
    assert [worker["id"] for worker in shell.workers("learner")] == [leader["id"]]
    assert "No longer leading" not in new.err


def test_a_run_that_was_killed_on_this_machine_resumes_without_waiting_for_its_old_redis(shell):
    killed = shell.start(*TRAIN)
    shell.trains(killed)
    killed.until(lambda: has_saved(shell), "a checkpoint")
    for process in shell.processes():
        process.send_signal(signal.SIGSTOP)
    for process in shell.processes():
        process.kill()
    assert list((shell.folder / "runs/r/homes").iterdir())

    resumed = shell.run("train", "--run", "r", "--steps", 1)
    assert "Making sure" not in resumed.err
    assert not (shell.folder / "runs/r/homes").exists()


@pytest.mark.slow
def test_a_private_server_that_dies_on_a_full_disk_ends_the_run_with_a_message_and_leaves_nothing(shell):
    train = shell.start(*TRAIN)
    shell.trains(train)
    (shell.folder / "runs/r/redis.json.new").symlink_to("/dev/full")
    address = read_address(shell.folder / "runs" / "r")
    os.kill(address["pid"], signal.SIGKILL)

    assert "No space left on device. Free some space on that disk." in train.ends(1).err
    assert "Traceback" not in train.err
    shell.falls_silent()
    assert not [p for p in psutil.process_iter(["cmdline"]) if address["socket"] in str(p.info["cmdline"])]


@pytest.fixture
def member(tmp_path, redis_url, monkeypatch):
    """A function that lets a supervisor enter. A `mount` stands for another host's view of the same store."""
    with contextlib.ExitStack() as stack:

        def enter(store="runs", mount="", learns=False, url=redis_url):
            (tmp_path / store / "r").mkdir(parents=True, exist_ok=True)
            objects, broker = RunStore(open_store(tmp_path / store), "r"), Broker(url, "r", "id")
            stack.callback(broker.close)
            with monkeypatch.context() as patch:
                patch.setattr(home, "store_mark", lambda _: store + mount)
                entered = Membership(objects, broker, learns=learns)
            stack.callback(entered.leave)
            entered.enter(time.sleep)
            entered.objects, entered.broker = objects, broker
            return entered

        yield enter


def test_a_host_that_mounts_the_store_elsewhere_is_admitted_even_with_no_learner_left(member):
    learner = member(learns=True)
    member(mount="second host")
    learner.leave()
    member(mount="third host", learns=True).leave()
    with pytest.raises(BadInput, match="from another store"):
        member("copy", learns=True)


def test_a_collector_of_a_copy_that_came_first_is_refused_once_the_original_starts(member):
    of_the_copy, of_the_original = member("copy"), member(mount="second host")
    learner = member(learns=True)
    wait_until(lambda: of_the_copy.is_refused, what="the refusal")
    assert (learner.is_refused, of_the_original.is_refused) == (False, False)


def test_after_redis_has_lost_its_data_the_original_goes_before_a_copy_that_came_at_that_moment(
    member, monkeypatch
):
    original = member(learns=True)
    known_as = redis_id(original.broker)
    with monkeypatch.context() as patch:
        asleep = []
        patch.setattr(original, "_check_in", asleep.append)
        wait_until(lambda: asleep)
        original.broker.command("FLUSHALL")
        copy = member("copy", learns=True)
    wait_until(lambda: copy.is_refused, what="the refusal")
    assert (original.is_refused, redis_id(original.broker)) == (False, known_as)


def test_a_store_that_no_member_can_write_to_is_not_taken_for_a_copy(member, monkeypatch):
    def refuse(*_):
        raise Unavailable("read only")

    monkeypatch.setattr(home, "write_note", refuse)
    monkeypatch.setattr(home, "PROOF_S", 1)
    member(learns=True)
    with pytest.raises(Unavailable, match="none can write to its store"):
        member(mount="second host")


def test_collectors_alone_keep_a_run_on_their_redis_until_they_leave(member, tmp_path, monkeypatch):
    monkeypatch.setitem(home.NOTE_EVERY_S, "directory", 0.1)
    learner = member(learns=True)
    collector = member()
    Epoch(1, 1000, None, redis_id(learner.broker)).write(learner.objects)
    wait_until(lambda: learner.objects.store.keys("r/homes"))
    learner.leave()
    monkeypatch.setattr(home, "_is_over", lambda *_: False)  # as on another machine
    with RedisServer(tmp_path / "second") as second:
        with pytest.raises(BadInput, match="live on another Redis"):
            member(learns=True, url=second.url)
        collector.leave()
        assert not learner.objects.store.keys("r/homes")
        member(learns=True, url=second.url).leave()
