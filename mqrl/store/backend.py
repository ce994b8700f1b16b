"""What every store back end promises, and which keys it takes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from mqrl.errors import BadInput, MqrlError

# Marks an object that is still being written. Reserved on every back end, so that runs can move.
PARTIAL_PREFIX = ".partial-"

_MAX_NAME_BYTES = 255


class Missing(MqrlError):
    """The store answered, and has no object under that key."""


class Store(Protocol):
    """Bytes under slash-separated keys. Thread-safe.

    Every I/O failure is raised as `Unavailable` after little or no retrying: how long to keep trying
    is the caller's choice, and `Refused` marks those that waiting will not end. A key that could leave
    the store's root is `BadInput`.
    """

    @property
    def url(self) -> str:
        """The normalised address, which `open_store` turns back into this store."""

    @property
    def path(self) -> Path | None:
        """The directory, or None on S3."""

    def put(self, key: str, data: bytes | memoryview) -> None:
        """Write or overwrite an object durably. Readers see all of it or none of it."""

    def get(self, key: str) -> bytes:
        """The object's bytes, or `Missing`."""

    def keys(self, prefix: str) -> list[str]:
        """The full keys at any depth under a folder such as "run/versions/", sorted."""

    def folders(self) -> list[str]:
        """The names of the top-level folders, sorted."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove those of the objects that exist."""

    def check(self) -> None:
        """Within a few seconds, raise if the store cannot be used. Leaves nothing behind."""


def is_key(key: str) -> bool:
    return key.isprintable() and "\\" not in key and all(_is_name(name) for name in key.split("/"))


def checked_key(key: str) -> str:
    if not is_key(key):
        raise BadInput(f"{key!r} is not a store key. Use plain names joined by single slashes.")
    return key


def checked_folder(prefix: str) -> str:
    """The prefix with its closing slash, so that "run" never matches "run2"; empty for the root."""
    return checked_key(prefix.removesuffix("/")) + "/" if prefix else ""


def _is_name(name: str) -> bool:
    return (
        name not in ("", ".", "..")
        and not name.startswith(PARTIAL_PREFIX)
        and len(name.encode()) <= _MAX_NAME_BYTES
    )
