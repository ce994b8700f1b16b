"""Runs one process tree to its end, and measures it from outside."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

# Reading PSS walks page tables, so frequent samples would slow the run that is being timed.
MEMORY_PERIOD_S = 1.0
STOP_GRACE_S = 15.0


class BenchmarkError(Exception):
    """A failure that its message explains, shown without a traceback."""


@dataclass(frozen=True)
class Finished:
    report: dict[str, Any]
    wall_s: float
    peak_pss_mb: float | None


def run_tree(
    command: Sequence[str],
    *,
    timeout_s: float,
    sample_memory: bool = False,
    ok_statuses: Collection[int] = (0,),
    env: Mapping[str, str] | None = None,
) -> Finished:
    """Run a command whose standard output is one JSON document."""
    # Files, unlike pipes, cannot fill up and stall the run.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+", errors="replace") as stderr:
        started = time.perf_counter()
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, start_new_session=True
        )
        try:
            status, peak_pss_mb = _watch(process, started + timeout_s, sample_memory)
            wall_s = time.perf_counter() - started
        finally:
            stop_tree(process)
        stdout.seek(0)
        stderr.seek(0)
        if status is None:
            problem = f"was still running after {timeout_s:.0f} s"
        elif status not in ok_statuses:
            problem = f"ended with status {status}"
        else:
            with contextlib.suppress(json.JSONDecodeError):
                return Finished(json.load(stdout), wall_s, peak_pss_mb)
            problem = "did not print one JSON document"
        raise BenchmarkError(f"`{shlex.join(command)}` {problem}:\n{stderr.read()[-3000:]}")


def _watch(process: psutil.Popen, deadline: float, sample_memory: bool) -> tuple[int | None, float | None]:
    status = None
    samples_mb = []
    while status is None and time.perf_counter() < deadline:
        try:
            status = int(process.wait(MEMORY_PERIOD_S))
        except psutil.TimeoutExpired:
            if sample_memory:
                samples_mb.append(summed_pss_mb(process))
    return status, max(samples_mb, default=None)


def summed_pss_mb(root: psutil.Process) -> float:
    total_bytes = 0
    for process in _tree(root):
        with contextlib.suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_full_info().pss
    return total_bytes / 1e6


def _tree(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def stop_tree(root: psutil.Process) -> None:
    """Leave nothing of this tree to compete with the next run."""
    tree = _tree(root)
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        root.terminate()
        root.wait(STOP_GRACE_S)
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    # Children orphaned by a crash are no longer in the tree, but are still in its process group.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(root.pid, signal.SIGKILL)
