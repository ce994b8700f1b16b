"""The supervisor's handle on one child.

When to start a role again, and when to give up on it.

The supervisor's line to its reaper, which ends what is left if the supervisor is killed.

Finds and ends the processes that a supervisor started, however deep, by marks that they inherit.
"""

import contextlib
import json
import logging
import os
import random
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.spawn import (
    FAMILY_DIGITS,
    TAG_VARIABLE,
    WORKER_DIGITS,
    Spawned,
    child_environment,
    python_command,
)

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


SHORT_LIFE_S = 20.0
LONGEST_DELAY_S = 30.0

_KILLED = (-signal.SIGKILL, -signal.SIGTERM)


@dataclass
class Restarts:
    """One role's history under one supervisor."""

    has_worked: bool = False
    failures: int = 0  # in a row, with no useful work in between
    kills: int = 0  # likewise, but by a signal from outside
    short_lives: int = 0

    def delay_s(self, status: int, life_s: float, *, worked: bool, copies: int = 1) -> float | None:
        """The pause before the next start, or None if this role will evidently never work."""
        self.has_worked |= worked
        self.short_lives = self.short_lives + 1 if life_s < SHORT_LIFE_S else 0
        # Killed late without ever having worked, it may run out of memory on its first batch each time.
        if worked or (self.has_worked and status in _KILLED and life_s >= SHORT_LIFE_S):
            self.failures = self.kills = 0
        elif status in _KILLED:
            self.kills += 1
        else:
            self.failures += 1
        # What has worked before gets minutes, in which a licence server or a disk may come back.
        if self.failures >= (12 if self.has_worked else 3) * copies or self.kills >= 20 * copies:
            return None
        longest_s = LONGEST_DELAY_S if self.failures else 1.0 if status in _KILLED else 5.0
        return min(0.1 * 2 ** min(self.short_lives // copies, 10), longest_s) * random.uniform(0.5, 1.0)


def delay_after(
    child: Child, history: Restarts, copies: int, *, siblings_work: bool, optional: bool
) -> float:
    """The pause before a failed child's role starts again. Raises the failure if no restart would mend it.

    An `optional` role may go on with fewer copies than were asked for.
    """
    status, kind = child.status, child.news.get("kind")
    assert status is not None
    life_s, worked = time.monotonic() - child.started_at, bool(child.news.get("working"))
    if kind == "Misbehaved":  # a bug in the environment, which is worth bearing only if it is rare
        worked, siblings_work = worked and life_s > 3 * SHORT_LIFE_S, False
    elif kind not in (None, "crash", "Replaced"):  # an error that mqrl has explained
        raise child.failure("")
    history.has_worked |= siblings_work
    if (delay_s := history.delay_s(status, life_s, worked=worked, copies=copies)) is not None:
        return delay_s
    # A simulator may have only so many licences, which is no reason to end the copies that have one.
    if siblings_work and optional:
        return LONGEST_DELAY_S
    raise child.failure(f"The {child.role} keeps failing, and is not started again.")


class ReaperLink:
    def __init__(self, family: str) -> None:
        self.server_lock: Path | None = None  # of an embedded server that the children need to save
        self._family = family
        self._process: subprocess.Popen[bytes] | None = None

    def tell(self, children: list[int]) -> None:
        """Their pids. It starts a reaper if there is none, or if that has been killed."""
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                python_command("mqrl.fleet.reaper", self._family), bufsize=0, env=child_environment(),
                stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                start_new_session=True,
            )  # fmt: skip
        note = {"children": children, "server_lock": self.server_lock and str(self.server_lock)}
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(note).encode() + b"\n")

    def dismiss(self) -> None:
        if self._process:
            with contextlib.suppress(OSError):
                self._process.communicate(b'{"done": true}\n')


def brand(pid: int, mark: str) -> None:
    """A second mark, for simulators that get both a session and an environment of their own.

    Linux ignores the limit on file locks, but hands it down through every fork and exec.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, psutil.RLIMIT_LOCKS, (int(mark.replace(".", ""), 16),) * 2)


def relatives(mark: str) -> list[psutil.Process]:
    """The living whose mark starts with `mark`. It survives `setsid` and the death of a parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and _is_marked(process, mark):
                found.append(process)
    return found


def kill_group(pid: int) -> None:
    """A child leads a process group, which also holds descendants that cleared their environment."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_family(mark: str) -> None:
    for _ in range(50):  # again, for any that forked meanwhile
        if not (processes := relatives(mark)):
            return
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _is_marked(process: psutil.Process, mark: str) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            limit = resource.prlimit(process.pid, psutil.RLIMIT_LOCKS)[1]
            if f"{limit:0{FAMILY_DIGITS + WORKER_DIGITS}x}".startswith(mark.replace(".", "")):
                return process.status() != psutil.STATUS_ZOMBIE
    return process.environ().get(TAG_VARIABLE, "").startswith(mark)
