"""Where a run is: its name, its store, and its Redis or embedded server.

`mqrl status` needs this module, so it imports little.
"""

import json
import os
import re
import socket
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mqrl.broker.connection import Broker
from mqrl.broker.shared import read_shared_address
from mqrl.errors import BadInput, MqrlError, require_format
from mqrl.run.catalog import chosen_run, chosen_store
from mqrl.run.reports.status import Recorded
from mqrl.store import Store
from mqrl.store.layout import RunStore

READ_TIMEOUT_S = 3.0

ADDRESS = "redis.json"
SHARED_ADDRESS = "redis.shared.json"
FORMAT = 1

_RELATIVE_FILE = re.compile(r"[?&]ssl_(ca_certs|ca_path|certfile|keyfile)=(?!/|%2[Ff])")


@dataclass(frozen=True)
class RunLocation:
    """The store, the run's name and the Redis URL that a command was given."""

    store: Store
    run: str | None
    redis: str | None = field(repr=False)  # None means a server that mqrl starts
    shared: str | None = None  # with `--redis shared[:LISTEN]`, the part after the colon

    @classmethod
    def of(cls, run: str | None, redis: str | None, store: str | os.PathLike[str] | None) -> "RunLocation":
        """Builds one from a command's arguments, with the MQRL_ variables for those that are missing."""
        url = redis or os.environ.get("MQRL_REDIS") or ""
        if shared := re.fullmatch(r"shared(?::(.*))?", url.strip(), re.IGNORECASE):
            return cls(chosen_store(store), chosen_run(run), None, shared[1] or "")
        # A role may work in another folder than the command, as it does with shipped code.
        url = _RELATIVE_FILE.sub(lambda option: f"{option[0]}{quote(str(Path.cwd()))}/", url)
        return cls(chosen_store(store), chosen_run(run), url or None)

    def check(self, role: str) -> None:
        """Raises unless the store and the Redis would let this role work."""
        if self.redis:
            self.check_redis(role)
        elif self.store.path is None and self.shared is not None:
            raise BadInput(f"--redis shared needs a directory that all hosts share, not {self.store.url}.")
        elif self.store.path is None:
            raise BadInput(
                f"Roles on {self.store.url} need a Redis that they all reach. Give --redis or MQRL_REDIS."
            )
        self.store.check()

    def check_redis(self, role: str) -> None:
        """Tries the Redis. An ACL names the run, so a user's rights are tried only if the run has a name."""
        assert self.redis
        rights = role if self.run else None
        with closing(Broker(self.redis, self.run or "check", "check", READ_TIMEOUT_S, rights)) as broker:
            broker.check()

    def live_broker(self, objects: RunStore, record: Recorded) -> Broker | None:
        """Connects to the given Redis or to a running server of mqrl's own, if any. It starts no server."""
        folder = self.store.path and self.store.path / objects.run
        url = self.redis or (folder and (running_shared_url(folder) or running_url(folder)))
        return Broker(url, objects.run, record.id, READ_TIMEOUT_S) if url else None


def shared_url(folder: Path) -> str:
    """Returns the URL that leads to the shared server of the run in `folder`, wherever that is."""
    return (folder / SHARED_ADDRESS).as_uri()


def running_shared_url(folder: Path) -> str | None:
    """Returns that URL if the server answers. An address that came with a copy of the folder is ignored."""
    address = read_shared_address(folder / SHARED_ADDRESS)
    if not address or (address["folder"] != str(folder) and address["inode"] != folder.stat().st_ino):
        return None
    with closing(Broker(shared_url(folder), "any", "any", READ_TIMEOUT_S)) as broker:
        try:
            broker.command("PING")
        except MqrlError:
            return None
    return shared_url(folder)


def running_url(folder: Path) -> str | None:
    """Returns the URL of the embedded server of the run in `folder`, if one is running."""
    address = read_address(folder)
    path = Path(address["socket"]) if address else None
    return socket_url(path) if path and is_private(path.parent) and answers(path) else None


def read_address(folder: Path) -> dict[str, Any] | None:
    """Returns the embedded server's recorded address, or None if there is none.

    An address that came with a copy of the folder counts as none, since that server is the original's.
    """
    try:
        address = json.loads((folder / ADDRESS).read_bytes())
        require_format(address["format"], FORMAT, str(folder / ADDRESS))
        here = address["host"] == socket.gethostname()
        if here and address["folder"] != str(folder) and address["inode"] != inode_of(folder):
            return None
        return {key: address[key] for key in ("socket", "host", "pid", "started")}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def inode_of(folder: Path) -> list[int]:
    """Returns what identifies a folder even after it is renamed."""
    status = folder.stat()
    return [status.st_dev, status.st_ino]


def is_private(socket_folder: Path) -> bool:
    """Whether mqrl made this folder, and only this user can enter it."""
    try:
        status = socket_folder.lstat()
    except OSError:
        return False
    return (
        socket_folder.name.startswith("mqrl-")
        and status.st_uid == os.getuid()
        and status.st_mode & 0o777 == 0o700
    )


def answers(path: Path) -> bool:
    """Whether something listens on this Unix socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True  # it listens, and is too busy to accept
        except OSError:
            return False
    return True


def socket_url(path: Path) -> str:
    return f"unix://{quote(str(path))}"
