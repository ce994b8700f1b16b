"""File locks in a run's folder. The kernel releases them however their holder ends."""

import fcntl
import os
from pathlib import Path

USERS = "redis.users.lock"  # shared by all who need the embedded server
STARTING = "redis.start.lock"


def lock(file: Path, mode: int) -> int:
    """Closing the returned descriptor unlocks."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def hold_server(folder: Path) -> int:
    return lock(folder / USERS, fcntl.LOCK_SH)
