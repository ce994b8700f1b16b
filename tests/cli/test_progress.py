import logging
import os
import re
import sys
import termios
from types import SimpleNamespace

import pytest

from mqrl.api import logs as progress
from mqrl.run.configure import load_config

LINE = "return 431.2 of 475 | success 25% | 40,000 steps | 64 dropped | 2,000 steps/s | 0:30 left | lag 1"
LINE += " | version 39"


def news(state="learning"):
    config = load_config("CartPole-v1", {"stop.steps": 100_000, "stop.minutes": 2, "stop.target_return": 475})
    status = {
        "state": "running",
        "version": 39,
        "curriculum": None,
        "demos": None,
        "return_mean": 431.2,
        "info": {"cost": 3.0, "is_success": 0.25},
        "steps_per_s": 2000.0,
        "lag": {"p50": 1},
        "steps": {"consumed": 40_000, "dropped": 64, "quarantined": 0, "lost": 0},
        "workers": [{"role": "learner", "state": state, "problem": None}],
    }
    return SimpleNamespace(config=config), status, {"learner_seconds": 20.0, "trained_steps": 40_000}


def on_a_terminal(monkeypatch, columns, state="learning"):
    """All that is written for one report, and then one line of log."""
    screen, device = os.openpty()
    termios.tcsetwinsize(device, (24, columns))
    with open(device, "w") as stderr, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stderr", stderr)
        patch.setenv("TERM", "xterm")
        with progress.logging_as("text", progress=True) as watch:
            watch(*news(state))
            logging.getLogger("mqrl").info("a worker says \x1b[2J")
        watch(*news("waiting too late"))
        print("END", end="", file=stderr, flush=True)
        written = b""
        while not written.endswith(b"END"):
            written += os.read(screen, 65536)
    os.close(screen)
    return written.decode().removesuffix("END")


def drawings(written):
    """What is left of each drawing without its clock and its control codes."""
    frames = written.split("\r\x1b[J")[1:]
    return [re.sub(r"\x1b\[(\?7[lh]|1?m)|\r|\d:\d\d (?!left)", "", frame) for frame in frames]


@pytest.mark.parametrize(("columns", "line"), [(120, LINE), (40, "return 431.2 of 475 | success 25%")])
def test_a_terminal_gets_one_line_that_fits_stays_under_the_log_and_is_erased(monkeypatch, columns, line):
    expected = ["starting", line, f"a worker says \\x1b[2J\n{line}", ""]
    assert drawings(on_a_terminal(monkeypatch, columns)) == expected


def test_on_a_narrow_terminal_trouble_comes_first(monkeypatch):
    written = on_a_terminal(monkeypatch, 30, "waiting for \x07 collectors that are far away")
    assert drawings(written)[1] == r"waiting for \x07 collect"


def test_elsewhere_progress_is_a_plain_line_now_and_then(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress.logging_as("text", progress=True) as watch:
        for clock.now in (1.0, 2.0, 3.0, 4.0):
            watch(*news())
    assert capsys.readouterr() == ("", f"0:02 {LINE}\n0:04 {LINE}\n")


def test_with_a_replay_the_target_stands_beside_the_evaluators_best():
    _, status, summary = news()
    config = load_config("CartPole-v1", {"algo.name": "dqn", "stop.target_return": 475})
    parts = progress.progress_parts(SimpleNamespace(config=config), status, {**summary, "best_mean": 310.5})
    assert parts[:3] == ["best 310.5 of 475", "return 431.2", "success 25%"]
