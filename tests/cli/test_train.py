import re
import signal
import sys

import pytest

import mqrl
from mqrl.fleet.embedded import ADDRESS
from mqrl.run.reports.status import read_status_and_summary
from tests.support.shell import (
    MQRL,
    NO_EVALUATOR,
    SIMULATOR,
    SMALL,
    balances,
    has_learned_cartpole,
    settings,
)

NUMBERS = {"version": int, "updates": int, "episodes": int, "return_mean": float, "steps_per_s": float}
TABLES = {
    "queue": ["segments", "bytes"],
    "lag": ["p50", "p95", "max"],
    "steps": ["produced", "consumed", "dropped", "quarantined", "queued", "lost"],
}


def assert_is_a_status(status):
    assert {key: type(status[key]) for key in NUMBERS} == NUMBERS
    for table, keys in TABLES.items():
        assert {key: type(value) for key, value in status[table].items()} == dict.fromkeys(keys, int)
    assert balances(status)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("algo", ["ppo", "impala"])
def test_train_solves_cartpole_and_the_loaded_policy_plays_it(shell, algo):
    words = ["--algo", algo, "--target-return", 475, "--steps", 3e6, *NO_EVALUATOR, "--json"]
    result = shell.start("train", "CartPole-v1", *words).ends(timeout_s=500).json
    assert (result["run"], result["state"], result["reached"]) == ("cartpole", "finished", True)
    assert result["return_mean"] >= 475
    policy = mqrl.load("cartpole", store=shell.folder / "runs")
    assert policy.version == result["version"]
    assert has_learned_cartpole(policy)


def test_ctrl_c_saves_and_leaves_nothing_and_the_run_resumes_with_its_changes_listed(shell):
    words = ["train", SIMULATOR, *SMALL, *NO_EVALUATOR, "--run", "mine", "--json"]
    first = shell.start(*words, *settings("algo.lr=0.001"), SIMULATOR_FAULTS="children prints")
    shell.trains(first)
    first.until(
        lambda: re.search(r"^\d:\d\d return 10 \| [\d,]+ steps \| ", first.err, re.MULTILINE), "progress"
    )

    live = shell.run("status", "--json").json
    assert_is_a_status(live)
    assert (live["run"], live["state"], live["return_mean"]) == ("mine", "running", 10.0)
    assert live["bottleneck"] in ("learner", "collectors", "staleness")
    assert sorted(worker["role"] for worker in live["workers"]) == ["collector", "learner"]
    assert all(w.keys() >= {"id", "role", "host", "pid", "version", "state"} for w in live["workers"])
    assert {worker["pid"] for worker in live["workers"]} < {process.pid for process in shell.processes()}

    stopped = first.stop(signal.SIGINT).json
    assert shell.processes() == []
    assert not (shell.folder / "runs/mine" / ADDRESS).exists()
    assert (stopped["state"], stopped["reached"], stopped["workers"]) == ("stopped", None, [])
    assert stopped["updates"] >= live["updates"]
    assert r"hello \x1b]0;title\x07\x9b2J" in first.err
    assert not re.search("[\x00-\x09\x0b-\x1f\x80-\x9f]", first.err)

    steps = stopped["steps"]["consumed"] + 200
    second = shell.run(*words, "--steps", steps, "--target-return", 11, *settings("algo.lr=0.01"), status=3)
    result = second.json
    assert "algo.lr: 0.001 -> 0.01" in second.err
    assert f"Resuming at update {stopped['updates']:,}" in second.err
    assert_is_a_status(result)
    assert (result["state"], result["reached"], result["steps"]["lost"]) == ("finished", False, 0)
    assert steps <= result["steps"]["consumed"] < steps + 64 + 16
    assert 0 < result["train_seconds"] < result["seconds"]
    assert shell.status() == {
        k: v for k, v in result.items() if k not in ("reached", "seconds", "train_seconds")
    }
    assert "has finished" in shell.run("collector").err


def test_minutes_end_a_run_whose_supervisor_imports_no_torch(shell):
    words = ["train", SIMULATOR, *SMALL, *NO_EVALUATOR, "--minutes", 0.02]
    train = shell.spawn(sys.executable, "-X", "importtime", MQRL, *words).ends()
    assert re.fullmatch(r"Run 'simulator' finished: return \w+ after [\d,]+ steps, in .*\n", train.out)
    assert read_status_and_summary(*shell.open())[1]["learner_seconds"] >= 1.2
    assert re.search(r"\| +mqrl.fleet.supervisor$", train.err, re.MULTILINE)
    assert not re.search(r"\| +torch$", train.err, re.MULTILINE)


@pytest.mark.slow
def test_a_live_run_takes_new_limits_from_init(shell):
    train = shell.start("train", SIMULATOR, *SMALL, *NO_EVALUATOR, "--target-return", 11, "--json")
    shell.trains(train)
    shell.run("init", SIMULATOR, "--run", "simulator", "--target-return", 10)
    assert (train.ends().json["state"], train.json["reached"]) == ("finished", True)


@pytest.mark.slow
def test_a_run_whose_output_is_closed_saves_on_a_hang_up(shell):
    shell.run("init", SIMULATOR, *SMALL, *NO_EVALUATOR, "--run", "mine")
    train = shell.spawn("sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", MQRL, "train", SIMULATOR, "--run", "mine")
    updates = train.until(lambda: shell.status()["updates"], "training")
    shell.processes()
    train.stop(signal.SIGHUP)
    assert shell.status()["updates"] >= updates
    assert shell.processes() == []


def test_an_environment_that_cannot_be_made_exits_1_with_its_own_traceback(shell):
    train = shell.run("train", SIMULATOR, "--json", SIMULATOR_FAULTS="no_licence", status=1)
    assert re.findall(r'File ".*/(.+)", line \d+, in (.+)', train.err) == [("simulator.py", "__init__")]
    assert train.err.endswith("RuntimeError: no licence \\x1b[31mfound\n")
    assert (train.out, list(shell.folder.iterdir()), shell.processes()) == ("", [], [])


def test_ctrl_c_before_the_run_is_recorded_is_no_success(shell):
    (shell.folder / "slow.py").write_text("import time\nprint('loading')\ntime.sleep(1000)\n")
    train = shell.start("train", "slow.py:make")
    train.says("loading")
    assert "Stopped before training had started" in train.stop(signal.SIGINT, status=1).err
    assert not (shell.folder / "runs").exists()
    assert shell.processes() == []


def test_the_python_call_trains_and_restores_the_signal_handlers(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    result = mqrl.train("CartPole-v1", steps=3000, settings={"eval.enabled": False}, quiet=True)
    assert (result.run, result.reached, result.status["state"]) == ("cartpole", None, "finished")
    assert 3000 <= result.steps < 3000 + 2 * 2048
    assert mqrl.load("cartpole").version == result.version
    assert signal.getsignal(signal.SIGINT) is handler
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_the_python_call_works_from_a_script_with_every_role(shell):
    (shell.folder / "script.py").write_text(
        "import mqrl\n"
        'result = mqrl.train("CartPole-v1", algo="ppo", run="cartpole", steps=200_000)\n'
        'policy = mqrl.load("cartpole", store="runs", version="latest")\n'
        "print(result.steps, policy.version - result.version)\n"
    )
    steps, newer = map(int, shell.spawn(sys.executable, "script.py").ends().out.split())
    assert (steps // 10_000, newer) == (20, 0)
    assert shell.processes() == []


def test_the_python_call_refuses_a_function_that_makes_no_environment(tmp_path):
    with pytest.raises(mqrl.BadInput, match="returned NoneType, not a gymnasium"):
        mqrl.train(lambda: None, store=tmp_path)
