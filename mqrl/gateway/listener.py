"""The gateway's ZeroMQ socket: binding it, admitting clients, and replying before the gateway is ready."""

import contextlib
import logging
import math
import mmap
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgpack
import zmq

from mqrl.errors import BadInput
from mqrl.gateway.endpoint import Endpoint
from mqrl.gateway.keys import gateway_secret, is_allowed
from mqrl.gateway.protocol import HOLD_S, busy, peek_seq, refused

log = logging.getLogger(__name__)


Route = tuple[bytes, ...]  # the connection's id, then whatever frames a REQ socket put before the request

QUEUED_MESSAGES = 4  # of one connection, each way; TCP holds back a client that sends more
OVERSIZE_BYTES = 64 * 10**6  # a request so far over the limit is still answered; a larger ends its connection
MAX_FRAMES = 4
READ_S = 0.1  # the longest that `answering_busy` reads before it replies, however much is sent

# Plain integers, since pyzmq's enums cost more than the calls that they are for.
_NOW, _MORE_NOW, _HAS_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.RCVMORE)
_send, _get = zmq.backend.Socket.send, zmq.backend.Socket.get


class AddressTaken(BadInput):
    """Another process listens on the gateway's address."""


class Router:
    """Receives and sends whole messages, each with the route back to its client."""

    def __init__(self, socket: zmq.Socket, max_request_bytes: int) -> None:
        self.socket = socket
        self._buffer = memoryview(mmap.mmap(-1, max_request_bytes + 1))  # takes memory only as it is used

    def receive(self) -> tuple[Route, bytes] | None:
        """Returns the next message and its route, or None at once if there is none.

        A message that is too large is cut short, and one of too many frames is emptied.
        """
        socket = self.socket
        try:
            route: Route = (socket.recv(_NOW),)
        except zmq.Again:
            return None
        message = self._frame()
        while _get(socket, _HAS_MORE):
            route, message = (*route, message)[:MAX_FRAMES], self._frame()
            if len(route) == MAX_FRAMES or len(route[-1]) > 255:
                while _get(socket, _HAS_MORE):
                    self._frame()
                return route[:1], b""
        return route, message

    def send(self, route: Route, message: bytes) -> None:
        """Sends without waiting, since a ROUTER drops messages for a client that is gone or does not read."""
        for frame in route:
            _send(self.socket, frame, _MORE_NOW)
        _send(self.socket, message, _NOW)

    def _frame(self) -> bytes:
        return self._buffer[: self.socket.recv_into(self._buffer)].tobytes()


@contextlib.contextmanager
def listening(endpoint: Endpoint, max_request_bytes: int, retry_s: float = 0.0) -> Iterator[Router]:
    """Binds the endpoint and yields its router. It tries for `retry_s` if a predecessor holds the port."""
    with contextlib.ExitStack() as resources:
        context = resources.enter_context(zmq.Context())
        if endpoint.keys:
            from zmq.auth.thread import ThreadAuthenticator  # slow to import

            authenticator = ThreadAuthenticator(context)
            authenticator.start()
            resources.callback(authenticator.stop)
            authenticator.configure_curve_callback("*", _AllowList(endpoint.keys))
        socket = resources.enter_context(context.socket(zmq.ROUTER))
        socket.linger, socket.backlog, socket.ipv6 = 200, 1024, "[" in endpoint.address
        socket.rcvhwm, socket.sndhwm = QUEUED_MESSAGES, 4 * QUEUED_MESSAGES
        socket.maxmsgsize = max_request_bytes + OVERSIZE_BYTES
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60  # frees the connections of lost machines
        if endpoint.keys:
            socket.curve_secretkey, socket.curve_server = gateway_secret(endpoint.keys), True
        _bind(socket, endpoint.address, time.monotonic() + retry_s)
        yield Router(socket, max_request_bytes)


def _bind(socket: zmq.Socket, address: str, deadline: float) -> None:
    while True:
        try:
            socket.bind(address)
            return
        except zmq.ZMQError as error:
            fix = "Give another address with --bind or MQRL_GATEWAY."
            if error.errno != zmq.EADDRINUSE:
                raise BadInput(
                    f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}. {fix}"
                ) from None
            if time.monotonic() >= deadline:
                raise AddressTaken(f"Something else listens on {address}. {fix}") from None
        time.sleep(0.05)


class _AllowList:
    """Tells ZeroMQ's authenticator whether a client's key is in the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._warned_at = -math.inf

    def callback(self, domain: str, key: bytes) -> bool:
        allowed = is_allowed(self._folder, key)
        if not allowed and time.monotonic() > self._warned_at + 10:
            self._warned_at = time.monotonic()
            log.warning("Refused a client, since no .allowed file in %s has its key.", self._folder)
        return allowed


@contextlib.contextmanager
def answering_busy(router: Router, reason: Callable[[], str]) -> Iterator[None]:
    """Answers every request with `busy` meanwhile, so that clients do not take a starting gateway for dead.

    The socket belongs to a thread for that time. `reason` says what the gateway is doing.
    """
    done = threading.Event()

    def serve() -> None:
        while not done.wait(HOLD_S):
            owed: dict[Route, int | None] = {}  # read first, since a client that is told asks again at once
            until = time.monotonic() + READ_S
            while time.monotonic() < until and (received := router.receive()):
                owed[received[0]] = peek_seq(received[1])
            for route, seq in owed.items():
                router.send(route, msgpack.packb(refused(seq, busy(reason()))))

    thread = threading.Thread(target=serve, name="not-ready", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
