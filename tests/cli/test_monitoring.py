"""--http and --log-format, as an operator uses them."""

import json
import os
import re
import signal
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from tests.support.scraping import get, scrape
from tests.support.shell import NO_EVALUATOR, SMALL

NOISY = """
import sys
import gymnasium

def make():
    print("plain \\x1b[2J words")
    print('{"level": "forged"}', file=sys.stderr)
    return gymnasium.make("CartPole-v1")
"""


def entries(command):
    return [json.loads(line) for line in command.err.split("\n")[:-1]]


@pytest.mark.slow
def test_a_run_serves_its_metrics_on_loopback_and_logs_only_json(shell):
    (shell.folder / "noisy.py").write_text(NOISY)
    words = ["--http", "0", "--log-format", "json", "--json", *SMALL, *NO_EVALUATOR]
    train = shell.start("train", "noisy.py:make", *words)
    train.says('"progress"')
    url = re.search(r"(http://\S+)/metrics", train.err)[1]
    sockets = psutil.Process(train.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
    train.until(lambda: get(f"{url}/readyz")[0] == 200, "readiness")

    os.kill(shell.workers("collector")[0]["pid"], signal.SIGKILL)
    train.until(lambda: scrape(url)["mqrl_restarts_total"] == {"learner": 0, "collector": 1}, "a restart")
    seen = train.until(lambda: (now := scrape(url)).get("mqrl_updates") and now, "the run's metrics")
    assert seen["mqrl_produced_steps"] == sum(seen["mqrl_steps"].values())
    assert get(f"{url}/healthz") == (200, "ok\n")

    assert train.stop().json["steps"]["produced"] >= seen["mqrl_produced_steps"] > 0
    log = entries(train)
    for entry in log:
        assert abs(datetime.now(UTC) - datetime.fromisoformat(entry["time"])) < timedelta(minutes=10)
        assert (entry["level"] in ("info", "warning"), {"role", "message"} <= entry.keys()) == (True, True)
    printed = {entry["message"] for entry in log if entry["role"] == "collector" and entry["worker"]}
    assert printed >= {"plain \x1b[2J words", '{"level": "forged"}'}
    assert "\x1b" not in train.err
    assert next(entry for entry in log if entry["message"] == "progress")["updates"] >= 1
    assert any(entry["level"] == "warning" and "SIGKILL" in entry["message"] for entry in log)


def test_a_commands_failure_is_json_too_and_keeps_its_exit_status(shell):
    (entry,) = entries(shell.run("collector", "--http", "nowhere", status=2, MQRL_LOG_FORMAT=" JSON "))
    assert (entry["level"], "--http is PORT or HOST:PORT" in entry["message"]) == ("error", True)


def test_an_unknown_log_format_is_refused_with_the_nearest(shell):
    assert "'json'" in shell.run("collector", "--log-format", "jsno", status=2).err
