"""deploy/slurm/ on a real Slurm."""

import contextlib
import json
import os
import subprocess

import psutil
import pytest

from mqrl.errors import MqrlError
from mqrl.training.host import free_memory, memory_bytes, usable_cores
from tests.deploy.slurm import Slurm
from tests.fleet.projects import QUICK, TARGET, set_goal, write_project
from tests.support.servers import wait_until
from tests.support.shell import CHECKOUT, PATIENCE_S, balances, settings

pytestmark = pytest.mark.slow

SCRIPT = CHECKOUT / "deploy/slurm/train.sbatch"


@pytest.fixture
def slurm(shell, tmp_path):
    shell.env["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    with Slurm(shell) as slurm:
        yield slurm


@pytest.mark.parametrize("memory", [{"MEM_PER_NODE": "900"}, {"MEM_PER_CPU": "900"}])
def test_a_job_counts_only_the_cores_and_memory_that_it_was_granted(monkeypatch, memory):
    for name, value in (memory | {"CPUS_ON_NODE": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (usable_cores(), memory_bytes()) == (1, 900 << 20)
    assert free_memory() < (900 << 20) - psutil.Process().memory_full_info().pss / 2


def until(shell, condition, what):
    def met():
        with contextlib.suppress(MqrlError):  # the run is not recorded yet, or its Redis has just gone
            return condition(status := shell.status()) and status

    return wait_until(met, PATIENCE_S, what, pause_s=0.5)


def collectors(status):
    return {w["pid"] for w in status["workers"] if w["role"] == "collector" and w["rate"]}


@pytest.mark.timeout(400)
def test_one_sbatch_trains_through_a_preemption_and_a_time_out_and_its_jobs_end(shell, slurm):
    write_project(shell.folder)
    environment = shell.folder / "pick.py"  # it mostly sleeps, so that waiting for Slurm costs no CPU time
    slow = environment.read_text().replace("        reward =", "        time.sleep(0.02)\n        reward =")
    environment.write_text(f"import time\n{slow}")
    options = (*QUICK, *settings("collector.vector=process", "eval.every_s=1000", "eval.episodes=2"))
    words = (SCRIPT, TARGET, "--ship", ".", "--run", "my run", "--algo", "ppo", *options)
    learner = slurm.submit(*words, COLLECTORS="--array=1-2 --cpus-per-task=1 --partition=steady")
    before = until(shell, lambda status: len(collectors(status)) == 2 and status["updates"], "training")
    first, last = sorted(slurm.jobs().keys() - {learner})

    address = shell.folder / "runs/my run/redis.shared.json"
    password = json.loads(address.read_text())["password"]
    assert [p for p in psutil.process_iter(["cmdline"]) if password in str(p.info["cmdline"])] == []
    files = [file for file in shell.folder.rglob("*") if file.is_file() and "runs" not in file.parts]
    assert [file for file in files if password.encode() in file.read_bytes()] == []

    set_goal(shell.folder, 0)  # an edit reaches no job that is requeued
    slurm.run("scancel", "--batch", "--signal=USR1", last)  # as Slurm warns of the time limit
    slurm.submit("--partition=steady", "--cpus-per-task=3", "--wrap=true")
    wait_until(lambda: slurm.jobs()[learner][1] and not address.exists(), PATIENCE_S, "the pre-emption", 0.5)
    saved = shell.status()
    assert saved["state"] == "stopped"
    assert saved["steps"]["produced"] >= before["steps"]["produced"]

    after = until(shell, lambda s: len(collectors(s)) == 2 and s["updates"] > saved["updates"], "going on")
    assert len(collectors(before) & collectors(after)) == 1  # the one that has found the new Redis
    assert json.loads(address.read_text())["password"] != password

    shell.start("stop", "--yes").ends()
    slurm.falls_idle()
    jobs = slurm.jobs()
    assert [jobs[job] for job in (learner, first, last)] == [("COMPLETED", n) for n in (1, 0, 1)]
    assert len(jobs) == 4  # the array was submitted once
    final = shell.status()
    assert (final["state"], final["steps"]["lost"], shell.open()[1].revision) == ("finished", 0, 1)
    assert balances(final)
    assert final["best_mean"] is not None  # which only the last version's evaluation can give
    assert not address.exists()


@pytest.mark.timeout(400)
def test_jobs_come_back_from_a_cancelling_partition_but_end_with_a_cancelled_or_failed_learner(shell, slurm):
    """Only the script is tried here, so a stand-in plays mqrl."""
    (stand_in := shell.folder / "mqrl").write_text(
        '#!/bin/sh\necho "$1" >>"calls-$MQRL_RUN"\ncase $1-$MQRL_RUN in\n'
        "init-* | config-* | status-*) ;; collector-broken) exit 2 ;; *) exec sleep 300 ;; esac\n"
    )
    stand_in.chmod(0o755)
    shell.env |= {"PATH": f"{shell.folder}:{shell.env['PATH']}", "CHECK_EVERY_S": "1"}
    shell.env["COLLECTORS"] = "--array=1 --cpus-per-task=1 --partition=steady"

    def calls(command, count):
        file = shell.folder / "calls-slurm-1"
        wait_until(lambda: file.exists() and file.read_text().count(command) == count, PATIENCE_S, command)

    learner = slurm.submit("--partition=cancelling", SCRIPT)
    calls("collector", 1)
    calls("evaluator", 1)
    urgent = slurm.submit("--partition=steady", "--cpus-per-task=3", "--wrap=sleep 300")
    wait_until(lambda: slurm.jobs()["2_1"] == ("PENDING", 1), PATIENCE_S, "the collector to give way", 0.5)
    assert f"Dependency=after:{learner}" in slurm.run("scontrol", "show", "job", "2_1")
    slurm.run("scancel", urgent)
    calls("collector", 2)
    calls("evaluator", 2)
    calls("init", 1)
    slurm.run("scancel", learner)
    slurm.falls_idle()
    assert slurm.jobs()[learner] == ("CANCELLED", 1)

    broken = slurm.submit(SCRIPT, "--run=broken")
    slurm.falls_idle()
    assert slurm.jobs()[broken] == ("FAILED", 0)
    assert "Every collector has ended" in (shell.folder / f"slurm-{broken}.out").read_text()
    assert not list(shell.folder.glob(".mqrl-*"))


@pytest.mark.parametrize(("state", "last_call"), [("COMPLETING", "scontrol requeue"), ("RUNNING", "scancel")])
def test_a_role_that_ends_before_the_script_is_signalled_is_still_known_to_be_pre_empted(
    tmp_path, state, last_call
):
    """Real Slurm gives that order only by chance, so stand-ins play it."""
    job = f"JobId=1 JobState={state} Restarts=0 PreemptTime=2026-01-01T00:00:00"
    for name, body in {"mqrl": "exit 143", "scontrol": f"echo {job}", "scancel": ""}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >>calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1"}
    subprocess.run(["bash", SCRIPT], cwd=tmp_path, env=env, check=False)
    assert (tmp_path / "calls").read_text().splitlines()[-1].startswith(last_call)
