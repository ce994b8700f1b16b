"""Stores checkpoints off the training thread, and then trims and deletes what they cover."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from mqrl.broker.connection import Deposed
from mqrl.broker.lease import Lease
from mqrl.learner.increments import Bulk
from mqrl.learner.publisher import SAVE_GRACE_S
from mqrl.run import pacing
from mqrl.run.catalog import latest_revision
from mqrl.run.record import Record
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.checkpoints import Checkpoint
from mqrl.run.stored.epochs import Epoch, newest_epoch_number
from mqrl.run.stored.events import write_events
from mqrl.run.stored.retention import expired_bundles, expired_segments
from mqrl.store.layout import Bundle, Reference, RunStore, remove_segments, to_json
from mqrl.wire.tensors import dump_tensors

T = TypeVar("T")


class Saver:
    """One checkpoint at a time."""

    def __init__(
        self, objects: RunStore, record: Record, bulk: Bulk, lease: Lease, epoch: Epoch, retrier: Retrier
    ) -> None:
        self.revised = False  # the store has a newer config than this learner
        self._objects, self._record, self._retrier = objects, record, retrier
        self._bulk, self._lease, self._epoch = bulk, lease, epoch
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._job: Future[int] | None = None
        self._count = 0
        self._every_s = record.config.checkpoint.every_s or 2.0
        self._started_at = self._looked_at = time.monotonic()
        self._cleaned_at = -math.inf
        self._sparing = pacing.is_billed(objects.store) and not record.config.checkpoint.every_s
        self._look: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._job is not None

    @property
    def timer_is_due(self) -> bool:
        return time.monotonic() >= self._started_at + self._every_s

    def start(self, checkpoint: Checkpoint, version_stored: Future[None], *, write_charts: bool) -> None:
        self._count += 1
        self._started_at = time.monotonic()
        self._job = self._thread.submit(self._save, self._count, checkpoint, version_stored, write_charts)

    def collect(self, *, wait: bool = False) -> int:
        """Raises what the last save raised. Returns how many rows of charts it wrote."""
        self._look_between_checkpoints()
        if self._job is None or not (wait or self._job.done()):
            return 0
        job, self._job = self._job, None
        return job.result()

    def look_for_revision(self) -> None:
        self._in_store(self._read_revision)

    def close(self) -> None:
        self._thread.shutdown()

    def _save(
        self, number: int, checkpoint: Checkpoint, version_stored: Future[None], write_charts: bool
    ) -> int:
        objects, config, state = self._objects, self._record.config, checkpoint.state
        parts = {"tensors": dump_tensors(checkpoint.tensors), "state": to_json(state)}
        by_size_s = min(2 + 2 * len(parts["tensors"]) / 1e6, 60)
        self._every_s = config.checkpoint.every_s or (pacing.CHECKPOINT_S if self._sparing else by_size_s)
        bundle = Bundle.of("checkpoints", number, self._epoch.number, parts)
        self._in_store(self._bulk.write)
        self._in_store(lambda: objects.write(bundle, parts))
        version_stored.result()

        expired, segments = self._in_store(lambda: self._find_expired(state))
        try:
            published = self._retrier.retry(
                "Redis", lambda: self._lease.trim(state["intake"]["ledger"]["cursor"])
            )
        except Stopped:
            return 0  # saved all the same; the next learner trims, and writes these charts
        rows = state["charts"]["rows"] if write_charts else []
        if rows:
            self._in_store(lambda: write_events(objects, "learner", state["charts"]["files"], rows))
        spared = {("versions", published), ("versions", state["summary"]["version"])}
        self._in_store(lambda: objects.remove(b for b in expired if (b.kind, b.number) not in spared))
        self._in_store(lambda: remove_segments(objects, segments))
        self._in_store(lambda: self._bulk.sweep(state))
        if not self._sparing:
            self.look_for_revision()
        return len(rows)

    def _find_expired(self, state: dict[str, Any]) -> tuple[list[Bundle], list[Reference]]:
        """Raises Deposed if a newer learner has led. On S3, most checkpoints leave the clean-up for later."""
        objects, config = self._objects, self._record.config
        is_early = time.monotonic() < self._cleaned_at + pacing.CLEAN_UP_S
        if self._sparing and is_early and state["summary"]["state"] == "running":
            if newest_epoch_number(objects) > self._epoch.number:
                raise Deposed("the store has a newer epoch")
            return [], []
        found = expired_bundles(objects, self._epoch, config), expired_segments(objects, state["intake"])
        self._cleaned_at = time.monotonic()
        return found

    def _look_between_checkpoints(self) -> None:
        """On S3, checkpoints are too rare to be the occasion on which new settings are noticed."""
        if self._sparing and time.monotonic() > self._looked_at + pacing.COMMANDS_S:
            self._looked_at = time.monotonic()
            if self._look is None or self._look.done():
                self._look = self._thread.submit(self._read_revision)  # a checkpoint reports what fails

    def _read_revision(self) -> None:
        self._looked_at = time.monotonic()
        self.revised = latest_revision(self._objects) > self._record.revision

    def _in_store(self, action: Callable[[], T]) -> T:
        return self._retrier.retry("The store", action, SAVE_GRACE_S)
