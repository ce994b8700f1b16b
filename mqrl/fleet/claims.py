"""Gives a new run a name that no other has, and lets one command at a time record it."""

import contextlib
import fcntl
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from mqrl.errors import Unavailable
from mqrl.fleet.embedded import lock
from mqrl.run.catalog import is_sweep
from mqrl.run.retry import jitter
from mqrl.store import Store
from mqrl.store.layout import RunStore

ABANDONED_AFTER_S = 30.0  # a claim that a rival has watched for this long has lost its owner
CLAIM_RETRY_S = 0.4


@contextlib.contextmanager
def creation_lock(objects: RunStore, pause: Callable[[float], None]) -> Iterator[None]:
    """Lets one command at a time record a run: by a file lock in a directory, and by claims on S3."""
    with contextlib.ExitStack() as held:
        if root := objects.store.path:
            try:
                (root / objects.run).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise Unavailable(f"Cannot make {root / objects.run}: {error.strerror}.") from None
            with contextlib.suppress(OSError):  # some mounts have no locks
                held.callback(os.close, lock(root / objects.run / "record.lock", fcntl.LOCK_EX))
        else:
            held.callback(objects.store.delete, [_claim(objects, pause)])
        yield


def _claim(objects: RunStore, pause: Callable[[float], None]) -> str:
    """Returns the key of this command's claim, once it is the only one.

    Each command writes its claim and then lists all, so at least one of two rivals sees the other.
    """
    store, folder = objects.store, f"{objects.run}/claims/"
    first_seen: dict[str, float] = {}
    while True:
        store.put(mine := folder + secrets.token_hex(8), b"")
        if not (rivals := [key for key in store.keys(folder) if key != mine]):
            return mine
        now = time.monotonic()
        abandoned = [key for key in rivals if now - first_seen.setdefault(key, now) > ABANDONED_AFTER_S]
        store.delete([mine, *abandoned])
        pause(CLAIM_RETRY_S * jitter())


def free_name(store: Store, target: str) -> str:
    """Returns a short name for a run on `target` that no run in the store has."""
    source, _, name = target.rpartition(":")
    if source.endswith(".py"):
        name = Path(source).stem
    elif name in ("env", "parallel_env", "raw_env"):  # as all of PettingZoo's are called
        name = re.sub(r"_v\d+$", "", source.rpartition(".")[2])
    name = name.rpartition("/")[2]
    stem = re.sub(r"[^a-z0-9]+", "-", re.sub(r"-v\d+$", "", name).lower())[:40].strip("-") or "run"
    taken = set(store.folders())
    if stem in taken and is_sweep(store, stem):  # whose trials need the numbered names
        stem += "-run"
    for candidate in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))):
        if candidate not in taken and _reserve(store, candidate):
            break
    return candidate


def _reserve(store: Store, name: str) -> bool:
    """Makes the run's folder in a directory store, so that two commands at once get different names."""
    try:
        if store.path:
            (store.path / name).mkdir(parents=True)
    except FileExistsError:
        return False
    return True
