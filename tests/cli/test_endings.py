"""How `train`, `init` and the roles end, and what they report."""

import os
import signal
import sys

import pytest

import mqrl
from tests.support.shell import NO_EVALUATOR, SIMULATOR, SMALL, settings


def test_a_learner_that_is_killed_as_it_stops_is_no_success(shell):
    train = shell.start("train", SIMULATOR, *SMALL, *NO_EVALUATOR)
    shell.trains(train)
    (learner,) = shell.workers("learner")
    os.kill(learner["pid"], signal.SIGSTOP)
    train.process.terminate()
    train.until(lambda: len(shell.notes("closed")) == 2, "the end of the probe and the collector")
    os.kill(learner["pid"], signal.SIGKILL)
    assert "did not finish saving as it stopped. It was ended by SIGKILL" in train.ends(1).err


@pytest.mark.slow
def test_a_live_run_follows_new_counts_and_a_new_target(shell):
    def revise(*words):
        shell.run("init", SIMULATOR, "--run", "simulator", *words)

    def pool():
        return [len(shell.workers(role)) for role in ("collector", "evaluator")]

    words = [*SMALL, *NO_EVALUATOR, *settings("staleness.lockstep=true"), "--json"]
    train = shell.start("train", SIMULATOR, *words)
    shell.trains(train)
    revise("--collectors", 2, *settings("eval.enabled=true"))
    train.until(lambda: pool() == [2, 1], "a larger pool")
    shell.trains(train)
    revise("--collectors", 1, *NO_EVALUATOR, "--target-return", 11)
    train.until(lambda: train.err.count("Resuming at") == 2, "the second restart")
    shell.trains(train)
    train.until(lambda: pool() == [1, 0], "a smaller pool")
    assert train.stop(signal.SIGINT, status=3).json["reached"] is False


@pytest.mark.slow
def test_the_python_call_saves_on_sigterm_and_then_exits(shell):
    call = f"import mqrl; mqrl.train({SIMULATOR!r}, collectors=1, settings={{'eval.enabled': False}})"
    script = shell.spawn(sys.executable, "-c", f"{call}; print('went on')")
    shell.trains(script, updates=1)
    script.stop(signal.SIGTERM, status=128 + signal.SIGTERM)
    assert (script.out, "Saved at update" in script.err) == ("", True)


@pytest.mark.parametrize(
    ("words", "number", "status"),
    [
        (["-m", "mqrl", "init", "slow.py:make"], signal.SIGINT, 1),
        (["-c", "import mqrl; mqrl.train('slow.py:make')"], signal.SIGHUP, 128 + signal.SIGHUP),
    ],
)
def test_a_signal_before_the_run_is_recorded_is_no_success(shell, words, number, status):
    (shell.folder / "slow.py").write_text("import time\nprint('loading')\ntime.sleep(1000)\n")
    command = shell.spawn(sys.executable, *words)
    command.says("loading")
    command.stop(number, status)
    assert not (shell.folder / "runs").exists()


@pytest.mark.slow
def test_serve_reports_a_missed_target_for_the_learner_alone(tmp_path):
    where = {"run": "run", "store": tmp_path}
    mqrl.train(
        "CartPole-v1", steps=1, target_return=475, settings={"eval.enabled": False}, quiet=True, **where
    )
    assert [mqrl.serve(role, **where) for role in ("learner", "collector")] == [3, 0]
