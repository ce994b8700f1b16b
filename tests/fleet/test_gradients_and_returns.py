import os
import signal

import pytest

import mqrl
from tests.support.shell import balances, has_learned_cartpole, mean_cartpole_return


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["a3c", "ars"])
def test_it_solves_cartpole_though_a_collector_is_killed_midway(shell, algo):
    words = ("--algo", algo, "--collectors", "2", "--seed", "1", "--target-return", "475", "--json")
    train = shell.start("train", "CartPole-v1", *words)
    shell.trains(train, updates=1)
    victim = train.until(
        lambda: next((w for w in shell.workers("collector") if w["version"] is not None), None), "collecting"
    )
    os.kill(victim["pid"], signal.SIGKILL)
    killed_at = shell.status()["updates"]
    report = train.ends().json
    assert report["reached"]
    assert report["updates"] > killed_at
    assert balances(report)
    if algo == "ars":
        assert mean_cartpole_return(mqrl.load(store=shell.folder / "runs", version="best")) > 400
    else:
        assert has_learned_cartpole(mqrl.load(store=shell.folder / "runs"))
