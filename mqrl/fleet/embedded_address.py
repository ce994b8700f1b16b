"""Finding a run's embedded server. Commands that only look need no more, so it imports little."""

import json
import os
import socket
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mqrl.errors import require_format

ADDRESS = "redis.json"
FORMAT = 1


def running_url(folder: Path) -> str | None:
    address = read_address(folder)
    path = Path(address["socket"]) if address else None
    return socket_url(path) if path and is_private(path.parent) and answers(path) else None


def read_address(folder: Path) -> dict[str, Any] | None:
    """None also for an address that came with a copy of the folder: that server is the original's."""
    try:
        address = json.loads((folder / ADDRESS).read_text())
        require_format(address["format"], FORMAT, str(folder / ADDRESS))
        here = address["host"] == socket.gethostname()
        if here and address["folder"] != str(folder) and address["inode"] != inode_of(folder):
            return None
        return {key: address[key] for key in ("socket", "host", "pid", "started")}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def inode_of(folder: Path) -> list[int]:
    status = folder.stat()
    return [status.st_dev, status.st_ino]


def is_private(home: Path) -> bool:
    try:
        status = home.lstat()
    except OSError:
        return False
    return home.name.startswith("mqrl-") and status.st_uid == os.getuid() and status.st_mode & 0o777 == 0o700


def answers(path: Path) -> bool:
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
