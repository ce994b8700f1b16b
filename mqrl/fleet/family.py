"""Finds and ends the processes that a supervisor started, however deep, by marks that they inherit."""

import contextlib
import os
import resource
import signal
import sys
import time

import psutil

from mqrl.fleet.spawn import FAMILY_DIGITS, MARK, WORKER_DIGITS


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
    return process.environ().get(MARK, "").startswith(mark)
