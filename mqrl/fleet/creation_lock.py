"""Lets one command at a time record a new run."""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Callable, Iterator

from mqrl.errors import Unavailable
from mqrl.fleet.embedded_lock import lock
from mqrl.run.retry import jitter
from mqrl.store.layout import RunStore

ABANDONED_AFTER_S = 30.0  # a claim that a rival has watched for this long has lost its owner
RETRY_S = 0.4


@contextlib.contextmanager
def creation_lock(objects: RunStore, pause: Callable[[float], None]) -> Iterator[None]:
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
    """Each writes its claim and then lists all, so at least one of two rivals sees the other."""
    store, folder = objects.store, f"{objects.run}/claims/"
    first_seen: dict[str, float] = {}
    while True:
        store.put(mine := folder + secrets.token_hex(8), b"")
        if not (rivals := [key for key in store.keys(folder) if key != mine]):
            return mine
        now = time.monotonic()
        abandoned = [key for key in rivals if now - first_seen.setdefault(key, now) > ABANDONED_AFTER_S]
        store.delete([mine, *abandoned])
        pause(RETRY_S * jitter())
