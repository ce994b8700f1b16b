"""Finds and ends the processes that a supervisor started, however deep, by a mark in their environment."""

import contextlib
import os
import signal
import time

import psutil

MARK = "MQRL_FAMILY"  # its value is SUPERVISOR.WORKER


def relatives(mark: str) -> list[psutil.Process]:
    """Those whose mark starts with `mark`. It survives `setsid` and the death of a parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(MARK, "").startswith(mark):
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
