"""A machine, as far as one can be imitated: an mqrl command under its supervisor, and all that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from mqrl.fleet.spawn import TAG_VARIABLE
from tests.support.servers import wait_until

ROOT = Path(__file__).resolve().parents[2]


def assignments(settings: Mapping[str, object]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


class Host:
    def __init__(self, name: str, arguments: Sequence[str], folder: Path, env: Mapping[str, str]) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self.output = folder / f"{name}.out"
        self._command = [sys.executable, "-m", "mqrl", *arguments]
        # MQRL_REDIS or AWS_PROFILE in the caller's shell would point it at a real run.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MQRL_", "AWS_"))}
        self._env = {**inherited, "PYTHONPATH": str(ROOT), **env}
        self._supervisor: psutil.Process | None = None
        self._ever: set[psutil.Process] = set()  # orphans leave the tree, and must still be ended

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.processes()
        send(self._ever, signal.SIGKILL)
        self.wait()

    @property
    def alive(self) -> bool:
        return self._supervisor is not None and self._process.poll() is None

    def start(self) -> Self:
        """Starts the supervisor unless it is running."""
        if not self.alive:
            with self.output.open("wb") as output, self.log.open("ab") as log:
                self._process = subprocess.Popen(
                    self._command,
                    cwd=self.log.parent,
                    env=self._env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=log,
                    start_new_session=True,
                )
            self._supervisor = psutil.Process(self._process.pid)
        return self

    def wait(self, timeout_s: float = 120) -> int:
        return self._process.wait(timeout_s)

    def complete(self, timeout_s: float = 120) -> None:
        """Runs a command that ends by itself."""
        with self:
            if self.wait(timeout_s):
                raise RuntimeError(f"{self.name} failed:\n{self.log.read_text()[-3000:]}")

    def stop(self) -> None:
        """By SIGTERM. It also waits for whatever earlier supervisors left."""
        send(self.processes()[:1], signal.SIGTERM)
        self.wait()
        wait_until(lambda: not any(map(_is_alive, self._ever)), 60, f"the processes of {self.name} to end")

    def processes(self) -> list[psutil.Process]:
        """The supervisor first."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._supervisor and self.alive:
                found = [self._supervisor, *self._supervisor.children(recursive=True)]
        self._ever.update(found)
        return found

    def running(self, words: str) -> list[psutil.Process]:
        """The supervisor's descendants that have these words in their command line."""
        found = []
        for process in self.processes()[1:]:
            with contextlib.suppress(psutil.Error):
                if words in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def workers(self) -> dict[str, psutil.Process]:
        """By the id under which Redis knows them."""
        found = {}
        for process in self.running("mqrl.fleet.child"):
            with contextlib.suppress(psutil.Error, KeyError):
                if process.ppid() == self._process.pid:  # and not one that a worker has forked
                    found[process.environ()[TAG_VARIABLE].rpartition(".")[2]] = process
        return found

    def copies(self) -> list[psutil.Process]:
        """The processes of single copies, which are forked from a template that a worker has forked."""
        with contextlib.suppress(psutil.Error):
            templates = [child for worker in self.workers().values() for child in worker.children()]
            return [copy for template in templates for copy in template.children()]
        return []


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
