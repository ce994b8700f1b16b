"""Fleets of real processes that grow and shrink."""

import json
import re
import signal
from collections import Counter

import psutil
import pytest

from tests.support.scraping import get
from tests.support.shell import NO_EVALUATOR, SIMULATOR, balances, settings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Collectors that hardly compute, so that even a crowded machine has room for more.
HUNGRY = settings("collector.envs=1", "collector.segment_steps=16", "algo.batch_steps=64", "autoscale.max=3")
HUNGRY += ["--algo", "ppo"]


@pytest.fixture
def shell(shell):
    shell.env["SIMULATOR_FAULTS"] = "drowsy"
    return shell


def fleet(shell, *hosts):
    """How many collectors each has, or None while any has yet to collect."""
    workers = shell.workers("collector")
    if not all(worker["rate"] for worker in workers):
        return None
    try:
        parents = Counter(psutil.Process(worker["pid"]).ppid() for worker in workers)
    except psutil.NoSuchProcess:
        return None
    return [parents[host.process.pid] for host in hosts]


def test_train_grows_its_fleet_for_a_starving_learner_and_shrinks_it_in_a_pause(shell):
    train = shell.start("train", SIMULATOR, *HUNGRY, *NO_EVALUATOR)
    train.says("  network ")
    shell.run("scale", 1)  # however many cores there are
    train.until(lambda: fleet(shell, train) == [1], "one collector")
    shell.run("scale", "auto")
    train.until(lambda: fleet(shell, train) == [3], "three collectors")
    assert re.search(r"Collectors here: \d. The learner starves \d+% of the time", train.err)

    shell.run("pause")
    train.until(lambda: fleet(shell, train) == [1], "one collector again")
    assert shell.status()["scale"]["reason"] == "The run is paused, so the fleet is at autoscale.min."
    assert "restarts" not in train.stop().err
    assert balances(shell.status())


def test_hosts_and_keda_follow_one_count_and_no_step_of_a_leaving_collector_is_lost(shell, redis_url):
    shell.env["MQRL_REDIS"] = redis_url
    shell.run("init", SIMULATOR, *HUNGRY, *settings("staleness.max_lag=100"))
    probes = len(shell.notes("closed"))
    shell.run("scale", 4)
    learner, autoscaler = shell.start("learner"), shell.start("autoscaler", "--http", 0)
    first, second = hosts = [shell.start("collector", "--count", "auto") for _ in range(2)]
    first.until(lambda: fleet(shell, *hosts) == [2, 2], "an even split")
    url = re.search(r"(http://\S+)/metrics", autoscaler.err)[1]
    assert json.loads(get(f"{url}/scale")[1])["collectors"] == 4

    shell.run("scale", 1)
    first.until(lambda: fleet(shell, *hosts) in ([0, 1], [1, 0]), "a host with none")
    second.stop()
    shell.run("scale", 2)
    first.until(lambda: fleet(shell, first) == [2], "taking the share of a host that left")
    shell.run("scale", 0)
    first.until(lambda: not shell.workers("collector"), "an empty fleet")
    assert json.loads(get(f"{url}/scale")[1])["collectors"] == 0
    played = [note["steps"] for note in shell.notes("closed")[probes:]]
    assert any(steps % 16 for steps in played), "some must have left in mid-segment"
    assert shell.status()["steps"]["produced"] == sum(played)

    shell.run("scale", "auto")
    first.until(lambda: fleet(shell, first) not in (None, [0]), "following the autoscaler again")
    assert json.loads(get(f"{url}/scale")[1])["collectors"] >= 1
    autoscaler.stop(signal.SIGINT)
    shell.run("scale", 0)
    first.until(lambda: not shell.workers("collector"), "an empty fleet")
    shell.run("stop", "--yes")
    learner.ends()
    assert "has finished" in first.ends().err, "a host with no collector to tell it must still end"
