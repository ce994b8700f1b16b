"""A folder of CURVE keys, each a line of 40 characters in Z85.

| file | holds | needed by |
|---|---|---|
| `gateway.secret` | the gateway's secret key | every gateway |
| `NAME.allowed` | a client's public key | every gateway; without it that client is shut out |
| `NAME.key` | the gateway's public key, then the client's public and secret keys | that client alone |
"""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import zmq

from mqrl.errors import BadInput

SECRET = "gateway.secret"

_KEY = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def make_keys(folder: Path, clients: Sequence[str]) -> list[Path]:
    """Adds clients to a folder, new or not, and returns their files. No key is ever replaced."""
    for n, name in enumerate(clients):
        if not _NAME.fullmatch(name):
            raise BadInput(f"{name[:80]!r} cannot name a client. Use up to 64 letters, digits and . _ -")
        if name in clients[:n] or any(
            os.path.lexists(folder / f"{name}.{end}") for end in ("allowed", "key")
        ):
            raise BadInput(f"{name!r} has keys in {folder} already. Pick another name, or delete its files.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            _write(folder / SECRET, zmq.curve_keypair()[1])
        gateway = zmq.curve_public(gateway_secret(folder))
        for name in clients:
            public, secret = zmq.curve_keypair()
            _write(folder / f"{name}.key", gateway, public, secret)
            _write(folder / f"{name}.allowed", public)
    except OSError as error:
        raise BadInput(f"Cannot write keys in {folder}: {error.strerror}. Choose another folder.") from None
    return [folder / f"{name}.key" for name in clients]


def gateway_secret(folder: Path) -> bytes:
    """Returns the gateway's secret key from the folder, or raises BadInput."""
    try:
        key = _read(folder / SECRET)
    except OSError as error:
        raise BadInput(f"Cannot read {folder / SECRET}: {error.strerror}. `mqrl keys` makes it.") from None
    with contextlib.suppress(zmq.ZMQError):
        if _KEY.fullmatch(key) and zmq.curve_public(key):
            return key
    raise BadInput(
        f"{folder / SECRET} holds no CURVE key. Restore it, or make a new folder with `mqrl keys`."
    )


def is_allowed(folder: Path, public: bytes) -> bool:
    """Whether the folder admits this key. It is read each time, so clients can change without a restart."""
    for file in folder.glob("*.allowed"):
        with contextlib.suppress(OSError):
            if _read(file) == public:
                return True
    return False


def _read(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(100).strip()


def _write(file: Path, *keys: bytes) -> None:
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(b"".join(key + b"\n" for key in keys))
