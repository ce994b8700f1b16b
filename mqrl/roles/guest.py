"""A slot for a command that builds environments beside a live run."""

import contextlib
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator

from mqrl.broker.connection import Broker
from mqrl.broker.registry import WORKER_TTL_S, Member, Replaced, remove_worker
from mqrl.broker.view import look
from mqrl.config.settings import Config
from mqrl.errors import Unavailable

log = logging.getLogger(__name__)


def lowest_spare_slot(config: Config) -> int:
    """Lockstep needs the first slots for its collectors."""
    return (config.collector.count or 0) if config.staleness.lockstep else 0


@contextlib.contextmanager
def guest_slot(broker: Broker | None, config: Config, role: str) -> Iterator[int]:
    """Keeps a factory's `index` unique. Unlike a role, a guest never waits for Redis: it does without."""
    about = {"role": role, "host": socket.gethostname(), "pid": os.getpid(), "state": "playing"}
    member = _join(broker, config, about) if broker else None
    if member is None:
        yield 0
        return
    done = threading.Event()

    def keep_beating() -> None:
        with contextlib.suppress(Replaced):
            while not done.wait(WORKER_TTL_S / 10):
                with contextlib.suppress(Unavailable):
                    member.beat({**about, "slot": member.slot})

    heartbeat = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    heartbeat.start()
    try:
        yield member.slot
    finally:
        done.set()
        heartbeat.join()
        with contextlib.suppress(Unavailable):
            remove_worker(member.broker, member.worker)


def _join(broker: Broker, config: Config, about: dict[str, object]) -> Member | None:
    try:
        if not look(broker).workers:
            return None
        member = Member(broker, secrets.token_hex(4), lowest_spare_slot(config))
        member.beat(about)
    except Unavailable as error:
        log.warning("%s Going on as if the run were not live.", error)
        return None
    return member
