"""Answers for a gateway that cannot act yet, so that its clients do not take it for dead."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import msgpack

from mqrl.gateway.desk import HOLD_S
from mqrl.gateway.protocol import peek_seq, refused
from mqrl.gateway.refusal import busy
from mqrl.gateway.sockets import Route, Router

READ_S = 0.1  # of each round at most, however much is sent


@contextlib.contextmanager
def putting_off(router: Router, reason: Callable[[], str]) -> Iterator[None]:
    """Meanwhile the socket belongs to a thread. `reason` says what the gateway is doing."""
    done = threading.Event()

    def serve() -> None:
        while not done.wait(HOLD_S):
            owed: dict[Route, int | None] = {}  # read first, since a client that is told asks again at once
            until = time.monotonic() + READ_S
            while time.monotonic() < until and (received := router.receive()):
                owed[received[0]] = peek_seq(received[1])
            for route, seq in owed.items():
                router.send(route, msgpack.packb(refused(seq, busy(reason()))))

    thread = threading.Thread(target=serve, name="lobby", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
