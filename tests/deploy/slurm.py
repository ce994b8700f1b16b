"""Debian's Slurm as one node, in a network namespace that has only loopback."""

import contextlib
import ctypes
import os
import shlex
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.servers import MissingServer, find_program, wait_until
from tests.support.shell import CHECKOUT, PATIENCE_S

PREFIX = CHECKOUT / ".venv/servers/slurm"
_NAMESPACES = {"net": 0x40000000, "uts": 0x04000000}

# A job of `steady` pre-empts those of the others. A requeued job waits for `cred_expire` seconds.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost CPUs=4 RealMemory=64000
PartitionName=spot Nodes=ALL PriorityTier=1 Default=YES
PartitionName=cancelling Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=steady Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    """While it is entered, this thread and the shell's commands are on that node."""

    def __init__(self, shell):
        self._shell = shell

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(_alone())
            if not PREFIX.is_dir():
                raise MissingServer("Slurm is not installed; `make servers` gets it.")
            # Not under pytest's folder, whose path is too long for Slurm's sockets.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            folder.chmod(0o755)
            self._install(folder)
            self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
            files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
            self._start(stack, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            wait_until((folder / "munge.socket").exists, what="munged")
            self._start(stack, "slurmctld", "-D")
            node = self._start(stack, "slurmd", "-D", "-d", folder / "bin/slurmstepd")
            node.until(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle", "the node")
            stack.callback(self._cancel_all)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        for log in sorted(self._shell.folder.glob("slurm-*.out")):
            print(f"{log.name}:\n{log.read_text()[-6000:]}")
        self._stack.close()

    def run(self, *words, **variables):
        env = os.environ | self._shell.env | variables
        done = subprocess.run(list(map(str, words)), env=env, cwd=self._shell.folder, capture_output=True)
        assert not done.returncode, done.stderr.decode()
        return done.stdout.decode().strip()

    def submit(self, *words, **variables):
        return self.run("sbatch", "--parsable", *words, **variables)

    def jobs(self):
        """Each job's state and number of restarts, by its id."""
        listed = self.run("squeue", "-h", "--array", "--states=all", "--Format=JobArrayID,State,RestartCnt")
        return {job: (state, int(restarts)) for job, state, restarts in map(str.split, listed.splitlines())}

    def falls_idle(self):
        wait_until(lambda: not self.run("squeue", "--noheader"), PATIENCE_S, "the last job to end", 0.5)

    def _cancel_all(self):
        self.run("scancel", "--user=root")
        self.falls_idle()

    def _start(self, stack, *words):
        daemon = self._shell.spawn(*words)
        stack.callback(daemon.process.wait, 30)
        stack.callback(daemon.process.terminate)
        return daemon

    def _install(self, folder):
        """Writes the config, and for each program a script that gives it the unpacked libraries."""
        (plugins,) = PREFIX.glob("usr/lib/*/slurm-wlm")
        for name in ("bin", "state", "spool"):
            (folder / name).mkdir()
        libraries = shlex.quote(f"{plugins}:{plugins.parent}")
        for program in PREFIX.glob("usr/*bin/*"):
            script = folder / "bin" / program.name.removesuffix("-wlm")
            script.write_text(
                f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {shlex.quote(str(program))} "$@"\n'
            )
            script.chmod(0o755)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, plugins=plugins))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # that of v2 would ask for systemd
        path = f"{folder}/bin:{os.environ['PATH']}"
        self._shell.env |= {"PATH": path, "SLURM_CONF": str(folder / "slurm.conf")}


@contextlib.contextmanager
def _alone():
    """Gives this thread a host name and a network of its own, since Slurm listens on every interface."""
    libc = ctypes.CDLL(None)
    with contextlib.ExitStack() as stack:
        homes = {kind: stack.enter_context(Path("/proc/thread-self/ns", kind).open()) for kind in _NAMESPACES}
        if libc.unshare(sum(_NAMESPACES.values())):
            pytest.skip("Slurm and its network namespace need root.")
        for kind, home in homes.items():
            stack.callback(libc.setns, home.fileno(), _NAMESPACES[kind])
        socket.sethostname("localhost")
        # With no address but 127.0.0.1, glibc tells Slurm that there is no IPv4.
        commands = "link set lo up\naddr add 127.0.0.2/8 dev lo\n"
        subprocess.run([find_program("ip"), "-batch", "-"], input=commands, text=True, check=True)
        yield
