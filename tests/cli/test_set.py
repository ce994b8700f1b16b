"""`mqrl set`, `Run.set` and a curriculum, with real processes."""

import numpy as np
import pytest

import mqrl
from tests.support.shell import settings

PRIZE = "tests.support.staged_envs:Costly"


def pids(shell):
    return {worker["pid"] for worker in shell.status()["workers"] if worker["role"] != "check"}


@pytest.mark.slow
def test_a_live_run_takes_rates_kwargs_and_limits_with_no_restart_and_refuses_the_rest(shell):
    given = settings("env.kwargs.prize=1", "eval.every_s=0.2", "eval.episodes=2")
    train = shell.start("train", PRIZE, "--algo", "ppo", "--collectors", "1", "--minutes", "9", *given)
    shell.trains(train)
    train.until(lambda: shell.status()["best_mean"] == 1, "a score")
    before = pids(shell)

    done = shell.run("set", "algo.lr=1e-5", "algo.entropy=0", "--json").json
    assert (done["done"], done["new_task"], done["settings"]["algo.entropy"][1]) == (True, False, 0)
    assert "new task" in shell.run("set", "env.kwargs.prize=2").out
    train.until(lambda: (s := shell.status())["return_mean"] == s["best_mean"] == 2, "the new task's scores")
    for assignment, complaint in {
        "network.hidden=[8]": "cannot change",
        "env.kwargs.prise=3": "Did you mean 'prize'",
        "env.kwargs.wide=true": "the spaces change",
        "algo.lr=fast": "plain number",
        "algo.lr": "Write KEY=VALUE",
    }.items():
        assert complaint in shell.run("set", assignment, status=2).err
    assert "already has" in shell.run("set", "env.kwargs.prize=2").out
    assert pids(shell) == before

    assert "The roles restart for collector.envs" in shell.run("set", "collector.envs=4").out
    run = mqrl.attach(store=shell.folder / "runs")
    run.set({"stop.steps": np.int64(1)})
    train.ends()
    changes = shell.run("versions", "--json").json["changes"]
    assert [list(change["settings"]) for change in changes][1:] == [
        ["env.kwargs.prize"],
        ["collector.envs"],
        ["stop.steps"],
    ]
    marks = shell.run("plot", "curve.png", "--json").json["marks"]
    assert (marks[0]["x"], marks[1]["label"]) == (done["steps"], "env.kwargs.prize = 2")
    steps, rates = run.history("train/lr")
    np.testing.assert_allclose(rates[steps > done["steps"]], 1e-5)
    assert rates[steps <= done["steps"]].min() > 1e-4

    assert shell.run("set", "algo.lr=2e-5", "--json").json["done"] is False
    shell.run("set", "checkpoint.keep=7")
    assert shell.status()["state"] == "finished"
    config = shell.run("config", "--run", run.name, "--json").json
    assert (config["algo"]["lr"], config["stop"]["minutes"], config["env"]["kwargs"]) == (
        2e-5,
        9,
        {"prize": 2},
    )
    shell.run("init", PRIZE, "--run", "next", *settings(f"start.run={run.name}"))
    assert mqrl.load(run.name, shell.folder / "runs").act(np.zeros(3, np.float32)) is not None


def test_a_stage_with_other_spaces_or_a_misspelt_argument_is_refused_before_a_run_is_recorded(shell):
    for kwargs, complaint in (("wide=true", "the spaces change"), ("prise=1", "Did you mean 'prize'")):
        stages = settings(
            f"curriculum.stages=[{{until_steps=5}}, {{kwargs={{{kwargs}}}, until_steps=5}}, {{}}]"
        )
        error = shell.run("init", PRIZE, *stages, status=2).err
        assert "stage 2's kwargs" in error
        assert complaint in error
    assert not list((shell.folder / "runs").glob("*/config"))


def test_new_kwargs_are_refused_while_the_file_is_not_the_one_that_the_run_has(shell):
    (file := shell.folder / "own.py").write_text("from tests.support.staged_envs import Prize\n")
    shell.run("init", "own.py:Prize")
    file.write_text("from tests.support.staged_envs import Costly as Prize\n")
    assert "has it edited" in shell.run("set", "env.kwargs.prize=2", status=2).err
    assert not shell.run("set", "algo.lr=1e-5", "--json").json["new_task"]
