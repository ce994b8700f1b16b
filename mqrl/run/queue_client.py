"""The queue as collectors and gateways use it: claim a credit, fetch its version, and push the segment."""

import logging
import random
import time
from collections.abc import Callable

from mqrl.broker.connection import TooLarge
from mqrl.broker.queue import Credit, Producer
from mqrl.broker.versions import Version
from mqrl.errors import Corrupt
from mqrl.run.stored.versions import fetch_part
from mqrl.run.worker import Heartbeat, Job, Outcome
from mqrl.store import Missing
from mqrl.store.layout import put_segment
from mqrl.wire.segment import Segment, encode
from mqrl.wire.tensors import Tensors, load_tensors

log = logging.getLogger(__name__)

STOP_GRACE_S = 2.0  # for sending the last segment, once told to stop
WAITS = {
    "no_learner": "waiting for a learner",
    "no_credit": "waiting for credit",
    "no_share": "waiting for the next generation",
    "stale": "waiting for a fresh version",
    "full": "waiting for room in the queue",
    "turn": "waiting for its turn",
    "spare": "spare: every lockstep slot is taken",
    "paused": "paused",
    "blocked": "blocked",
}

_random = random.SystemRandom()


class QueueClient:
    """Repeats each call until it works, and shows what it waits for in the worker's heartbeat.

    It calls `while_waiting` again and again for as long as Redis turns a claim or a push down.
    """

    def __init__(
        self, job: Job, heartbeat: Heartbeat, while_waiting: Callable[[], None] = lambda: None
    ) -> None:
        self._while_waiting = while_waiting
        self._job, self._heartbeat, self._retrier = job, heartbeat, job.retrier
        self._producer = Producer(heartbeat.member, job.record.revision)
        self._inline_bytes = job.config.queue.inline_mb * 1e6

    @property
    def too_late(self) -> bool:
        """Whether the last segment will be past the lag limit when its turn comes."""
        return self._producer.last_lag > self._job.config.staleness.max_lag

    def claim(
        self, steps: int, ttl_s: float, held: Version | None, uses: int, needed: int = 0
    ) -> Credit | Outcome:
        """Waits for a credit, or returns an outcome if the role is to end.

        The caller has made `uses` segments with the version `held`, and finds `needed` collectors of use.
        """
        number, since = held.number if held else -1, time.monotonic()
        while True:
            self._heartbeat.check()
            answer = self._retrier.retry(
                "Redis", lambda: self._producer.claim(steps, ttl_s, number, uses, needed)
            )
            if isinstance(answer, Credit):
                return answer
            if answer not in WAITS:
                return Outcome.FINISHED if answer == "finished" else Outcome.AGAIN
            self._wait(answer, since)

    def fetch(self, version: Version) -> Tensors | None:
        """Returns a version's acting weights, or None if they cannot be had. Then claim again."""
        job = self._job
        try:
            return load_tensors(
                self._retrier.retry(
                    "Fetching", lambda: fetch_part(job.broker, job.objects, version, "acting")
                )
            )
        except (Missing, Corrupt) as error:  # overtaken by newer ones, most likely
            if isinstance(error, Corrupt):
                log.warning("Refused version %d: %s.", version.number, error)
            self._retrier.retry("Redis", lambda: self._producer.cannot_fetch(version))
            self._retrier.sleep(0.5 if isinstance(error, Corrupt) else 0.02)
            return None

    def push(self, arrays: Tensors, steps: int, version: Version, slot: int) -> None:
        """Sends a segment, and returns once Redis has accepted it or the run has finished."""
        payload = encode(Segment(version.number, slot, arrays))
        try:
            self._send(payload, steps, version, slot)
        except TooLarge as error:
            if self._inline_bytes == self._job.config.queue.inline_mb * 1e6:
                log.warning("%s Until then, this collector sends such segments through the store.", error)
            self._inline_bytes = len(payload) / 2  # since segments vary in size, and each refusal takes time
            self._send(payload, steps, version, slot)
        self._job.on_working()

    def _send(self, payload: bytes, steps: int, version: Version, slot: int) -> None:
        """Pushes the payload, or if it is large, puts it in the store and pushes a reference."""
        job, producer, since, ref = self._job, self._producer, time.monotonic(), None
        if len(payload) > self._inline_bytes:
            upload = (job.worker, producer.next_seq, payload, int(time.time()))
            ref = self._retrier.retry("The store", lambda: put_segment(job.objects, *upload), STOP_GRACE_S)
        while True:
            self._heartbeat.check()
            answer = self._retrier.retry(
                "Redis", lambda: producer.push(payload, steps, version.update, ref, slot), STOP_GRACE_S
            )
            if answer not in WAITS:
                return
            self._wait(answer, since)

    def _wait(self, reason: str, since: float) -> None:
        self._heartbeat.state, before = WAITS[reason], time.monotonic()
        # In slices, so that the heartbeat sees the wait grow.
        until = before + self._producer.pause_s * _random.uniform(0.5, 1.5)
        while True:
            self._retrier.poll(since)
            self._while_waiting()
            now = time.monotonic()
            self._heartbeat.waited_s, before = self._heartbeat.waited_s + now - before, now
            if now >= until:
                return
