"""Spawns a command's first child before the command's own imports, so that the two import side by side."""

import contextlib
import os
from collections.abc import Iterator

from mqrl.fleet.family import MARK, new_family
from mqrl.fleet.process import Child

_waiting: list[tuple[str, Child]] = []


@contextlib.contextmanager
def head_start(role: str) -> Iterator[None]:
    """The child does nothing but import, and is ended if no supervisor comes to adopt it."""
    if MARK not in os.environ:  # the supervisor refuses to run inside a worker
        _waiting.append((family := new_family(), Child(role, family)))
    try:
        yield
    finally:
        while _waiting:
            _waiting.pop()[1].bury()


def adopt() -> tuple[str, list[Child]]:
    """A new supervisor's family, and the children that it has already."""
    if not _waiting:
        return new_family(), []
    family, child = _waiting.pop()
    return family, [child]
