"""Numbers versions, and moves the version key once they can be fetched."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from mqrl.broker.connection import TooLarge
from mqrl.broker.lease import Lease
from mqrl.broker.versions import Version
from mqrl.config.sections import PublishSettings
from mqrl.errors import MqrlError
from mqrl.run.pacing import CHECKPOINT_S, paced
from mqrl.run.retry import Retrier
from mqrl.run.stored.epochs import BLOCK, Epoch
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.schema import all_finite
from mqrl.wire.tensors import Tensors, dump_tensors

log = logging.getLogger(__name__)

CACHED_VERSIONS = 4
HASHED_AT_ONCE_BYTES = 1 << 20  # a larger version is hashed only if it is stored, which few are
WAITING_UPLOADS = 2
SAVE_GRACE_S = 15.0


@dataclass
class Draft:
    version: Version
    parts: dict[str, bytes]
    upload: Future[None] | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.parts.values()))

    def hash(self) -> None:
        if not self.version.hashed:
            known = self.version.bundle
            self.version = replace(
                self.version, bundle=Bundle.of(known.kind, known.number, known.epoch, self.parts)
            )


class Publisher:
    """One thread does all the uploads, in order. Its failures surface in `tend`."""

    def __init__(
        self, objects: RunStore, lease: Lease, epoch: Epoch, settings: PublishSettings, retrier: Retrier
    ) -> None:
        self.latest: Draft | None = None
        self._objects, self._lease, self._retrier = objects, lease, retrier
        self._cache_bytes = int(settings.cache_mb * 1e6)
        self._epoch = self._reserving = epoch
        self._next_number = epoch.end_version - BLOCK
        self._uploader = ThreadPoolExecutor(1, "upload")
        self._jobs: deque[Future[None]] = deque()
        self._announcement: Future[None] | None = None
        self._stored_at = -math.inf

    def draft(self, weights: Mapping[str, Tensors], update: int) -> Draft:
        """Makes the weights the latest version, without telling anyone."""
        for name, array in (item for part in weights.values() for item in part.items()):
            if not all_finite(array):
                raise MqrlError(
                    f"After update {update}, {name} is not finite. These weights were neither published nor "
                    "saved. Resume from the last checkpoint with a lower algo.lr."
                )
        parts = {part: dump_tensors(tensors) for part, tensors in weights.items()}
        bundle = Bundle("versions", self._take_number(), self._epoch.number, dict.fromkeys(parts, ""))
        self.latest = Draft(Version(bundle, update), parts)
        if self.latest.size <= HASHED_AT_ONCE_BYTES:
            self.latest.hash()
        return self.latest

    def publish(self, draft: Draft, report: Mapping[str, Any]) -> None:
        """Sends the learner's report along, so that a cached version costs one call to Redis."""
        if keep := min(CACHED_VERSIONS, self._cache_bytes // draft.size):
            try:
                self._retrier.retry(
                    "Redis", lambda: self._lease.report(report, draft.version, draft.parts, keep)
                )
            except TooLarge as error:
                log.warning("%s Until then, this learner sends its versions through the store.", error)
                self._cache_bytes = 0
            else:
                return
        self._retrier.retry("Redis", lambda: self._lease.report(report))
        while len(self._jobs) >= WAITING_UPLOADS:
            self._wait_for_a_job()
        draft.upload = self._announcement = self._submit(self._store_and_announce, draft)

    def store(self, draft: Draft) -> Future[None]:
        if draft.upload is None:
            draft.upload = self._submit(self._store, draft)
            self._stored_at = time.monotonic()
        return draft.upload

    def tend(self) -> None:
        """Of the versions that only the cache has, the newest is stored now and then: less often if large."""
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        if self.latest and not self._jobs:
            # On S3 this leaves it to the checkpoints, each of which stores its version.
            every_s = paced(self._objects.store, 2 + self.latest.size / 1e6, 2 * CHECKPOINT_S)
            if time.monotonic() > self._stored_at + every_s:
                self.store(self.latest)

    @property
    def announcing(self) -> bool:
        """Whether a version is on its way to the version key, through the store."""
        return self._announcement is not None and not self._announcement.done()

    def close(self) -> None:
        self._uploader.shutdown(cancel_futures=True)

    def _take_number(self) -> int:
        if self._next_number >= self._reserving.end_version - BLOCK // 2:
            self._reserving = self._reserving.extended()
            self._submit(self._reserve, self._reserving)
        while self._next_number >= self._epoch.end_version:
            self._wait_for_a_job()
        self._next_number += 1
        return self._next_number - 1

    def _submit(self, job: Any, argument: Any) -> Future[None]:
        self._jobs.append(self._uploader.submit(job, argument))
        return self._jobs[-1]

    def _wait_for_a_job(self) -> None:
        while not wait([self._jobs[0]], timeout=0.1).done:
            self._retrier.sleep(0)
        self._jobs.popleft().result()

    def _reserve(self, epoch: Epoch) -> None:
        self._retrier.retry("The store", lambda: epoch.write(self._objects), SAVE_GRACE_S)
        self._epoch = epoch

    def _store(self, draft: Draft) -> None:
        draft.hash()
        self._retrier.retry(
            "The store", lambda: self._objects.write(draft.version.bundle, draft.parts), SAVE_GRACE_S
        )

    def _store_and_announce(self, draft: Draft) -> None:
        self._store(draft)
        if not self._retrier.stopping:  # a Redis that is down must not hold up the last checkpoint
            self._retrier.retry("Redis", lambda: self._lease.report({}, draft.version))
