from pathlib import Path

import pytest

from mqrl.checks.findings import ok
from mqrl.checks.learner import try_gpu
from mqrl.cli.check import try_redis, try_store
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Supervisor
from tests.support.probing import probed
from tests.support.runs import ENVS, dice_run
from tests.support.servers import free_port


@pytest.fixture
def check(cli, monkeypatch):
    """`mqrl check --json`, without the child that imports torch."""
    ask = Supervisor.ask
    monkeypatch.setattr(
        Supervisor,
        "ask",
        lambda self, role, *rest: [ok("gpu", "")] if "learner" in role else ask(self, role, *rest),
    )

    def run(*words):
        ended = cli("check", "--json", *words)
        assert ended.json["ok"] == (ended.status == 0)
        return ended.status, {c["name"]: c["text"] for c in ended.json["checks"] if c["status"] != "ok"}

    return run


def test_a_sound_environment_passes_every_check_and_nothing_is_left(cli):
    ended = cli("check", f"{ENVS}:Dice", "--set", "network.memory=gru", "--set", "learner.device=cpu")
    *lines, verdict = (line.split(maxsplit=2) for line in ended.out.splitlines())
    assert (ended.status, verdict, {line[0] for line in lines}) == (0, ["Nothing", "failed."], {"ok"})
    texts = {name: text for _, name, text in lines}
    assert (
        " ".join(texts)
        == "store redis spaces steps observations rewards episodes masks copies seeding choice network gpu"
    )
    assert "Discrete(3, start=5)" in texts["spaces"]
    assert "67% of the options" in texts["masks"]
    assert "GRU 64" in texts["network"]
    assert "-server" in texts["redis"]
    assert list(Path("runs").iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "name", "status", "text"),
    [
        ("outside", "observations", "failed", "At step 1, observation[1] is 1.5, outside [0, 1]. Widen"),
        ("nan", "observations", "failed", "observation[0] is nan"),
        ("frozen", "observations", "warning", "never changed"),
        ("shape", "steps", "failed", "has shape (3,)"),
        ("two rewards", "steps", "failed", "must be one number"),
        ("stuck", "steps", "failed", "action_mask is empty"),
        ("infinite", "rewards", "failed", "the reward is inf"),
        ("unrewarded", "rewards", "warning", "never rewarded"),
        ("endless", "episodes", "warning", "TimeLimit"),
        ("unseeded", "seeding", "warning", "super().reset(seed=seed)"),
    ],
)
def test_each_fault_of_an_environment_is_found_and_no_other(monkeypatch, fault, name, status, text):
    monkeypatch.setattr("mqrl.checks.probe.THOROUGH", (30, 1000))
    (found,) = [
        f for f in probed(f"{ENVS}:Dice", thorough=True, fault=fault)["findings"] if f["status"] != "ok"
    ]
    assert (found["name"], found["status"]) == (name, status)
    assert text in found["text"]


@pytest.mark.parametrize(
    ("fault", "text"), [("constructor", "RuntimeError: no licence"), ("crash", "status 7")]
)
def test_an_environment_that_dies_fails_its_check_alone(check, fault, text):
    status, faults = check(f"{ENVS}:Dice", "--set", f"env.kwargs.fault={fault}")
    assert (status, list(faults)) == (1, ["environment"])
    assert text in faults["environment"]


def test_an_environment_that_hangs_is_given_up(check):
    status, faults = check(
        f"{ENVS}:Dice", "--set", "env.kwargs.fault=hang", "--set", "collector.step_timeout_s=0.5"
    )
    assert status == 1
    assert "step_timeout_s" in faults["environment"]


def test_bad_input_exits_with_2(check, cli):
    status, faults = check("CartPol-v1")
    assert status == 2
    assert "Did you mean 'CartPole-v1'" in faults["environment"]
    assert cli("check", "CartPole-v1", "--set", "algo.gama=1").status == 2
    assert cli("check", "--run", "absent").status == 2


def test_with_no_target_the_environment_is_the_runs(check):
    assert "mqrl check CartPole-v1" in check()[1]["environment"]
    dice_run("runs", fault="outside")
    status, faults = check()
    assert (status, list(faults)) == (1, ["observations"])


def test_a_dead_redis_is_named_without_its_password_and_so_is_a_bad_store(check):
    port = free_port()
    Path("taken").touch()
    status, faults = check("--redis", f"redis://:hunter2@127.0.0.1:{port}", "--store", "taken")
    assert status == 2
    assert f"127.0.0.1:{port}" in faults["redis"]
    assert "hunter2" not in faults["redis"]
    assert "is a file" in faults["store"]


def test_an_evicting_redis_is_refused_with_its_fix(check, redis_server):
    assert "redis" not in check("--redis", redis_server.url)[1]
    redis_server.client().config_set("maxmemory-policy", "allkeys-lru")
    status, faults = check("--redis", redis_server.url)
    assert status == 1
    assert "noeviction" in faults["redis"]


def test_with_no_server_installed_the_fallback_is_announced(monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    found = try_redis(RunLocation.of(None, None, tmp_path))
    assert found["status"] == "warning"
    assert "fakeredis" in found["text"]


def test_a_bucket_is_written_to_and_left_empty_and_needs_a_redis(s3_url):
    place = RunLocation.of(None, None, s3_url)
    assert try_store(place)["status"] == "ok"
    assert place.store.keys("") == []
    assert "--redis" in try_redis(place)["text"]


def test_a_gpu_that_is_asked_for_and_absent_fails(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert try_gpu("cuda")["status"] == "failed"
    assert "learner.device=auto" in try_gpu("cuda")["text"]
    for driver, status in ((None, "ok"), ("/usr/bin/nvidia-smi", "warning")):
        monkeypatch.setattr("shutil.which", lambda _, driver=driver: driver)
        assert try_gpu("auto")["status"] == status
