"""The manual's pages on operating a run: its commands work as printed, and its lists are whole."""

import json
import os
import re
from pathlib import Path

import psutil
import pytest

from mqrl.run.reports import metrics
from tests.deploy.compose import fresh_copy
from tests.deploy.images import ROOT
from tests.deploy.monitoring import ALERTS
from tests.deploy.network import Network
from tests.support.servers import find_program, wait_until
from tests.support.shell import Shell


def test_the_manual_lists_every_metric_and_alert():
    page = (ROOT / "docs/monitoring.md").read_text()
    assert re.findall(r"^\| `(mqrl_\w+)`", page, re.MULTILINE) == [
        *metrics.OF_A_SUPERVISOR,
        *metrics.OF_A_RUN,
    ]
    assert sorted(re.findall(r"`(Mqrl\w+)`", page)) == sorted(ALERTS)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_commands_for_two_hosts_solve_cartpole(tmp_path):
    section = (ROOT / "docs/hosts.md").read_text().split("## Two hosts")[1].split("\n## ")[0]
    serving, collecting = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    with Network() as network, Shell(tmp_path) as shell:
        programs = [str(Path(find_program(name)).parent) for name in ("valkey-server", "weed")]
        shell.env |= {"HOME": str(shell.folder), "PATH": os.pathsep.join([*programs, os.environ["PATH"]])}
        first, second, deploy = network.add(), network.add(), fresh_copy(shell.folder)
        with network.inside(first):
            script = f"{serving}mqrl status --json >status.json"
            server = shell.spawn("bash", "-ec", script, SERVER=first.address)
        server.says("Start it with")
        shell.processes()  # so that it knows the servers, which outlive their shell
        with network.inside(second):
            collector = shell.spawn("bash", "-ec", collecting, cwd=deploy / "secrets")
        collector.ends(timeout_s=400)
        server.ends()
        # The autoscaler and the evaluator, which only the shell's log can speak for, end with the run too.
        wait_until(lambda: server.err.count("has finished") == 3, 60, "every role to end")
        with network.inside(first):
            listeners = [s.laddr for s in psutil.net_connections() if s.status == psutil.CONN_LISTEN]
    status = json.loads((shell.folder / "status.json").read_text())
    assert (status["state"], status["return_mean"] >= 475) == ("finished", True)
    named = re.findall(r"\d{4,5}", re.search("- Let only.*", section)[0])
    assert {str(port) for address, port in listeners if address != "127.0.0.1"} == set(named)
