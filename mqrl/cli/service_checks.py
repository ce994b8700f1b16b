"""Tries the store, Redis and a gateway's address, for `mqrl check`."""

import contextlib
import logging
import secrets
import tempfile
import time
from pathlib import Path

from mqrl.broker.connection import Broker, Denied
from mqrl.checks.findings import Finding, failed, ok, warning
from mqrl.cli.terminal import showing_logs
from mqrl.errors import MqrlError
from mqrl.fleet.embedded import EmbeddedServer
from mqrl.fleet.place import LOOK_TIMEOUT_S, Place
from mqrl.gateway.endpoint import Endpoint


def try_store(place: Place) -> Finding:
    store, data = place.store, secrets.token_bytes(1000)
    store.check()
    folder = f"{f'{place.run}/' if place.run else ''}.check-{secrets.token_hex(4)}"
    key, started = f"{folder}/probe", time.monotonic()
    store.put(key, data)
    try:
        whole = store.get(key) == data and store.keys(folder) == [key]
    finally:
        store.delete([key])
    if not whole or store.keys(folder):
        fix = "Use a store whose reads and listings are consistent."
        return failed("store", f"{store.url} does not show what was just written or deleted. {fix}")
    return ok("store", f"{store.url}: wrote, read, listed and deleted in {_ms_since(started)}")


def try_redis(place: Place) -> Finding:
    if place.redis:
        text = _describe_server(place.redis)[0]
        place.check_redis("collector")
        try:
            place.check_redis("learner")
        except Denied as error:
            return warning("redis", f"{text}. This user can run collectors, but no learner. {error}")
        return ok("redis", text)
    if place.store.path is None:
        return failed("redis", f"Roles on {place.store.url} need a Redis. Give --redis or MQRL_REDIS.")
    with tempfile.TemporaryDirectory() as folder, showing_logs(level=logging.ERROR):
        server = EmbeddedServer(Path(folder))
        try:
            program = _describe_server(server.ensure())[1]
        finally:
            server.release()
    if program:
        return ok("redis", f"none is given, so each run starts a private {program}")
    return warning(
        "redis",
        "No Redis 7 or Valkey server is installed, so runs use fakeredis. A real one is at least twice as "
        "fast: run `make setup`, or install redis-server or valkey-server.",
    )


def try_gateway(endpoint: Endpoint) -> Finding:
    from mqrl.gateway.listener import AddressTaken, listening  # few commands need ZeroMQ

    try:
        with listening(endpoint, 1000):
            return ok("gateway", f"can listen on {endpoint}")
    except AddressTaken as error:
        return warning("gateway", f"{error} If that is this run's gateway, all is well.")


def _describe_server(url: str) -> tuple[str, str | None]:
    """A line about it, and its program if it is a real server that will tell."""
    with contextlib.closing(Broker(url, "check", "check", LOOK_TIMEOUT_S)) as broker:
        broker.check()
        started = time.monotonic()
        broker.command("PING")
        delay, about = _ms_since(started), {}
        with contextlib.suppress(MqrlError):  # managed servers and ACLs may hide INFO
            about = broker.command("INFO", "server")
    kind = "Valkey" if "valkey_version" in about else "Redis"
    name = f"{kind} {about.get(f'{kind.lower()}_version', '')}".strip()
    program = about.get("executable")
    return f"{name} at {broker.address} answers in {delay}", f"{name} ({program})" if program else None


def _ms_since(started: float) -> str:
    return f"{1000 * (time.monotonic() - started):,.1f} ms"
