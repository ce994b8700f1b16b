import json
import os
import shutil
import stat
import sys
from pathlib import Path

import psutil
import pytest
import redis

from mqrl.errors import BadInput, MqrlError, Unavailable
from mqrl.fleet import embedded
from mqrl.fleet.embedded import EmbeddedServer
from tests.support.servers import wait_until
from tests.support.shell import NO_EVALUATOR, SIMULATOR, SMALL, balances, is_alive


def address(folder):
    return json.loads((folder / embedded.ADDRESS).read_text())


def test_the_server_is_private_and_goes_with_its_last_user(tmp_path):
    first, second = EmbeddedServer(tmp_path), EmbeddedServer(tmp_path)
    url = first.ensure()
    try:
        assert second.ensure() == url
        server, home = psutil.Process(address(tmp_path)["pid"]), Path(address(tmp_path)["socket"]).parent
        assert (stat.S_IMODE(home.stat().st_mode), home.stat().st_uid) == (0o700, os.getuid())
        with redis.Redis.from_url(url) as client:
            assert client.config_get("port") == {"port": "0"}
    finally:
        first.release()
        survived = embedded.running_url(tmp_path) == url
        second.release()
    assert survived
    assert not is_alive(server)
    assert not home.exists()


def test_a_server_whose_socket_was_cleaned_away_comes_back_at_the_same_address(tmp_path):
    server = EmbeddedServer(tmp_path)
    url, before = server.ensure(), address(tmp_path)
    try:
        shutil.rmtree(Path(before["socket"]).parent)
        assert server.ensure() == url
        assert not is_alive(before["pid"])
    finally:
        server.release()


def test_removing_the_runs_folder_ends_the_run_and_its_server(tmp_path):
    (folder := tmp_path / "run").mkdir()
    server = EmbeddedServer(folder)
    server.ensure()
    pid = address(folder)["pid"]
    shutil.rmtree(folder)
    with pytest.raises(MqrlError, match="was removed"):
        server.ensure()
    server.release()
    assert not is_alive(pid)


def test_another_host_on_a_shared_disk_is_told_to_use_a_common_redis(tmp_path, monkeypatch):
    server = EmbeddedServer(tmp_path)
    server.ensure()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(embedded.socket, "gethostname", lambda: "elsewhere")
            with pytest.raises(BadInput, match="Give all hosts the same --redis"):
                embedded.refuse_other_hosts(tmp_path)
    finally:
        server.release()


@pytest.mark.slow
def test_roles_started_apart_share_a_server_that_survives_a_kill_and_ends_after_the_last(shell):
    shell.run("init", SIMULATOR, *SMALL, "--run", "apart")
    collector, learner = shell.start("collector"), shell.start("learner")
    shell.trains(learner)
    (server,) = [process for process in shell.processes() if "-server" in process.name()]

    server.kill()
    wait_until(lambda: "embedded server has died" in collector.err + learner.err, what="a restart")

    def updates():
        try:
            status = shell.status()
        except Unavailable:
            return 0
        return status["updates"] if status["state"] == "running" else 0

    resumed_at = learner.until(updates, "resuming")
    learner.until(lambda: updates() > resumed_at + 2, "training again")
    (server,) = [process for process in shell.processes() if "-server" in process.name()]
    learner.stop()
    assert is_alive(server)
    assert shell.status()["state"] == "waiting"
    collector.stop()
    shell.falls_silent()
    assert balances(shell.status())


def test_with_no_server_installed_a_run_trains_on_fakeredis_and_says_so_in_one_line(shell):
    code = "import shutil; shutil.which = lambda *_, **__: None; from mqrl.cli import main; main()"
    words = ["train", "CartPole-v1", *NO_EVALUATOR, "--steps", 10_000, "--json"]
    train = shell.spawn(sys.executable, "-c", code, *words)
    train.until(lambda: "fakeredis" in train.err, "the warning")
    assert any("mqrl.fleet.embedded" in process.cmdline() for process in shell.processes())
    assert train.ends().json["steps"]["consumed"] >= 10_000
    assert balances(train.json)
    (line,) = [line for line in train.err.splitlines() if "fakeredis" in line]
    assert "at least twice as fast" in line
    assert "make setup" in line
    assert shell.processes() == []
