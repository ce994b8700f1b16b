"""Spawns a command's first child before the command's own imports, so that the two import side by side."""

import contextlib
import os
from collections.abc import Iterator

from mqrl.fleet.spawn import MARK, Spawned, new_family

_waiting: list[tuple[str, Spawned]] = []


@contextlib.contextmanager
def head_start(role: str) -> Iterator[None]:
    """The child does nothing but import, and is ended if no supervisor comes to adopt it."""
    if MARK not in os.environ:  # the supervisor refuses to run inside a worker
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
