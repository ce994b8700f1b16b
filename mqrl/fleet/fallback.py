"""Serves fakeredis on a Unix socket, for a machine that has no real server."""

import itertools
import select
import socket
import sys
from typing import Any

from fakeredis import TcpFakeServer


class _Server(TcpFakeServer):
    address_family = socket.AF_UNIX
    request_queue_size = 128
    _numbers = itertools.count()

    def get_request(self) -> tuple[Any, Any]:
        # fakeredis tells clients apart by their address, and those of a Unix socket have none.
        connection, _ = self.socket.accept()
        return _Connection(fileno=connection.detach()), ("local", next(self._numbers))


class _Connection(socket.socket):
    """fakeredis makes its sockets non-blocking, and then fails on any reply larger than their buffer."""

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            select.select([], [self], [])
            rest = rest[self.send(rest, flags) :]


if __name__ == "__main__":
    _Server(sys.argv[1]).serve_forever()  # type: ignore[arg-type]
