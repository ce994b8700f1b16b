"""`mqrl sweep` with real trials."""

import signal
from pathlib import Path

import pytest
import tomli_w

from mqrl.errors import MqrlError
from mqrl.fleet import launch
from mqrl.run.stored.checkpoints import newest_state
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.sweeps.leases import Leases
from mqrl.sweeps.search import propose
from mqrl.sweeps.stored import StoredSweep
from tests.support import paying_env
from tests.support.shell import balances
from tests.support.sweeps import stored_sweep

pytestmark = pytest.mark.slow

STEPS = 1536


def write_sweep(shell, sweep, **more):
    (shell.folder / "pays.py").write_text(Path(paying_env.__file__).read_text())
    config = {
        "env": {"target": "pays.py:Pays", "episode_info": {"cost": "sum"}},
        "collector": {"count": 1, "envs": 1, "segment_steps": 16, "vector": "python"},
        "algo": {"batch_steps": 64, "epochs": 1, "minibatches": 1},
        "checkpoint": {"every_s": 0.5},
        "eval": {"metric": "-cost"},
        "stop": {"steps": STEPS},
    }
    (shell.folder / "s.toml").write_text(tomli_w.dumps({**config, **more, "sweep": sweep}))


def in_grid_order(choices, folder):
    """Arranges the choices so that a grid, which is shuffled, tries them in this order."""
    sweep = stored_sweep(folder, {"n": {"choices": list(range(len(choices)))}}, method="grid")
    order = [propose(sweep, config, len(choices))["n"] for config in range(len(choices))]
    return [choices[order.index(n)] for n in range(len(choices))]


def has_trained(store, run):
    return (state := newest_state(RunStore(store, run))) and state["summary"]["updates"]


def has_curve(store, trial):
    if sweep := StoredSweep.open(store, "s"):
        (leases := Leases(sweep)).look()
        return trial in (progress := leases.progress()) and progress[trial].curve
    return False


def test_a_killed_sweep_goes_on_past_failures_prunes_and_prints_a_config_that_trains(shell, tmp_path):
    envs = [
        {"kwargs": {"broken": True}},
        {"kwargs": {"cost": 2.0, "crawls_from": 320, "crawls_until": "seen"}},
        {"mask": "(("},
        {"kwargs": {"cost": 1.0, "crawls_from": 320}},
        {"kwargs": {"cost": 5.0, "crawls_from": STEPS // 2 + 64, "crawls_until": "never"}},
    ]
    write_sweep(shell, {"method": "grid", "space": {"env": {"choices": in_grid_order(envs, tmp_path)}}})
    store = open_store(shell.folder / "runs")
    first = shell.start("sweep", "s.toml")
    # The last trial can be pruned only by curves that begin early enough.
    first.until(lambda: has_curve(store, 1), "the second trial's first score")
    (shell.folder / "seen").touch()
    first.until(lambda: has_curve(store, 3) and has_trained(store, "s-3"), "the fourth trial's checkpoint")
    first.stop(signal.SIGKILL, -signal.SIGKILL)
    shell.falls_silent()
    assert "no licence for the simulator" in first.err

    source = (code := shell.folder / "pays.py").read_text()
    code.write_text(source.replace("/ 100", "/ 10"))
    assert "pays.py changed after the sweep" in shell.run("sweep", "s.toml", status=2).err
    code.write_text(source)

    (shell.folder / "go").touch()
    second = shell.run("sweep", "s.toml", "--json")
    trials, best = second.json["trials"], second.json["best"]
    assert [trial["settings"]["env"] for trial in trials] == envs
    assert [trial["state"] for trial in trials] == ["failed", "finished", "failed", "finished", "pruned"]
    assert [trial["score"] and int(trial["score"]) for trial in trials] == [None, 2, None, 1, 5]
    assert (best["run"], best["score"]) == ("s-3", pytest.approx(1.005, abs=0.005))
    assert best["score"] != trials[3]["score"]  # other episodes
    assert [line.split(":")[0] for line in second.err.splitlines() if ": env=" in line] == [
        "s-3 resumes",
        "s-4 starts",
    ]
    assert shell.open("s-3")[1].revision == 1  # so its clock of minutes went on
    statuses = [shell.status(f"s-{n}") for n in (1, 3, 4)]
    assert all(map(balances, statuses))
    assert [status["steps"]["consumed"] >= STEPS for status in statuses] == [True, True, False]
    shell.falls_silent()

    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "best.toml").write_text(shell.run("sweep", "s.toml").out)
    trained = shell.run(
        "train", "best.toml", "--steps", 64, "--set", "eval.enabled=false", "--json", cwd=elsewhere
    )
    assert trained.json["info"]["cost"] == pytest.approx(1.005, abs=0.005)


def test_neither_a_misfit_algorithm_nor_a_hosts_own_fault_uses_up_trials(cli, monkeypatch):
    def no_server(*_, **__):
        raise MqrlError("The embedded server did not start.")

    Path("s.toml").write_text('env.target = "Pendulum-v1"\nstop.steps = 64\nsweep.seeds = 2\n')
    assert "dqn" in cli("sweep", "s.toml", "--algo", "dqn").err
    assert not Path("runs").exists()
    monkeypatch.setattr(launch, "enter_home", no_server)
    assert "s-0, which is left for later. The embedded" in cli("sweep", "s.toml", "--algo", "ppo").err
    assert StoredSweep.open(open_store("runs"), "s").results == {}


def test_two_hosts_share_the_seeds_on_s3_and_one_takes_over_when_the_other_stops(shell, minio_url, redis_url):
    shell.env |= {"MQRL_STORE": minio_url, "MQRL_REDIS": redis_url}
    env = {"target": "pays.py:Pays", "kwargs": {"cost": 3.0, "crawls_from": 320}}
    write_sweep(shell, {"seeds": 2}, env=env, eval={"enabled": False}, seed=5)
    hosts, store = [shell.start("sweep", "s.toml", "--json") for _ in range(2)], open_store(minio_url)
    hosts[0].until(
        lambda: has_trained(store, "s-0") and has_trained(store, "s-1"), "both trials' checkpoints"
    )
    stopped = hosts[0].stop().json
    assert (stopped["best"], sorted(trial["state"] for trial in stopped["trials"])) == (
        None,
        ["running", "waiting"],
    )
    (shell.folder / "go").touch()
    result = hosts[1].ends().json
    assert [(trial["run"], trial["settings"], trial["state"]) for trial in result["trials"]] == [
        ("s-0", {"seed": 5}, "finished"),
        ("s-1", {"seed": 6}, "finished"),
    ]
    assert result["best"]["score"] == pytest.approx(3.005, abs=0.005)
    assert [[host.err.count(verb) for verb in (" starts: ", " resumes: ")] for host in hosts] == [
        [1, 0],
        [1, 1],
    ]
    assert store.keys("s/sweep/leases") == []
    shell.falls_silent()
