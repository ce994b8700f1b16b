"""Runs one process tree, and measures it from outside."""

import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

# Reading PSS walks page tables, so frequent samples would slow the run that is being timed.
MEMORY_PERIOD_S = 2.0
STOP_GRACE_S = 15.0


class BenchmarkError(Exception):
    """A failure that its message explains, shown without a traceback."""


@dataclass(frozen=True)
class Finished:
    report: dict[str, Any]
    wall_s: float


class Tree:
    """A command that has been started, with all that it starts."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None, output: Path) -> None:
        self.peak_pss_mb: float | None = None
        self._command, self._output, self._sample_at = command, output, math.inf
        # Files, unlike pipes, cannot fill up and stall the run.
        with (output / "out").open("w") as out, (output / "err").open("w") as err:
            self._started = time.perf_counter()
            self.process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env, start_new_session=True
            )

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def printed(self) -> dict[str, Any] | None:
        """Its standard output, once that is one JSON document."""
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads((self._output / "out").read_text())
        return None

    def watch_memory(self) -> None:
        """From now on, `wait_for` keeps `peak_pss_mb`."""
        self._sample_at = 0.0

    def wait_for(self, find: Callable[[], T | None], what: str, timeout_s: float, poll_s: float = 0.05) -> T:
        deadline = self.seconds + timeout_s
        while True:
            status = self.process.poll()  # first, so that its last words are still found
            if found := find():
                return found
            if status is not None:
                raise self.failure(f"ended with status {status} before {what}")
            if self.seconds > deadline:
                raise self.failure(f"went {timeout_s:.0f} s without {what}")
            if self.seconds >= self._sample_at:
                self._sample_at = self.seconds + MEMORY_PERIOD_S
                self.peak_pss_mb = max(self.peak_pss_mb or 0.0, summed_pss_mb(self.process))
            time.sleep(poll_s)

    def let_run(self, seconds: float) -> None:
        until = self.seconds + seconds
        self.wait_for(lambda: self.seconds >= until, "the end of the measurement", math.inf)

    def failure(self, problem: str) -> BenchmarkError:
        last_words = (self._output / "err").read_text(errors="replace")[-3000:]
        return BenchmarkError(f"`{shlex.join(self._command)}` {problem}:\n{last_words}")


@contextlib.contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str] | None = None, *, grace_s: float = STOP_GRACE_S
) -> Iterator[Tree]:
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as output:
        tree = Tree(command, env, Path(output))
        try:
            yield tree
        finally:
            stop_tree(tree.process, grace_s)


def run_tree(
    command: Sequence[str],
    *,
    timeout_s: float,
    ok_statuses: Collection[int] = (0,),
    env: Mapping[str, str] | None = None,
) -> Finished:
    """Run a command whose standard output is one JSON document."""
    with running(command, env) as tree:
        tree.wait_for(lambda: tree.process.poll() is not None, "ending", timeout_s, poll_s=0.02)
        wall_s = tree.seconds
        if tree.process.returncode not in ok_statuses:
            raise tree.failure(f"ended with status {tree.process.returncode}")
        if (report := tree.printed()) is None:
            raise tree.failure("did not print one JSON document")
        return Finished(report, wall_s)


def exit_status(work: Callable[[], int], *explained: type[Exception]) -> int:
    """Runs a benchmark's main part, and shows a failure without a traceback."""
    # A run has a session of its own, so it would outlive a benchmark that died without unwinding.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        return work()
    except (BenchmarkError, OSError, *explained) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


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


def stop_tree(root: psutil.Process, grace_s: float = STOP_GRACE_S) -> None:
    """Leave nothing of this tree to compete with the next run."""
    tree = _tree(root)
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        root.terminate()
        root.wait(grace_s)
    for process in tree:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    # Children orphaned by a crash are no longer in the tree, but are still in its process group.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(root.pid, signal.SIGKILL)
    with contextlib.suppress(psutil.TimeoutExpired):
        root.wait(STOP_GRACE_S)
