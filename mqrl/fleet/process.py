"""The supervisor's handle on one child."""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.family import MARK, brand, kill_family, kill_group, new_worker

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 8192

_WATCHDOG_TIMEOUT = re.compile(r"Timeout \(.*\d:\d\d:\d\d[.\d]*\)!$")  # as faulthandler words it
_LEVEL = re.compile(r"\x1e([1-5]0)(?: |$)")  # as `child` marks the lines of its log
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def python_command(module: str, *args: str) -> list[str]:
    # -P: a file called redis.py in the user's folder must not stand in for the library.
    return [sys.executable, "-P", "-u", "-m", module, *args]


def child_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "MQRL_REDIS"}
    home = str(Path(__file__).parents[2])
    if Path(home).name not in ("site-packages", "dist-packages"):  # run from a checkout
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), home]))
    return environment


class Child:
    """It starts importing at once, and does nothing more until it has its orders."""

    def __init__(self, role: str, family: str) -> None:
        self.role = role
        self.worker = new_worker()
        self.started_at = time.monotonic()
        self.has_orders = False
        self.news: dict[str, Any] = {}  # `working`, `outcome`, `result`, or `error` and its `kind`
        self._mark = f"{family}.{self.worker}"
        self._unfinished = {"line": b"", "output": b""}
        self._line, theirs = socket.socketpair()
        # One compute thread each: a library's pool is sized by the host's cores, whatever the quota is.
        environment = {**child_environment(), **dict.fromkeys(_THREAD_VARIABLES, "1"), MARK: self._mark}
        with theirs:
            # A group of its own, so that Ctrl-C reaches only the supervisor.
            self._process = subprocess.Popen(
                python_command("mqrl.fleet.child", role),
                stdin=theirs.fileno(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                env=environment, process_group=0,
            )  # fmt: skip
        assert self._process.stdout
        self.pid = self._process.pid
        brand(self.pid, self._mark)
        self.sources = {self._line.fileno(): "line", self._process.stdout.fileno(): "output"}

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def is_running(self) -> bool:
        """Neither dead nor frozen."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        return False

    @property
    def cause_of_death(self) -> str:
        if "error" in self.news:
            return str(self.news["error"])
        status = self._process.returncode
        if self.news.get("timed_out"):
            return "Its environment made no progress for collector.step_timeout_s. See the stack above."
        return (
            f"It was ended by {_signal_name(-status)}." if status < 0 else f"It exited with status {status}."
        )

    def failure(self, headline: str) -> MqrlError:
        """Its death as an error of this process. A user's mistake needs no headline."""
        if self.news.get("kind") == "BadInput":
            return BadInput(self.cause_of_death)
        return MqrlError(f"{headline}\n{self.cause_of_death}".strip())

    def order(self, orders: dict[str, Any]) -> None:
        self.has_orders = True
        folders = [folder for folder in sys.path if isinstance(folder, str)]  # imports skip the rest too
        with contextlib.suppress(OSError):  # a death shows soon enough
            self._line.sendall(
                json.dumps({**orders, "worker": self.worker, "sys_path": folders}).encode() + b"\n"
            )

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def receive(self, descriptor: int) -> bool:
        """Reads what is waiting on one of `sources`. False at its end."""
        source = self.sources[descriptor]
        try:
            data = os.read(descriptor, 65536)
        except OSError:
            data = b""
        *lines, rest = (self._unfinished[source] + data).split(b"\n")
        if source == "output" and rest and (not data or len(rest) > MAX_LINE_BYTES):
            lines, rest = [*lines, rest], b""
        self._unfinished[source] = rest
        for line in lines:
            if source == "line":
                self.news |= json.loads(line)
            elif text := line.decode(errors="replace").rstrip():
                self._relay(text)
        if not data:
            del self.sources[descriptor]
        return bool(data)

    def bury(self) -> None:
        """Ends it and all that it started, and reads its last words."""
        kill_group(self.pid)
        self._process.wait()
        kill_family(self._mark)
        for descriptor in list(self.sources):
            os.set_blocking(descriptor, False)
            while self.receive(descriptor):
                pass
        assert self._process.stdout
        self._process.stdout.close()
        self._line.close()

    def _relay(self, text: str) -> None:
        if _WATCHDOG_TIMEOUT.search(text):
            self.news["timed_out"] = True
        printed, level, logged = (*_LEVEL.split(text, maxsplit=1), "20", "")[:3]
        for number, line in ((logging.INFO, printed), (int(level), logged)):
            if line:
                fields = {"role": self.role, "worker": self.worker, "message": line}
                log.log(number, "%s %s: %s", self.role, self.worker, line, extra={"fields": fields})


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
