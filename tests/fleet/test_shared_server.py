"""The Redis of `--redis shared`, and the clients that follow it."""

import json
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import redis

from mqrl.broker.connection import Broker
from mqrl.errors import BadInput, MqrlError, Unavailable
from mqrl.fleet.location import SHARED_ADDRESS, running_shared_url
from mqrl.fleet.shared_server import SharedServer
from tests.support.servers import wait_until
from tests.support.shell import NO_EVALUATOR, SIMULATOR, SMALL, balances, is_alive


@pytest.fixture
def serve(tmp_path):
    def start(listen="127.0.0.1"):
        servers.callback((server := SharedServer(tmp_path, listen)).release)
        server.ensure()
        return server

    with ExitStack() as servers:
        yield start


def process_of(folder):
    with closing(Broker(running_shared_url(folder), "r", "id")) as broker:
        return psutil.Process(broker.command("INFO", "server")["process_id"])


def test_only_this_user_can_log_in_and_the_signals_that_stop_a_run_leave_it_up(serve, tmp_path):
    serve()
    file, server = tmp_path / SHARED_ADDRESS, process_of(tmp_path)
    address = json.loads(file.read_text())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert address["password"] not in str([server.cmdline(), server.environ()])
    other = redis.Redis(address["host"], address["port"], protocol=2, retry=None)
    with other, pytest.raises(redis.AuthenticationError):
        other.get("key")
    for number in (signal.SIGTERM, signal.SIGUSR1):
        server.send_signal(number)
    with open(f"/proc/{server.pid}/status") as status:  # noqa: PTH123
        pending = next(int(line.split()[1], 16) for line in status if line.startswith("ShdPnd"))
    assert pending == 1 << signal.SIGTERM - 1 | 1 << signal.SIGUSR1 - 1
    assert process_of(tmp_path) == server


def test_a_client_follows_the_server_to_another_address_and_through_a_crash(serve, tmp_path):
    first = serve("127.0.0.2")
    with closing(Broker(first.ensure(), "r", "id")) as broker:
        broker.command("SET", "key", 1)
        first.release()
        for _ in range(2):  # the first may only find its connection closed
            with pytest.raises(Unavailable) as failure:
                broker.command("PING")
        assert "no learner" in str(failure.value)
        second = serve("127.0.0.3")
        assert broker.command("GET", "key") is None
        (crashed := process_of(tmp_path)).kill()
        wait_until(lambda: second.ensure() and running_shared_url(tmp_path), what="a restart")
        assert process_of(tmp_path) != crashed


def test_one_learner_serves_at_a_time_and_a_copy_of_the_run_does_not_join_it(
    serve, tmp_path, tmp_path_factory
):
    first = serve()
    with pytest.raises(BadInput, match="served by a learner on 127.0.0.1"):
        serve()
    assert running_shared_url(shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "run")) is None
    process_of(tmp_path).kill()
    wait_until(lambda: not running_shared_url(tmp_path))
    serve()
    with pytest.raises(MqrlError, match="has taken over"):
        first.ensure()
    first.release()
    assert running_shared_url(tmp_path)


def test_the_server_dies_with_a_killed_learner(tmp_path):
    code = "import pathlib, sys; from mqrl.fleet.shared_server import SharedServer as S\n"
    code += "(server := S(pathlib.Path(sys.argv[1]), '127.0.0.1')).ensure(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as owner:
        owner.stdout.readline()
        server = process_of(tmp_path)
        owner.kill()
    wait_until(lambda: not is_alive(server), what="the server's end")


@pytest.mark.parametrize("listen", ["//127.0.0.1", "127.0.0.1:port", "me@127.0.0.1", "127.0.0.1\nsave 1"])
def test_a_malformed_address_is_refused(tmp_path, listen):
    with pytest.raises(BadInput, match="Write --redis shared"):
        SharedServer(tmp_path, listen)


@pytest.mark.slow
def test_sigusr1_to_every_process_saves_and_a_collector_that_missed_the_end_leaves(shell):
    shell.env["MQRL_REDIS"] = "shared:127.0.0.1"
    train = shell.start("train", SIMULATOR, *SMALL, *NO_EVALUATOR, "--json")
    shell.trains(train)
    family = shell.processes()
    collector = shell.start("collector", MQRL_REDIS="")  # it finds the server by itself
    collector.until(lambda: len(shell.workers("collector")) == 2, "joining")
    for process in family:
        with suppress(psutil.NoSuchProcess):  # its supervisor was quicker
            process.send_signal(signal.SIGUSR1)
    saved = train.ends().json
    assert (saved["state"], saved["steps"]["lost"]) == ("stopped", 0)
    assert balances(saved)
    assert "restarts" not in train.err

    shell.run("train", "--run", saved["run"], "--steps", 1, MQRL_REDIS="")  # on a private Redis
    assert "has finished" in collector.ends().err
    shell.falls_silent()
