"""The supervisor's handle on one child."""

import contextlib
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from typing import Any

import psutil

from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.family import brand, kill_family, kill_group
from mqrl.fleet.spawn import Spawned

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 8192
SENT_AT_ONCE_BYTES = 4096  # what any socket's buffer holds

_WATCHDOG_TIMEOUT = re.compile(r"Timeout \(.*\d:\d\d:\d\d[.\d]*\)!$")  # as faulthandler words it
_LEVEL = re.compile(r"\x1e([1-5]0)(?: |$)")  # as `child` marks the lines of its log


class Child:
    def __init__(self, spawned: Spawned) -> None:
        self.role, self.worker = spawned.role, spawned.worker
        self._mark, self._line, self._process = spawned.mark, spawned.line, spawned.process
        self.started_at = time.monotonic()
        self.has_orders = False
        self.news: dict[str, Any] = {}  # `working`, `outcome`, `result`, or `error` and its `kind`
        self._unfinished = {"line": b"", "output": b""}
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
        line = json.dumps({**orders, "worker": self.worker, "sys_path": folders}).encode() + b"\n"
        if len(line) > SENT_AT_ONCE_BYTES:  # the child reads nothing until its imports are done
            threading.Thread(target=self._send, args=(line,), name="orders", daemon=True).start()
        else:
            self._send(line)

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

    def _send(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # a death shows soon enough
            self._line.sendall(line)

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
