"""Collectors with faulty environments, one after another, against one learner."""

import re
import shutil

import numpy as np
import pytest

from mqrl.broker.registry import WORKER_TTL_S
from mqrl.wire.segment import decode
from tests.support.servers import RedisServer, wait_until
from tests.support.shell import SIMULATOR_FILE, SMALL, Shell, balances, is_alive, settings


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def learner(tmp_path_factory, server):
    """Its environment is a local file, and every collector starts in another folder."""
    with Shell(tmp_path_factory.mktemp("learner")) as shell:
        shell.env |= {"MQRL_REDIS": server.url, "MQRL_STORE": str(shell.folder / "runs")}
        shutil.copy(SIMULATOR_FILE, shell.folder)
        # With no checkpoint the log is never trimmed, so the tests can read all that was sent.
        more = settings("checkpoint.every_s=3600", "eval.every_s=0.1", "eval.episodes=1")
        shell.run("init", "simulator.py:Simulator", *SMALL, *more)
        command = shell.start("learner")
        command.until(lambda: shell.status()["state"] == "running", "leading")
        command.env = shell.env
        yield command


@pytest.fixture
def shell(shell, learner, server):
    shell.env |= {name: value for name, value in learner.env.items() if name.startswith("MQRL_")}
    return shell


@pytest.fixture
def sent(shell, server):
    """Gives the segments that were sent during this test, by collector, in order of appearance."""
    with server.client() as client:
        stream = shell.open()[2].keys["stream"]
        last = client.xrevrange(stream, count=1)
        cursor, by_sender = last[0][0] if last else b"0-0", {}

        def read():
            nonlocal cursor
            for cursor, entry in client.xrange(stream, b"(" + cursor):  # noqa: B020, B007
                by_sender.setdefault(entry[b"sender"].decode(), []).append(decode(entry[b"data"]).arrays)
            return by_sender

        yield read


def joined(segments, name):
    return np.concatenate([segment[name] for segment in segments]).ravel()


@pytest.mark.parametrize(
    ("fault", "steps", "cause"),
    [("raises", 136, "RuntimeError: the solver diverged"), ("dies", 128, "It was ended by SIGKILL.")],
)
def test_a_collector_that_fails_at_step_137_is_restarted_and_its_episode_is_not_terminal(
    shell, sent, fault, steps, cause
):
    collector = shell.start("collector", SIMULATOR_FAULTS=fault)
    collector.until(lambda: len(sent()) >= 2, "a second life")
    first = next(iter(sent().values()))
    assert joined(first, "terminated").tolist() == [step % 10 == 0 for step in range(1, steps + 1)]
    assert not joined(first, "truncated").any()
    assert first[-1]["obs.0"][-1, 0, 0] == steps
    assert re.search(r"collector \w+ ended, and restarts in \d", collector.err)
    assert cause in collector.err


def test_a_collector_whose_environment_cannot_be_made_gives_up_with_its_traceback(shell):
    last_words = shell.run("collector", SIMULATOR_FAULTS="no_licence", status=1).err.rpartition("error: ")[2]
    assert "keeps failing" in last_words
    assert re.findall(r'File ".*/(.+)", line \d+, in (.+)', last_words) == [("simulator.py", "__init__")]
    assert "RuntimeError: no licence" in last_words


@pytest.mark.parametrize(
    ("faults", "where"),
    [
        ("blocks", "reset"),
        ("blocks_in_c", "block_in_c"),
        pytest.param("raises never_closes", "close", marks=pytest.mark.slow),
    ],
)
def test_a_blocked_environment_is_replaced_with_its_children(shell, faults, where):
    collector = shell.start(
        "collector", *settings("collector.step_timeout_s=2"), SIMULATOR_FAULTS=f"{faults} children"
    )
    collector.until(lambda: len(shell.notes("made")) >= 2, "a second life")
    first = shell.notes("made")[0]["pid"]
    children = [note["child"] for note in shell.notes("child") if note["pid"] == first]
    assert len(children) == 3
    assert not any(map(is_alive, [first, *children]))
    assert "no progress for collector.step_timeout_s" in collector.err
    assert re.search(rf'simulator.py", line \d+ in {where}\n', collector.err)


def test_a_collector_is_recycled_after_so_many_episodes(shell):
    collector = shell.start("collector", *settings("collector.recycle_episodes=4"))
    collector.until(lambda: len(shell.notes("made")) >= 2, "a second life")
    assert "Restarting after 4 episodes." in collector.err
    assert shell.notes("closed")[0]["resets"] == 5
    assert "ended, and restarts" not in collector.err


def test_a_leaking_collector_is_recycled_at_its_memory_limit(shell):
    collector = shell.start("collector", *settings("collector.recycle_mb=150"), SIMULATOR_FAULTS="leaks")
    collector.until(lambda: len(shell.notes("made")) >= 2, "a second life")
    assert 150 <= int(re.search(r"Restarting at (\d+) MB", collector.err)[1]) <= 160
    assert shell.notes("closed")[0]["resets"] > 5


@pytest.mark.slow
def test_a_step_longer_than_the_registrys_time_out_gets_nobody_declared_dead(shell, sent):
    assert WORKER_TTL_S + 1 < 7  # the simulator's slow step
    collector = shell.start("collector", SIMULATOR_FAULTS="slow")
    (worker,) = collector.until(lambda: shell.workers("collector"), "joining")
    states = set()

    def has_sent():
        assert [found["id"] for found in shell.workers("collector")] == [worker["id"]]
        states.add(shell.workers("learner")[0]["state"])
        return sent()

    assert list(collector.until(has_sent, "a segment")) == [worker["id"]]
    assert "waiting for 16 steps that collectors are playing" in states
    assert "restarts" not in collector.err


def test_a_nan_observation_is_quarantined_and_named_with_its_collector(shell, sent, learner):
    before = shell.status()
    collector = shell.start("collector", SIMULATOR_FAULTS="nan")
    (sender,) = collector.until(sent, "a segment")
    learner.says(f"collector '{sender}'")
    shell.trains(learner)
    status = shell.status()
    assert status["steps"]["quarantined"] == before["steps"]["quarantined"] + 16
    assert balances(status)
    assert re.search(rf"refused .* from {sender}: .*obs.*finite", shell.run("status").out)


def test_a_collector_on_sigterm_sends_what_it_has_and_leaves_even_from_a_long_step(shell, sent):
    collector = shell.start("collector", SIMULATOR_FAULTS="stalls")
    collector.until(lambda: shell.notes("stalled"), "the sixth step")
    collector.stop()
    ((segment,),) = sent().values()
    assert segment["obs.0"][:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert not segment["terminated"].any()
    assert len(shell.notes("closed")) == 1
    assert shell.workers("collector") == []


@pytest.mark.slow
def test_living_copies_have_their_own_index_and_every_life_its_own_random_streams(shell, sent):
    collectors = shell.start("collector", "--count", 3)
    shell.start("evaluator")

    def at_work(count):
        return [len(segments) >= 3 for segments in sent().values()] == [True] * count

    collectors.until(lambda: at_work(3) and len(shell.notes("made")) == 4, "all at work")
    victim = shell.workers("collector")[0]["pid"]
    next(process for process in shell.processes() if process.pid == victim).kill()
    collectors.until(lambda: at_work(4), "a replacement")

    assert sorted(note["index"] for note in shell.notes("made") if note["pid"] != victim) == [0, 1, 2, 3]
    assert len({segments[0]["obs.0"][0, 0, 1] for segments in sent().values()}) == 4
    assert len({joined(segments[:3], "choice").tobytes() for segments in sent().values()}) == 4


def test_a_collector_with_other_env_settings_is_refused_with_the_difference(shell):
    refused = shell.run("collector", *settings("env.kwargs.gravity=2"), status=2)
    assert re.search(r"env.kwargs.gravity: .* -> 2", refused.err)
    assert shell.notes("made") == []


def test_a_collector_with_other_spaces_is_refused_with_the_difference(shell, sent):
    refused = shell.run("collector", SIMULATOR_FAULTS="wider", status=2)
    assert re.search(r"observation.*2.* -> .*3", refused.err)
    assert "Traceback" not in refused.err
    assert not sent()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "backend", "torch"), [(8, "auto", None), (1, "torch", 1)])
def test_collectors_get_one_compute_thread_each(shell, count, backend, torch):
    words = ["--count", count, *settings(f"collector.backend={backend}")]
    pools = {"OMP_NUM_THREADS": "8", "OPENBLAS_NUM_THREADS": "8"}
    collectors = shell.start("collector", *words, SIMULATOR_FAULTS="threads", **pools)
    collectors.until(lambda: len(shell.notes("threads")) == count, "all at work")
    assert [(note["pools"], note["torch"]) for note in shell.notes("threads")] == [(["1"] * 3, torch)] * count
    collectors.stop()
    wait_until(lambda: not shell.workers("collector"), what="all to leave")
