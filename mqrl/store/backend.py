"""What every store back end promises, and which keys it takes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from mqrl.errors import BadInput

# Marks an object that is still being written. Reserved on every back end, so that runs can move.
PARTIAL_PREFIX = ".partial-"

_MAX_NAME_BYTES = 255


class Store(Protocol):
    """Keeps bytes under slash-separated keys. It is thread-safe.

    Every I/O failure is raised as `Unavailable` after little or no retrying: how long to keep trying is the
    caller's choice, and `Refused` marks those that waiting will not end. A key that could leave the store's
    root is `BadInput`.
    """

    @property
    def url(self) -> str:
        """The normalised address, which `open_store` turns back into this store."""

    @property
    def path(self) -> Path | None:
        """The directory, or None on S3."""

    def put(self, key: str, data: bytes | memoryview) -> None:
        """Writes or overwrites an object durably. Readers see all of it or none of it."""

    def get(self, key: str) -> bytes:
        """Returns the object's bytes, or raises `Missing`."""

    def keys(self, prefix: str) -> list[str]:
        """Returns the full keys at any depth under a folder such as "run/versions/", sorted."""

    def folders(self) -> list[str]:
        """Returns the names of the top-level folders, sorted."""

    def delete(self, keys: Iterable[str]) -> None:
        """Removes those of the objects that exist."""

    def check(self) -> None:
        """Raises within a few seconds if the store cannot be used. It leaves nothing behind."""


def is_key(key: str) -> bool:
    return key.isprintable() and "\\" not in key and all(_is_name(name) for name in key.split("/"))


def checked_key(key: str) -> str:
    if not is_key(key):
        raise BadInput(f"{key!r} is not a store key. Use plain names joined by single slashes.")
    return key


def checked_folder(prefix: str) -> str:
    """Returns the prefix with its closing slash, so that "run" never matches "run2". The root's is empty."""
    return checked_key(prefix.removesuffix("/")) + "/" if prefix else ""


def _is_name(name: str) -> bool:
    return (
        name not in ("", ".", "..")
        and not name.startswith(PARTIAL_PREFIX)
        and len(name.encode()) <= _MAX_NAME_BYTES
    )
