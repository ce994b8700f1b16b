"""A supervisor's HTTP endpoint: /metrics, /healthz, /readyz and /scale. It only reads."""

import json
import logging
import math
import re
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol, Self

from mqrl.broker.connection import Broker
from mqrl.broker.steering import read_scale
from mqrl.broker.view import any_registered, lease_holder
from mqrl.errors import BadInput, MqrlError
from mqrl.run.pacing import paced
from mqrl.run.reports import metrics
from mqrl.run.reports.status import Status
from mqrl.run.stored.best import best_mean
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

STUCK_AFTER_S = 60.0
FRESH_S = 1.0  # one reading of the whole run serves every scraper for this long
BEST_FRESH_S = 5.0
CLIENT_TIMEOUT_S = 5.0
MAX_CLIENTS = 64

_ADDRESS = re.compile(
    r"(?:(?:\[(?P<six>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]{1,253})):)?(?P<port>\d{1,5})", re.ASCII
)


class SupervisorView(Protocol):
    """What the endpoint reads of a supervisor, from other threads."""

    @property
    def last_tick_at(self) -> float:
        """The time at which its loop last went round, by `time.monotonic`."""

    @property
    def stopping(self) -> bool: ...

    @property
    def restarts(self) -> Mapping[str, int]: ...

    def living_by_role(self) -> Mapping[str, list[str]]:
        """Returns the workers of each role that it should be running, even where there are none."""


@dataclass(frozen=True)
class Source:
    """The run that a supervisor serves, and the functions that read it."""

    run: str
    broker: Broker
    read_status: Callable[[], tuple[Status, dict[str, Any]]]  # with the learner's summary
    read_scale: Callable[[], Mapping[str, Any] | None]  # as `scale` in the status
    read_best: Callable[[], float | None]  # the best version's score, from the store
    best_fresh_s: float = BEST_FRESH_S

    @classmethod
    def of(
        cls, objects: RunStore, broker: Broker, read_status: Callable[[], tuple[Status, dict[str, Any]]]
    ) -> "Source":
        reads = (read_status, lambda: read_scale(broker), lambda: best_mean(objects))
        return cls(objects.run, broker, *reads, paced(objects.store, BEST_FRESH_S))


@dataclass(frozen=True)
class Reply:
    """An HTTP response."""

    status: HTTPStatus
    body: bytes
    kind: str = "text/plain; charset=utf-8"


class Endpoint:
    """The HTTP server. It listens from the start, so a role that awaits its run is healthy but not ready."""

    def __init__(self, address: str, supervisor: SupervisorView) -> None:
        self.source: Source | None = None
        self._supervisor = supervisor
        self._reading = threading.Lock()
        self._read: tuple[float, metrics.Values] = (-math.inf, {})
        self._best: float | None = None
        self._best_due = -math.inf
        self._pages = {
            "/metrics": self._metrics,
            "/healthz": self._health,
            "/readyz": self._readiness,
            "/scale": self._scale,
        }
        host, port = parse_address(address)
        try:
            self._server = _Server(host, port, self.answer)
        except (OSError, UnicodeError) as error:
            raise BadInput(
                f"Cannot serve HTTP at {address}: {getattr(error, 'strerror', None) or error}. "
                "Give --http or MQRL_HTTP an address of this machine, with a port for each role."
            ) from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_address[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="http", daemon=True).start()
        log.info("Metrics are at %s/metrics", self.url)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path: str) -> Reply:
        """Returns the response to a GET of `path`."""
        page = self._pages.get(path.partition("?")[0])
        if page is None:
            return _text_reply(HTTPStatus.NOT_FOUND, f"The pages are {', '.join(self._pages)}.")
        try:
            return page()
        except MqrlError as error:
            return _text_reply(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    def _health(self) -> Reply:
        """Fails only if the supervisor is stuck.

        It ignores Redis and the store: a restart would not mend them, and would cost the learner's work.
        """
        if (idle_s := time.monotonic() - self._supervisor.last_tick_at) > STUCK_AFTER_S:
            raise MqrlError(f"The supervisor has been stuck for {idle_s:.0f} s.")
        return _text_reply(HTTPStatus.OK, "ok")

    def _readiness(self) -> Reply:
        """Succeeds once each of the supervisor's roles has a worker in the run's registry."""
        if self._supervisor.stopping:
            raise MqrlError("It is stopping.")
        broker, living = self._open_source().broker, self._supervisor.living_by_role()
        if missing := [role for role, workers in living.items() if not any_registered(broker, workers)]:
            raise MqrlError(f"No {missing[0]} of this supervisor has joined the run yet.")
        if not living:
            broker.command("PING")
        return _text_reply(HTTPStatus.OK, "ok")

    def _scale(self) -> Reply:
        """Gives the count of collectors. With none it fails, so that KEDA takes its own fallback."""
        scale = self._open_source().read_scale()
        if scale is None:
            raise MqrlError("Nobody has asked for a count. Start `mqrl autoscaler`, or give `mqrl scale N`.")
        body = json.dumps({key: scale[key] for key in ("collectors", "reason")})
        return Reply(HTTPStatus.OK, body.encode(), "application/json")

    def _metrics(self) -> Reply:
        """Gives this supervisor's metrics, and the run's too if its learner leads the run."""
        if (source := self.source) is None:
            return Reply(HTTPStatus.OK, b"", metrics.CONTENT_TYPE)
        living, redis_up, leading = self._supervisor.living_by_role(), False, False
        values: metrics.Values = {}
        try:
            holder = lease_holder(source.broker)
            redis_up, leading = True, holder in living.get("learner", ())
            values = self._run_values(source) if leading else {}
        except MqrlError as error:  # the outage is what there is to report
            log.debug("%s", error)
        own = metrics.supervisor_values(living, self._supervisor.restarts, redis_up=redis_up, leading=leading)
        return Reply(HTTPStatus.OK, metrics.exposition(source.run, own | values), metrics.CONTENT_TYPE)

    def _run_values(self, source: Source) -> metrics.Values:
        """Returns the metrics of the whole run, read at most once in `FRESH_S`."""
        with self._reading:
            if time.monotonic() >= self._read[0] + FRESH_S:
                values = metrics.run_values(*source.read_status())
                self._read = (time.monotonic(), values)
            if time.monotonic() >= self._best_due:
                self._best_due = math.inf
                threading.Thread(target=self._read_best, args=(source,), name="best", daemon=True).start()
            return self._read[1] | {"mqrl_best_return": self._best}

    def _read_best(self, source: Source) -> None:
        """Reads the best score for later scrapes, so that no scrape waits for a store that hangs."""
        try:
            self._best = source.read_best()
        except MqrlError as error:
            log.debug("%s", error)
        finally:
            self._best_due = time.monotonic() + source.best_fresh_s

    def _open_source(self) -> Source:
        if self.source is None:
            raise MqrlError("It is waiting for its run.")
        return self.source


def parse_address(text: str) -> tuple[str, int]:
    """Returns the host and the port in `PORT` or `HOST:PORT`. The default host is loopback."""
    found = _ADDRESS.fullmatch(text.strip())
    if not found or int(found["port"]) > 65535:
        raise BadInput(
            f"--http is PORT or HOST:PORT, not {text[:60]!r}. "
            "9100 listens on loopback, and 0.0.0.0:9100 or [::]:9100 on every address."
        )
    return found["six"] or found["host"] or "127.0.0.1", int(found["port"])


def _text_reply(status: HTTPStatus, text: str) -> Reply:
    return Reply(status, f"{text}\n".encode(errors="replace"))


class _Server(socketserver.ThreadingTCPServer):
    """A server with a limit on clients. `HTTPServer` would look up its own name, which can take seconds."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CLIENTS

    def __init__(self, host: str, port: int, answer: Callable[[str], Reply]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.answer = answer
        self._clients = threading.Semaphore(MAX_CLIENTS)
        super().__init__((host, port), _Handler)

    def verify_request(self, *_: Any) -> bool:
        return self._clients.acquire(blocking=False)

    def finish_request(self, *request: Any) -> None:
        try:
            super().finish_request(*request)
        finally:
            self._clients.release()

    def handle_error(self, *_: Any) -> None:
        if not isinstance(error := sys.exception(), OSError):  # a client that hangs up is not worth a line
            log.error("An HTTP request failed.", exc_info=error)


class _Handler(BaseHTTPRequestHandler):
    """Answers GET and HEAD, and logs nothing."""

    server: _Server
    timeout = CLIENT_TIMEOUT_S

    def do_GET(self) -> None:
        reply = self.server.answer(self.path)
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.kind)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "mqrl"

    def log_message(self, *_: Any) -> None:
        pass
