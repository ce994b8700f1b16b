"""A store in a directory, local or mounted, with a file for each object."""

import errno
import os
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mqrl.errors import BadInput, Missing, Refused, Unavailable
from mqrl.store.backend import PARTIAL_PREFIX, checked_folder, checked_key, is_key

# A partial file untouched for this long has lost its writer. One that was only frozen fails and retries.
ABANDONED_AFTER_S = 600.0

_PUT_ATTEMPTS = 10
_ABSENT = (FileNotFoundError, NotADirectoryError)
_FIXES = {
    errno.ENOSPC: "Free some space on that disk",
    errno.EDQUOT: "Free some space or raise the quota",
    errno.EACCES: "Give this user access to it, or choose another store",
    errno.EPERM: "Give this user access to it, or choose another store",
    errno.EROFS: "Mount it writable, or choose another store",
    errno.EFBIG: "Raise the limit on a file's size, or choose a store on another file system",
    errno.ENAMETOOLONG: "Choose a store with a shorter path, or on a file system that takes longer names",
}
# The others are waited out, since ending a run would also end its private Redis and the queue in it.
_PERMANENT = (errno.EFBIG, errno.ENAMETOOLONG)


class DirectoryStore:
    """Writes each object to a partial file, syncs it, and then renames it into place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = str(path)
        self._next_sweep_s = 0.0

    def put(self, key: str, data: bytes | memoryview) -> None:
        file = self.path / checked_key(key)
        with self._failing_to(f"write {key} to"):
            for attempts_left in reversed(range(_PUT_ATTEMPTS)):
                try:
                    _make_folder(file.parent)
                    _replace(file, data)
                    break
                except FileNotFoundError:
                    # A delete elsewhere may prune the folder between its making and its first file.
                    if not attempts_left:
                        raise
        self._sweep_if_due(key.partition("/")[0])

    def get(self, key: str) -> bytes:
        file = self.path / checked_key(key)
        with self._failing_to(f"read {key} from"):
            try:
                return file.read_bytes()
            except (*_ABSENT, IsADirectoryError):
                raise Missing(f"The store {self.url} has no {key}.") from None

    def keys(self, prefix: str) -> list[str]:
        folder = checked_folder(prefix)
        with self._failing_to("list"):
            return sorted(self._walk(folder))

    def folders(self) -> list[str]:
        with self._failing_to("list"):
            return sorted(
                entry.name for entry in _entries(self.path) if entry.is_dir() and is_key(entry.name)
            )

    def delete(self, keys: Iterable[str]) -> None:
        for key in [checked_key(key) for key in keys]:
            file = self.path / key
            with self._failing_to(f"delete {key} from"), suppress(*_ABSENT):
                if not file.is_dir():
                    file.unlink()
            # As on S3, a folder goes with its last object. rmdir refuses one that still holds any.
            with suppress(OSError):
                for folder in Path(key).parents[:-1]:
                    (self.path / folder).rmdir()

    def check(self) -> None:
        with self._failing_to("write to"):
            nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
            if nearest.exists() and not nearest.is_dir():
                raise BadInput(f"The store {self.url} must be a directory, but {nearest} is a file.")
            with tempfile.TemporaryFile(dir=nearest, prefix=PARTIAL_PREFIX, buffering=0) as probe:
                probe.write(b"\0")

    def _walk(self, folder: str) -> Iterator[str]:
        """Yields the keys under a folder, and removes the abandoned partial files that it passes."""
        for entry in _entries(self.path / folder):
            if entry.name.startswith(PARTIAL_PREFIX):
                with suppress(OSError):
                    if time.time() - entry.stat().st_mtime > ABANDONED_AFTER_S:
                        Path(entry).unlink()
            elif not is_key(entry.name):
                continue
            elif entry.is_dir():
                yield from self._walk(f"{folder}{entry.name}/")
            elif entry.is_file():
                yield folder + entry.name

    def _sweep_if_due(self, top_folder: str) -> None:
        """Lists a whole run now and then, to remove partial files from folders that nobody else lists."""
        if time.monotonic() >= self._next_sweep_s:
            self._next_sweep_s = time.monotonic() + ABANDONED_AFTER_S
            with suppress(Unavailable):
                self.keys(top_folder)

    @contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        """Turns an OSError into an error that names the action, the cause and the fix."""
        try:
            yield
        except OSError as error:
            fix = _FIXES.get(
                error.errno or 0, "Check that the path is a directory on a mounted, working disk"
            )
            cause = error.strerror or str(error)
            kind = Refused if error.errno in _PERMANENT else Unavailable
            raise kind(f"Cannot {action} the store {self.url}: {cause}. {fix}.") from error


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except _ABSENT:
        return []


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        with suppress(FileExistsError):
            folder.mkdir()
        _sync_folder(folder.parent)


def _replace(file: Path, data: bytes | memoryview) -> None:
    """Writes a file durably, so that a reader sees either its old bytes or all of its new ones."""
    partial = file.with_name(PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        with partial.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    _sync_folder(file.parent)


def _sync_folder(folder: Path) -> None:
    """Flushes a folder to disk, without which a new name in it might not survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
