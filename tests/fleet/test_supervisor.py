import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from mqrl.errors import MqrlError
from mqrl.fleet.process import SHORT_LIFE_S, Restarts, delay_after
from mqrl.fleet.spawn import early_child
from mqrl.fleet.supervisor import Supervisor
from mqrl.run.configure import load_config
from mqrl.training.host import usable_cores
from tests.support.servers import HOST, RedisServer
from tests.support.shell import NO_EVALUATOR, SIMULATOR, SMALL, is_alive, settings


@pytest.mark.slow
def test_nothing_is_left_ten_seconds_after_the_supervisor_is_killed(shell):
    train = shell.start("train", SIMULATOR, *SMALL, *NO_EVALUATOR, SIMULATOR_FAULTS="children blocks_in_c")
    train.until(lambda: shell.notes("blocked"), "a collector that hears nothing")
    children = [note["child"] for note in shell.notes("child")]
    assert list(map(is_alive, children)) == [False] * 3 + [True] * 3  # the first three were the probe's
    assert any("-server" in process.name() for process in shell.processes())
    train.process.kill()
    shell.falls_silent()
    assert not any(map(is_alive, children))
    assert shell.status()["state"] == "stopped"


def test_a_learner_that_can_never_start_stops_the_run_with_its_own_error(shell):
    words = [*SMALL, *NO_EVALUATOR, *settings("learner.device=cuda")]
    train = shell.start("train", SIMULATOR, *words, CUDA_VISIBLE_DEVICES="").ends(2)
    assert "learner.device" in train.err.rpartition("error: ")[2]
    assert "Traceback" not in train.err
    assert shell.processes() == []


def test_a_script_that_trains_on_import_is_told_to_guard_the_call(shell):
    (shell.folder / "script.py").write_text("import mqrl\nmqrl.train('script.py:make')\n")
    assert 'if __name__ == "__main__"' in shell.spawn(sys.executable, "script.py").ends(1).err
    assert shell.processes() == []


@pytest.mark.slow
def test_secrets_reach_no_log_status_stored_object_or_command_line(shell, tmp_path, moto, s3_url):
    password, aws_secret = "swordfish-7", os.environ["AWS_SECRET_ACCESS_KEY"]
    with RedisServer(tmp_path, args=["--requirepass", password]) as server:
        shell.env |= {"MQRL_REDIS": f"redis://:{password}@{HOST}:{server.port}/0", "MQRL_STORE": s3_url}
        train = shell.start("train", SIMULATOR, *SMALL, *NO_EVALUATOR, "--json")
        shell.trains(train)
        command_lines = [" ".join(process.cmdline()) for process in shell.processes()]
        assert sum("mqrl.fleet.child" in line for line in command_lines) == 2
        status = shell.run("status", "--json")
        server.kill()
        train.says(f"Cannot use Redis at redis://{HOST}:{server.port}")
        train.stop()

    client, bucket = moto.client(), s3_url.split("/")[2]
    keys = [found["Key"] for found in client.list_objects_v2(Bucket=bucket)["Contents"]]
    assert {"config", "checkpoints", "versions"} <= {key.split("/")[2] for key in keys}
    stored = [client.get_object(Bucket=bucket, Key=key)["Body"].read().decode("latin-1") for key in keys]
    for text in [*command_lines, *keys, *stored, train.out, train.err, status.out, status.err]:
        assert password not in text
        assert aws_secret not in text


def test_a_role_that_never_works_gets_three_tries():
    history = Restarts()
    assert [history.delay_s(1, 1.0, worked=False) is None for _ in range(3)] == [False, False, True]


def test_a_role_that_has_worked_backs_off_for_minutes_before_it_is_given_up():
    history = Restarts()
    history.delay_s(1, 2 * SHORT_LIFE_S, worked=True)
    delays = list(iter(lambda: history.delay_s(1, 1.0, worked=False), None))
    assert delays[0] <= 0.2
    assert 15 <= delays[-1] <= 30
    assert sum(delays) > 60


def test_copies_without_a_licence_end_a_fixed_fleet_but_not_one_that_the_autoscaler_sized():
    news = {"kind": "crash"}
    copy = SimpleNamespace(role="collector", status=1, report=news, started_at=time.monotonic())
    copy.failure, history = MqrlError, Restarts()
    assert [delay_after(copy, history, 2, siblings_work=True, optional=True) for _ in range(40)][-1] == 30
    with pytest.raises(MqrlError, match="keeps failing"):
        delay_after(copy, history, 2, siblings_work=True, optional=False)


def test_a_role_that_is_killed_again_and_again_comes_back_within_a_second():
    history = Restarts()
    assert all(history.delay_s(-signal.SIGKILL, 3.0, worked=True) <= 1 for _ in range(100))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_a_cpu_quota_limits_the_usable_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("mqrl.training.host._CGROUP", tmp_path)
    assert usable_cores() == cores


def test_importing_mqrl_costs_nothing():
    code = "import sys, mqrl; print(sorted({'numpy', 'redis', 'pydantic', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_role_that_is_always_killed_late_and_never_works_is_given_up():
    def given_up(history):
        return [history.delay_s(-signal.SIGKILL, 2 * SHORT_LIFE_S, worked=False) is None for _ in range(20)]

    assert given_up(Restarts()) == [False] * 19 + [True]
    assert not any(given_up(Restarts(has_worked=True)))


def test_a_path_object_in_sys_path_does_not_stop_a_child(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    config = load_config("CartPole-v1", {"collector.envs": 3})
    with Supervisor() as supervisor:
        assert supervisor.ask("probe", {"config": config.table()})["envs"] == 3


def test_a_commands_first_child_waits_for_no_large_import():
    code = "import sys, mqrl.cli, mqrl.fleet.spawn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"psutil", "logging", "typer", "redis", "numpy", "pydantic"} & set(loaded)


@pytest.mark.slow
def test_the_evaluator_of_a_run_of_one_update_starts_late_and_still_scores_it(shell):
    shell.run("train", "CartPole-v1", "--steps", 1)
    assert shell.open()[0].bundles("scores")


@pytest.mark.filterwarnings("error")  # as a socket that is dropped while open gives one
def test_an_early_child_that_nobody_takes_over_is_ended_and_its_socket_closed():
    before = set(psutil.Process().children())
    with early_child("probe"):
        (child,) = set(psutil.Process().children()) - before
    assert not is_alive(child)
