"""Many simulated collectors in one process. Only the playing is pretended: they sleep instead.

Each has its own connections, and the real collector's heartbeat, credits, fetches and pushes.
"""

import contextlib
import itertools
import logging
import random
import secrets
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np

from mqrl.broker.connection import Broker
from mqrl.broker.queue import Credit
from mqrl.broker.registry import Replaced
from mqrl.errors import Unavailable
from mqrl.run.queue_client import QueueClient
from mqrl.run.record import Record, open_run
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.worker import Heartbeat, Job
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.wire.tensors import Tensors


class _Sleeper(Retrier):
    """The real one wakes twenty times a second, which a thousand threads cannot afford."""

    def __init__(self) -> None:
        super().__init__()
        self.woken = threading.Event()

    def sleep(self, seconds: float, grace_s: float = 0.0) -> None:
        if self.woken.wait(seconds):
            raise Stopped


class _MortalBroker(Broker):
    dead = False

    def script(self, name: str, *args: object) -> object:
        if self.dead:
            raise Unavailable("Killed.")
        return super().script(name, *args)


class Simulated(threading.Thread):
    def __init__(self, objects: RunStore, record: Record, url: str, segment_s: float, delay_s: float) -> None:
        super().__init__(daemon=True)
        self.error: Exception | None = None
        self._broker, self._retrier = _MortalBroker(url, objects.run, record.id), _Sleeper()
        self._job = Job(secrets.token_hex(6), objects, record, self._broker, self._retrier, lambda: None)
        self._segment_s, self._delay_s = segment_s, delay_s
        self.heartbeat = Heartbeat(self._job, "collector", lowest_slot=0)
        self.start()

    def end(self, *, killed: bool) -> None:
        """A killed one leaves its credit and its slot to expire."""
        self._broker.dead = killed
        self._retrier.woken.set()

    def run(self) -> None:
        try:
            with contextlib.closing(self._broker), contextlib.suppress(Stopped, Replaced):
                self._retrier.sleep(self._delay_s)
                with self.heartbeat:
                    self._collect()
        except Exception as error:
            self.error = error

    def _collect(self) -> None:
        record, heartbeat = self._job.record, self.heartbeat
        queue_client, steps = QueueClient(self._job, heartbeat), record.config.segment_size
        held, uses = None, 0
        for arrays in noise(record):
            credit = queue_client.claim(steps, 1 + 2 * self._segment_s, held, uses)
            if not isinstance(credit, Credit):
                return
            if credit.version != held:
                if queue_client.fetch(credit.version) is None:
                    continue
                held, uses, heartbeat.version = credit.version, 0, credit.version.number
            heartbeat.state, heartbeat.rate, uses = "collecting", steps / self._segment_s, uses + 1
            self._retrier.sleep(self._segment_s * random.uniform(0.8, 1.2))
            queue_client.push(arrays, steps, held, heartbeat.member.slot)


def noise(record: Record) -> Iterator[Tensors]:
    """Segments that pass the learner's checks, and that no compression shrinks."""
    rng, length = np.random.default_rng(), record.schema.max_steps
    arrays = {name: np.zeros(*kind) for name, kind in record.schema.layout(length).items()}
    arrays["obs.0"][:-1] = rng.standard_normal(arrays["obs.0"][:-1].shape)
    arrays["obs.0"][-1] = arrays["obs.0"][0]
    arrays["valid"][:], arrays["logp"][:] = True, np.log(0.5)
    stream = rng.integers(2**63)
    for clock in itertools.count(0, length):
        yield {**arrays, "stream": np.array([stream, clock])}


def crowd(orders: Connection, store: str, url: str, count: int, segment_s: float, churn: float) -> None:
    """Replaces a share of `churn` every minute, half of them by a kill, until an order comes.

    Then replies with the steps that Redis told its collectors it had accepted, and how many it replaced.
    """
    logging.getLogger("mqrl.run.retry").addFilter(lambda record: "Killed." not in record.getMessage())
    objects, record = open_run(open_store(store), None)
    living = [Simulated(objects, record, url, segment_s, n / count * segment_s) for n in range(count)]
    gone: list[Simulated] = []
    every_s = 60 / (churn * count)
    due = time.monotonic() + every_s * random.random()
    while not orders.poll(max(due - time.monotonic(), 0)):
        gone.append(living.pop(random.randrange(count)))
        gone[-1].end(killed=len(gone) % 2 == 1)
        living.append(Simulated(objects, record, url, segment_s, 0))
        due += every_s
    for collector in living:
        collector.end(killed=False)
    for collector in (everyone := living + gone):
        collector.join()
        if collector.error:
            raise collector.error
    orders.send((sum(collector.heartbeat.member.accepted[1] for collector in everyone), len(gone)))
