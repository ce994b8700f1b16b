"""A supervisor's processes: talking to a child, restarting it, and killing all it started."""

import contextlib
import contextvars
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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from mqrl.config.objects import pickles_for
from mqrl.errors import BadInput, MqrlError, cause_of_exit
from mqrl.fleet.spawn import (
    SUPERVISOR_DIGITS,
    TAG_VARIABLE,
    WORKER_DIGITS,
    Spawned,
    child_environment,
    python_command,
)

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 8192
SENT_AT_ONCE_BYTES = 4096  # this much fits in any socket's buffer

_WATCHDOG_TIMEOUT = re.compile(r"Timeout \(.*\d:\d\d:\d\d[.\d]*\)!$")  # as faulthandler words it
_LEVEL = re.compile(r"\x1e([1-5]0)(?: |$)")  # as `child` marks the lines of its log

SHORT_LIFE_S = 20.0
LONGEST_DELAY_S = 30.0

_KILLED = (-signal.SIGKILL, -signal.SIGTERM)


class Child:
    """One child process: sends its request, gathers its reports, and relays its output to the log."""

    def __init__(self, spawned: Spawned) -> None:
        self.role, self.worker = spawned.role, spawned.worker
        self._tag, self._socket, self._process = spawned.tag, spawned.socket, spawned.process
        self.started_at = time.monotonic()
        self.has_request = False
        self.report: dict[str, Any] = {}  # `working`, `outcome`, `result`, or `error` and its `kind`
        self._unfinished = {"socket": b"", "output": b""}
        assert self._process.stdout
        self.pid = self._process.pid
        tag_by_rlimit(self.pid, self._tag)
        self.streams = {self._socket.fileno(): "socket", self._process.stdout.fileno(): "output"}

    @property
    def status(self) -> int | None:
        """Its exit status, or None while it lives."""
        return self._process.poll()

    @property
    def is_running(self) -> bool:
        """Whether it is neither dead nor stopped by a signal."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        return False

    @property
    def cause_of_death(self) -> str:
        """A sentence that says why it ended."""
        if "error" in self.report:
            return str(self.report["error"])
        status = self._process.returncode
        if self.report.get("timed_out"):
            return "Its environment made no progress for collector.step_timeout_s. See the stack above."
        return cause_of_exit(status)

    def failure(self, headline: str) -> MqrlError:
        """Returns its death as an error to raise in this process. A user's mistake gets no headline."""
        if self.report.get("kind") == "BadInput":
            return BadInput(self.cause_of_death)
        return MqrlError(f"{headline}\n{self.cause_of_death}".strip())

    def send_request(self, request: dict[str, Any]) -> None:
        """Sends the request, with a pickle of each Python object that it names."""
        request = {**request, "pickles": pickles_for(request)}
        self.has_request = True
        folders = [folder for folder in sys.path if isinstance(folder, str)]  # imports skip the rest too
        line = json.dumps({**request, "worker": self.worker, "sys_path": folders}).encode() + b"\n"
        if len(line) > SENT_AT_ONCE_BYTES:  # the child reads nothing until its imports are done
            threading.Thread(target=self._send, args=(line,), name="request", daemon=True).start()
        else:
            self._send(line)

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def receive(self, descriptor: int) -> bool:
        """Reads what is waiting on one of `streams`. Returns False at the end of that stream."""
        stream = self.streams[descriptor]
        try:
            data = os.read(descriptor, 65536)
        except OSError:
            data = b""
        *lines, rest = (self._unfinished[stream] + data).split(b"\n")
        if stream == "output" and rest and (not data or len(rest) > MAX_LINE_BYTES):
            lines, rest = [*lines, rest], b""
        self._unfinished[stream] = rest
        for line in lines:
            if stream == "socket":
                self.report |= json.loads(line)
            elif text := line.decode(errors="replace").rstrip():
                self._relay(text)
        if not data:
            del self.streams[descriptor]
        return bool(data)

    def reap(self) -> None:
        """Kills it and all that it started, and reads what is left of its output."""
        kill_group(self.pid)
        self._process.wait()
        kill_tagged(self._tag)
        for descriptor in list(self.streams):
            os.set_blocking(descriptor, False)
            while self.receive(descriptor):
                pass
        assert self._process.stdout
        self._process.stdout.close()
        self._socket.close()

    def _send(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # a death shows soon enough
            self._socket.sendall(line)

    def _relay(self, text: str) -> None:
        """Logs a line of its output: a log record at its own level, and printed text as information."""
        if _WATCHDOG_TIMEOUT.search(text):
            self.report["timed_out"] = True
        printed, level, logged = (*_LEVEL.split(text, maxsplit=1), "20", "")[:3]
        for number, line in ((logging.INFO, printed), (int(level), logged)):
            if line:
                fields = {"role": self.role, "worker": self.worker, "message": line}
                log.log(number, "%s %s: %s", self.role, self.worker, line, extra={"fields": fields})


@dataclass
class Restarts:
    """One role's history of failures under one supervisor, which decides when it starts again."""

    has_worked: bool = False
    failures: int = 0  # failures in a row, with no useful work in between
    kills: int = 0  # deaths in a row by a signal from outside
    short_lives: int = 0

    def delay_s(self, status: int, life_s: float, *, worked: bool, copies: int = 1) -> float | None:
        """Counts one exit, and returns the pause before the next start, or None to give the role up."""
        self.has_worked |= worked
        self.short_lives = self.short_lives + 1 if life_s < SHORT_LIFE_S else 0
        # A late kill is forgiven only if the role has worked: it may run out of memory on each first batch.
        if worked or (self.has_worked and status in _KILLED and life_s >= SHORT_LIFE_S):
            self.failures = self.kills = 0
        elif status in _KILLED:
            self.kills += 1
        else:
            self.failures += 1
        # A role that has worked before gets minutes, in which a licence server or a disk may come back.
        if self.failures >= (12 if self.has_worked else 3) * copies or self.kills >= 20 * copies:
            return None
        longest_s = LONGEST_DELAY_S if self.failures else 1.0 if status in _KILLED else 5.0
        return min(0.1 * 2 ** min(self.short_lives // copies, 10), longest_s) * random.uniform(0.5, 1.0)


def delay_after(
    child: Child, history: Restarts, copies: int, *, siblings_work: bool, optional: bool
) -> float:
    """Returns the pause before a failed child's role starts again, or raises if no restart would help.

    An `optional` role may go on with fewer copies than were asked for.
    """
    status, kind = child.status, child.report.get("kind")
    assert status is not None
    life_s, worked = time.monotonic() - child.started_at, bool(child.report.get("working"))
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
    """The supervisor's pipe to its reaper, which ends what is left if the supervisor is killed."""

    def __init__(self, supervisor_tag: str) -> None:
        self.server_lock: Path | None = None  # keeps up the embedded server, which the children need to save
        self._tag = supervisor_tag
        self._process: subprocess.Popen[bytes] | None = None

    def update(self, children: list[int]) -> None:
        """Sends the children's pids. It first starts a reaper if there is none, or if that was killed."""
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                python_command("mqrl.fleet.reaper", self._tag), bufsize=0, env=child_environment(),
                stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                start_new_session=True,
            )  # fmt: skip
        note = {"children": children, "server_lock": self.server_lock and str(self.server_lock)}
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(note).encode() + b"\n")

    def dismiss(self) -> None:
        """Tells the reaper that the supervisor has cleaned up itself, and waits for it to exit."""
        if self._process:
            with contextlib.suppress(OSError):
                self._process.communicate(b'{"done": true}\n')


def logging_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Returns a daemon thread whose output goes where the caller's does: to its run's log, or to its cell."""
    return threading.Thread(target=contextvars.copy_context().run, args=(work,), name=name, daemon=True)


def tag_by_rlimit(pid: int, tag: str) -> None:
    """Tags a process a second way, for simulators that get both a session and an environment of their own.

    Linux ignores the limit on file locks, but hands it down through every fork and exec.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, psutil.RLIMIT_LOCKS, (int(tag.replace(".", ""), 16),) * 2)


def tagged_processes(tag: str) -> list[psutil.Process]:
    """Returns the living processes whose tag starts with `tag`.

    A tag survives `setsid` and the death of a parent.
    """
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and _is_tagged(process, tag):
                found.append(process)
    return found


def kill_group(pid: int) -> None:
    """Kills a child's process group, which also holds descendants that cleared their environment."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_tagged(tag: str) -> None:
    """Kills every process whose tag starts with `tag`."""
    for _ in range(50):  # again, for any that forked meanwhile
        if not (processes := tagged_processes(tag)):
            return
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _is_tagged(process: psutil.Process, tag: str) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            limit = resource.prlimit(process.pid, psutil.RLIMIT_LOCKS)[1]
            if f"{limit:0{SUPERVISOR_DIGITS + WORKER_DIGITS}x}".startswith(tag.replace(".", "")):
                return process.status() != psutil.STATUS_ZOMBIE
    return process.environ().get(TAG_VARIABLE, "").startswith(tag)
