"""Starts child processes. A command's first child waits for this module, so it imports little.

Each child gets a tag that names it and its supervisor. All that the child starts inherits the tag, and can
later be found by it.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TAG_VARIABLE = "MQRL_FAMILY"  # holds SUPERVISOR.WORKER, both in hexadecimal
WORKER_DIGITS = 8
SUPERVISOR_DIGITS = 7  # together they fit a resource limit

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Spawned:
    """A new child process. It imports at once, and then waits for its request on `socket`."""

    def __init__(self, role: str, supervisor_tag: str) -> None:
        self.role, self.worker = role, new_worker()
        self.tag = f"{supervisor_tag}.{self.worker}"
        self.socket, theirs = socket.socketpair()
        # One compute thread each: a library's pool is sized by the host's cores, whatever the quota is.
        environment = {**child_environment(), **dict.fromkeys(_THREAD_VARIABLES, "1"), TAG_VARIABLE: self.tag}
        with theirs:
            # A group of its own, so that Ctrl-C reaches only the supervisor.
            self.process = subprocess.Popen(
                python_command("mqrl.fleet.child", role),
                stdin=theirs.fileno(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                env=environment, process_group=0,
            )  # fmt: skip


_waiting: list[tuple[str, Spawned]] = []  # each with its supervisor's tag


@contextlib.contextmanager
def early_child(role: str) -> Iterator[None]:
    """Spawns a command's first child before the command's own imports, so the two import side by side.

    The child does nothing but import, and is killed if no supervisor takes it over.
    """
    if TAG_VARIABLE not in os.environ:  # the supervisor refuses to run inside a worker
        _waiting.append((supervisor_tag := new_supervisor_tag(), Spawned(role, supervisor_tag)))
    # Importing NumPy would start a thread a core, and they spin. A supervisor multiplies no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        yield
    finally:
        while _waiting:
            child = _waiting.pop()[1]
            with child.socket, child.process:
                child.process.kill()


def take_early_children() -> tuple[str, list[Spawned]]:
    """Returns the tag for a new supervisor, and the children already spawned with that tag."""
    if not _waiting:
        return new_supervisor_tag(), []
    supervisor_tag, child = _waiting.pop()
    return supervisor_tag, [child]


def new_supervisor_tag() -> str:
    """Returns the first part of the tag that all the children of one supervisor carry."""
    # Its first digit is never 0, so that no limit that a person would set looks like a tag.
    least = 16 ** (SUPERVISOR_DIGITS - 1)
    return f"{least + int.from_bytes(os.urandom(8)) % (15 * least):x}"


def new_worker() -> str:
    """Returns a random worker id."""
    return os.urandom(WORKER_DIGITS // 2).hex()


def python_command(module: str, *args: str) -> list[str]:
    """Returns the command line that runs a module in this interpreter."""
    # -P: a file called redis.py in the user's folder must not stand in for the library.
    return [sys.executable, "-P", "-u", "-m", module, *args]


def child_environment() -> dict[str, str]:
    """Returns a child's environment variables. The Redis URL is left out, as it may hold a password."""
    environment = {name: value for name, value in os.environ.items() if name != "MQRL_REDIS"}
    root = str(Path(__file__).parents[2])
    if Path(root).name not in ("site-packages", "dist-packages"):  # run from a checkout
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), root]))
    return environment
