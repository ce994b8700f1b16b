"""Connects to a Redis whose address and password are in a file, as that of `--redis shared` is.

The file is read for each new connection. So when the server comes back on another host, its clients follow,
and to them it is a Redis that has restarted empty.
"""

import json
import socket
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import redis

from mqrl.errors import require_format

FORMAT = 1


def read_shared_address(file: Path) -> dict[str, Any] | None:
    """Returns the fields of an address file, or None if there is none that this user can read."""
    try:
        address = json.loads(file.read_bytes())
        require_format(address["format"], FORMAT, str(file))
        return {key: address[key] for key in ("host", "port", "password", "folder", "inode")}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def through_file(url: str, options: dict[str, Any]) -> redis.Redis:
    """Opens a client of the server that the file at a `file:///PATH` URL names."""
    file = Path(unquote(urlsplit(url).path, errors="surrogateescape"))

    class Following(redis.Connection):
        def _connect(self) -> socket.socket:
            if not (address := read_shared_address(file)):
                raise redis.ConnectionError("no learner of this user's is serving it now")
            self.host, self.port, self.password = address["host"], address["port"], address["password"]
            connected: socket.socket = super()._connect()
            return connected

    return redis.Redis.from_pool(redis.ConnectionPool(connection_class=Following, **options))
