"""The ways to run mqrl besides `mqrl train` in a checkout."""

import os
import signal
import sys

import pytest

import mqrl
from tests.support.shell import CHECKOUT, balances, has_learned_cartpole, settings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_roles_started_apart_solve_cartpole_with_every_version_through_s3(shell, redis_url, minio_url):
    shell.env |= {"MQRL_REDIS": redis_url, "MQRL_STORE": minio_url, "MQRL_RUN": "apart"}
    collectors = [shell.start("collector") for _ in range(2)]
    for collector in collectors:
        collector.says("Waiting for it.")
    shell.run("init", "CartPole-v1", "--target-return", 475, "--steps", 3e6, *settings("publish.cache_mb=0"))
    collectors[0].until(lambda: len(shell.workers("collector")) == 2, "both joining")
    learner = shell.start("learner", "--json")
    learner.until(lambda: all(w["version"] for w in shell.workers("collector")), "both fetching")
    broker = shell.open()[2]
    assert broker.command("HLEN", broker.keys["cache"]) == 0

    status = learner.ends(timeout_s=500).json
    assert (status["state"], status["steps"]["lost"]) == ("finished", 0)
    assert status["return_mean"] >= 475
    assert balances(status)
    for collector in collectors:
        assert "has finished" in collector.ends().err
    assert has_learned_cartpole(mqrl.load("apart", store=minio_url))


def test_honcho_trains_with_no_settings_outlives_a_collector_and_saves_on_sigterm(shell):
    for name in ("Procfile", "workers"):
        (shell.folder / name).symlink_to(CHECKOUT / name)
    (shell.folder / ".venv").symlink_to(sys.prefix)
    honcho = shell.spawn(".venv/bin/honcho", "start")
    shell.trains(honcho)
    honcho.until(lambda: shell.workers("evaluator") and shell.status()["scale"], "the other two lines")
    victim, *_ = before = shell.workers("collector")
    known = {worker["id"] for worker in before}
    os.kill(victim["pid"], signal.SIGKILL)
    honcho.until(lambda: any(w["id"] not in known for w in shell.workers("collector")), "a replacement")
    shell.trains(honcho, updates=10)

    updates = shell.status()["updates"]
    shell.processes()
    honcho.stop(status=143)
    assert "sending SIGKILL" not in honcho.out
    assert honcho.out.count("stopped (rc=0)") == 4
    assert "Saved at update" in honcho.out
    shell.falls_silent()
    status = shell.status()
    assert status["updates"] >= updates
    assert (status["state"], status["steps"]["lost"]) == ("stopped", 0)
