"""When and how the learner stores a checkpoint, and then trims and deletes what that covers."""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from mqrl.broker.connection import Deposed
from mqrl.broker.lease import IdleState, Lease
from mqrl.errors import MqrlError
from mqrl.learner.publisher import SAVE_GRACE_S, Draft, Publisher
from mqrl.learner.state import LearnerState
from mqrl.run import pacing
from mqrl.run.catalog import latest_edition
from mqrl.run.record import Record
from mqrl.run.retry import Stopped
from mqrl.run.stored.checkpoints import Checkpoint
from mqrl.run.stored.epochs import Epoch, newest_epoch_number
from mqrl.run.stored.events import write_events, write_hyperparameters
from mqrl.run.stored.retention import expired_bundles, expired_segments
from mqrl.run.worker import Job
from mqrl.store.layout import Bundle, Reference, remove_segments, to_json
from mqrl.wire.tensors import dump_tensors

T = TypeVar("T")

PAUSED_REVISION_S = 2.0


class Checkpointer:
    """Takes one checkpoint at a time between two updates, and stores it on a thread of its own.

    Since it visits the store regularly, it is also the part that notices a new revision of the settings.
    """

    def __init__(self, job: Job, state: LearnerState, lease: Lease, epoch: Epoch, publisher: Publisher):
        self.stored_edition = job.record.edition  # the newest record that it has seen there
        self._objects, self._record, self._retrier = job.objects, job.record, job.retrier
        self._state, self._intake, self._publisher = state, state.intake, publisher
        self._lease, self._epoch = lease, epoch
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[int] | None = None
        self._looking: Future[None] | None = None  # for a revision
        self._count = 0
        self._charted: Record | None = None  # whose settings it has written beside the charts
        self._saved: tuple[int, int, int] | None = None  # the marks of the last checkpoint
        self._queue_bytes = pacing.queue_bytes(job.objects.store, job.record)
        self._bytes_covered = self._intake.bytes_read
        self._queue_is_full = False
        self._every_s = job.config.checkpoint.every_s or 2.0
        self._started_at = self._looked_at = time.monotonic()
        self._cleaned_at = self._paused_look_due = -math.inf
        # S3 bills each request, so checkpoints are rare there unless the user has set their pace.
        self._sparing = pacing.is_billed(job.objects.store) and not job.config.checkpoint.every_s

    @property
    def revised(self) -> bool:
        """Whether the store has settings that this learner must restart for."""
        return self.stored_edition[0] > self._record.revision

    def save_if_due(self) -> None:
        """Starts a checkpoint when its time has come, or sooner if the queue needs the room."""
        if self._saving or self._publisher.catching_up:
            return
        intake = self._intake
        crowded = self._queue_is_full or intake.bytes_read - self._bytes_covered >= self._queue_bytes / 2
        at_a_version = self._state.updates % self._record.config.publish.every_updates == 0
        is_time = at_a_version and time.monotonic() >= self._started_at + self._every_s
        if (crowded or is_time) and self._marks() != self._saved:
            self._start("running", self._publisher.version_to_save())
        elif crowded:  # nothing is left to save, but only a trim tells the collectors to try again
            self._retrier.retry("Redis", lambda: self._lease.trim(intake.ledger.cursor))
            self._queue_is_full = False

    def save_now(self) -> None:
        """Returns once the store has a checkpoint of the present state, and Redis has been told."""
        self.collect(wait=True)
        self._start("running", self._publisher.version_to_save())
        self.collect(wait=True)
        self._publisher.after_saving()

    def save_last(self, run_state: str) -> Draft:
        """Stores the epoch's last checkpoint, even if Redis is down. Returns the version in it."""
        with contextlib.suppress(Stopped):  # the one before may be cut short, as this one covers it
            self.collect(wait=True)
        try:
            last = self._publisher.version_to_save(may_publish=False)
            self._start(run_state, last)
            self.collect(wait=True)
        except Stopped:
            problems = " ".join(self._retrier.problems.values())
            raise MqrlError(f"Could not save a last checkpoint. {problems}") from None
        return last

    def collect(self, *, wait: bool = False) -> None:
        """Takes the result of the checkpoint in progress, if it is done. Raises what storing it raised."""
        self._look_between_checkpoints()
        if self._saving and (wait or self._saving.done()):
            saving, self._saving = self._saving, None
            self._state.charts.note_written(saving.result())

    def look_for_revision(self) -> None:
        self._in_store(self._read_revision)

    def note_idle(self, idle: IdleState) -> None:
        """Learns whether the collectors wait for a learner with newer settings, or for room in the queue."""
        if idle.revision > self._record.revision:
            self.look_for_revision()
        self._queue_is_full = idle.full

    def while_paused(self) -> None:
        """Looks for new settings now and then, since a paused run makes no checkpoints."""
        if (now := time.monotonic()) > self._paused_look_due:
            every_s = pacing.paced(self._objects.store, PAUSED_REVISION_S, pacing.COMMANDS_S)
            self._paused_look_due = now + every_s
            self.look_for_revision()

    def close(self) -> None:
        self._thread.shutdown()

    def _marks(self) -> tuple[int, int, int]:
        """Returns counts of which one changes whenever there is something new to save."""
        return self._state.updates, self._intake.ledger.seen, self._intake.bytes_read

    def _start(self, run_state: str, draft: Draft) -> None:
        self._saved, self._bytes_covered, self._queue_is_full = self._marks(), self._intake.bytes_read, False
        write_charts = run_state != "running" or self._state.charts.file_is_due()
        checkpoint = self._state.save(run_state, draft.version.number)
        version_stored = self._publisher.store(draft)
        self._count += 1
        self._started_at = time.monotonic()
        self._saving = self._thread.submit(self._save, self._count, checkpoint, version_stored, write_charts)

    def _save(self, number: int, checkpoint: Checkpoint, version_stored: Future[None], charts: bool) -> int:
        """Stores a checkpoint, on the thread. Returns how many rows of charts it wrote.

        The order is what makes a kill harmless: the increments, then the checkpoint that names them, then a
        look for a newer epoch. Only then is the log trimmed, and anything deleted.
        """
        objects, config, state = self._objects, self._record.config, checkpoint.state
        parts = {"tensors": dump_tensors(checkpoint.tensors), "state": to_json(state)}
        by_size_s = min(2 + 2 * len(parts["tensors"]) / 1e6, 60)
        self._every_s = config.checkpoint.every_s or (pacing.CHECKPOINT_S if self._sparing else by_size_s)
        bundle = Bundle.of("checkpoints", number, self._epoch.number, parts)
        self._in_store(self._state.increments.write)
        self._in_store(lambda: objects.write(bundle, parts))
        version_stored.result()

        expired, segments = self._in_store(lambda: self._find_expired(state))
        cursor = state["intake"]["ledger"]["cursor"]
        try:
            published = self._retrier.retry("Redis", lambda: self._lease.trim(cursor))
        except Stopped:
            return 0  # saved all the same; the next learner trims, and writes these charts
        rows = state["charts"]["rows"] if charts else []
        if rows:
            self._in_store(lambda: write_events(objects, "learner", state["charts"]["files"], rows))
            if self._charted is not (present := self._state.record):
                self._in_store(lambda: write_hyperparameters(objects, present.config.shared_table()))
                self._charted = present
        spared = {("versions", published), ("versions", state["summary"]["version"])}
        self._in_store(lambda: objects.remove(b for b in expired if (b.kind, b.number) not in spared))
        self._in_store(lambda: remove_segments(objects, segments))
        self._in_store(lambda: self._state.increments.sweep(state))
        if not self._sparing:
            self._in_store(self._read_revision)
        return len(rows)

    def _find_expired(self, state: dict[str, Any]) -> tuple[list[Bundle], list[Reference]]:
        """Returns what this checkpoint makes needless. Raises Deposed if a newer learner has led.

        On S3, most checkpoints leave the clean-up for later.
        """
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
        """Looks for new settings on a timer, where checkpoints are too rare to notice them in time."""
        if self._sparing and time.monotonic() > self._looked_at + pacing.COMMANDS_S:
            self._looked_at = time.monotonic()
            if self._looking is None or self._looking.done():
                self._looking = self._thread.submit(self._read_revision)  # a checkpoint reports what fails

    def _read_revision(self) -> None:
        self._looked_at = time.monotonic()
        self.stored_edition = latest_edition(self._objects)

    def _in_store(self, action: Callable[[], T]) -> T:
        return self._retrier.retry("The store", action, SAVE_GRACE_S)
