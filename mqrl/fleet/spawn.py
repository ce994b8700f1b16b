"""Starts a child process. A command's first child waits for this module, so it imports little.

Spawns a command's first child before the command's own imports, so that the two import side by side.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TAG_VARIABLE = "MQRL_FAMILY"  # its value is SUPERVISOR.WORKER, in hexadecimal
WORKER_DIGITS = 8
FAMILY_DIGITS = 7  # together they fit a resource limit

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def new_family() -> str:
    # Its first digit is never 0, so that no limit that a person would set looks like a mark.
    least = 16 ** (FAMILY_DIGITS - 1)
    return f"{least + int.from_bytes(os.urandom(8)) % (15 * least):x}"


def new_worker() -> str:
    return os.urandom(WORKER_DIGITS // 2).hex()


def python_command(module: str, *args: str) -> list[str]:
    # -P: a file called redis.py in the user's folder must not stand in for the library.
    return [sys.executable, "-P", "-u", "-m", module, *args]


def child_environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "MQRL_REDIS"}
    home = str(Path(__file__).parents[2])
    if Path(home).name not in ("site-packages", "dist-packages"):  # run from a checkout
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), home]))
    return environment


class Spawned:
    """It starts importing at once, and does nothing more until orders come over `line`."""

    def __init__(self, role: str, family: str) -> None:
        self.role, self.worker = role, new_worker()
        self.mark = f"{family}.{self.worker}"
        self.line, theirs = socket.socketpair()
        # One compute thread each: a library's pool is sized by the host's cores, whatever the quota is.
        environment = {
            **child_environment(),
            **dict.fromkeys(_THREAD_VARIABLES, "1"),
            TAG_VARIABLE: self.mark,
        }
        with theirs:
            # A group of its own, so that Ctrl-C reaches only the supervisor.
            self.process = subprocess.Popen(
                python_command("mqrl.fleet.child", role),
                stdin=theirs.fileno(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                env=environment, process_group=0,
            )  # fmt: skip


_waiting: list[tuple[str, Spawned]] = []


@contextlib.contextmanager
def early_child(role: str) -> Iterator[None]:
    """The child does nothing but import, and is ended if no supervisor comes to adopt it."""
    if TAG_VARIABLE not in os.environ:  # the supervisor refuses to run inside a worker
        _waiting.append((family := new_family(), Spawned(role, family)))
    # Importing NumPy would start a thread a core, and they spin. A supervisor multiplies no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        yield
    finally:
        while _waiting:
            with _waiting.pop()[1].process as process:
                process.kill()


def adopt() -> tuple[str, list[Spawned]]:
    """A new supervisor's family, and the children that it has already."""
    if not _waiting:
        return new_family(), []
    family, child = _waiting.pop()
    return family, [child]
