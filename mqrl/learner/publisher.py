"""When and how the learner tells the collectors of new weights and of its progress."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

from mqrl.broker.connection import TooLarge
from mqrl.broker.lease import IdleState, Lease, rules
from mqrl.broker.versions import Version, current_version
from mqrl.errors import MqrlError
from mqrl.learner.state import LearnerState
from mqrl.run.changes import Place
from mqrl.run.pacing import CHECKPOINT_S, paced, queue_bytes
from mqrl.run.stored.epochs import BLOCK, Epoch
from mqrl.run.worker import Job
from mqrl.store.layout import Bundle
from mqrl.wire.schema import all_finite
from mqrl.wire.tensors import Tensors, dump_tensors

log = logging.getLogger(__name__)

CACHED_VERSIONS = 4
HASHED_AT_ONCE_BYTES = 1 << 20  # a larger version is hashed only if it is stored, which few are
WAITING_UPLOADS = 2
SAVE_GRACE_S = 15.0
WAITING_REPORT_S = 0.1
PAUSED_REPORT_S = 1.0
LIFT_AFTER_S = 1.0  # how long a starved learner leaves some collectors waiting while others work


@dataclass
class Draft:
    """A numbered version with its bytes, which may not be published or stored yet."""

    version: Version
    parts: dict[str, bytes]
    upload: Future[None] | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.parts.values()))

    def hash(self) -> None:
        if not self.version.hashed:
            known = self.version.bundle
            hashed = Bundle.of(known.kind, known.number, known.epoch, self.parts)
            self.version = replace(self.version, bundle=hashed)


class Publisher:
    """Decides when the weights become a version, and reports the learner's progress to Redis.

    A learner that has taken over first catches up on the log. Those updates repeat what an earlier learner
    published, so it publishes nothing until it has passed that learner's last version or used the log up.
    """

    def __init__(self, job: Job, state: LearnerState, lease: Lease, epoch: Epoch) -> None:
        self.version = 0  # the last one published, by this learner or an earlier one
        self.first_version = epoch.end_version - BLOCK
        self.catching_up = False
        self._state, self._intake, self._lease, self._retrier = state, state.intake, lease, job.retrier
        self._rules = rules(job.config, job.record.revision, queue_bytes(job.objects.store, job.record))
        self._every_updates = job.config.publish.every_updates
        self._uploader = _Uploader(job, lease, epoch)
        self._inherited_update = -1  # of the version that an earlier learner published
        self._reported_drops = 0
        self._reported_at = self._published_at = time.monotonic()
        self._held_back: Draft | None = None  # an order's version, until a checkpoint has it
        self._copying: tuple[Callable[[], dict[str, Tensors]], int, Place] | None = None  # and their update

    @property
    def is_copying(self) -> bool:
        """Whether a version is due whose weights are still on their way from the GPU."""
        return self._copying is not None

    @property
    def announcing(self) -> bool:
        """Whether a version is on its way to the version key, through the store."""
        return (announcement := self._uploader.announcement) is not None and not announcement.done()

    def inherit(self) -> int:
        """Adopts the version that an earlier learner published. Returns its update, or -1 with none."""
        if published := self._retrier.retry("Redis", lambda: current_version(self._lease.broker)):
            self.version, self._inherited_update = published.number, published.update
        return self._inherited_update

    def begin_catching_up(self) -> None:
        self.catching_up = True

    def end_catching_up(self) -> None:
        """Publishes this learner's weights, unless the collectors have the same update already."""
        self.catching_up = False
        if self._state.updates != self._inherited_update:
            self._publish()

    def end_catching_up_if_level(self) -> bool:
        """Returns False while an earlier learner's last published update is still ahead."""
        if self.catching_up and self._state.updates >= self._inherited_update:
            self.end_catching_up()
        return not self.catching_up

    def publish_if_due(self) -> bool:
        """After an update, publishes a version or only reports. Returns whether a version was due."""
        updates = self._state.updates
        if updates > self._inherited_update:
            self.catching_up = False
        due = not (self.catching_up or updates % self._every_updates)
        if due and not (copy := None if self._state.demos.pending else self._state.trainer.weights_later()):
            self._publish()
            return True
        # A GPU has only been handed this update. While it works, the version before can be published.
        if not self.publish_copied():
            self.report()
        if due and copy:
            self._copying = copy, updates, self._state.place
        return due

    def publish_copied(self) -> bool:
        """Waits for the weights that are on their way from the GPU, and publishes them. False with none."""
        if not self._copying:
            return False
        weights, update, place = self._copying
        self._publish(self._number(weights(), update, place))
        return True

    def before_waiting(self) -> None:
        """Gives the collectors what they need to send more, when the learner has no batch."""
        intake, quiet_s = self._intake, time.monotonic() - self._reported_at
        if self.catching_up and intake.has_read_backlog:
            self.end_catching_up()
        elif intake.unwanted_version == self.version and not self.catching_up:
            self._publish()  # it names an earlier champion, so no update would ever come of it
        elif quiet_s > WAITING_REPORT_S or intake.ledger.dropped != self._reported_drops:
            self.report()  # what was dropped frees credits

    def republish_if_blocked(self, idle: IdleState, idle_s: float) -> None:
        """Publishes the same weights again if collectors wait for a version, or if Redis has lost it."""
        quiet_s = min(idle_s, time.monotonic() - self._published_at)
        stuck = idle.stuck and (not idle.promised or quiet_s > LIFT_AFTER_S)
        outdated = not 0 <= self._state.updates - idle.update < self._every_updates
        if (stuck or outdated) and not self._retrier.stopping:
            self._publish()  # a new number resets both the reuse count and the age

    def while_paused(self) -> None:
        self.publish_copied()
        if time.monotonic() > self._reported_at + PAUSED_REPORT_S:
            self.open_gate()  # again, as a failover may have undone it

    def open_gate(self) -> None:
        """Gives Redis the rules by which it grants credits and accepts segments."""
        self.report(self._rules, all_drops=True)  # a failover may have lost earlier reports

    def report(self, more: dict[str, Any] | None = None, *, all_drops: bool = False) -> None:
        """Sends Redis the learner's counts, from which it grants credits, and any `more` fields."""
        fields = {**self._fields("running", all_drops), **(more or {})}
        self._retrier.retry("Redis", lambda: self._lease.report(fields))

    def report_end(self, run_state: str, last: Draft) -> None:
        """Tells Redis that the run has "finished" or "stopped", with `last` in its last checkpoint."""
        fields = {**self._fields(run_state), "gate": "finished" if run_state == "finished" else "closed"}
        # Finishing empties the cache, so the version key must name the version that was just stored.
        version = last.version if run_state == "finished" else None
        self._retrier.retry("Redis", lambda: self._lease.report(fields, version))

    def version_to_save(self, *, may_publish: bool = True) -> Draft:
        """Returns a version of the present weights. A new one is published, unless it repeats an update."""
        updates, latest = self._state.updates, self._uploader.latest
        if latest and latest.version.update == updates:
            return latest
        is_news = not self.catching_up and updates != self._inherited_update
        return self._publish() if is_news and may_publish else self._draft()

    def hold_back_version(self) -> int:
        """Numbers the present weights, which `after_saving` publishes once a checkpoint has them."""
        self._held_back = self._draft()
        return self._held_back.version.number

    def after_saving(self) -> None:
        """Publishes the version that was held back, or else reports. Either shows an order as done."""
        draft, self._held_back = self._held_back, None
        if draft:
            self._publish(draft)
        else:
            self.report()

    def store(self, draft: Draft) -> Future[None]:
        """Uploads a version, unless that has begun. The future is done once the store has it."""
        return self._uploader.store(draft)

    def tend(self) -> None:
        """Raises what an upload raised, and now and then stores the newest version: less often if large."""
        self._uploader.tend()

    def close(self) -> None:
        self._uploader.close()

    def _draft(self) -> Draft:
        return self._number(self._state.trainer.weights(), self._state.updates, self._state.place)

    def _number(self, weights: dict[str, Tensors], update: int, place: Place) -> Draft:
        self._copying = None  # it is these weights, or older ones
        weights = self._state.demos.mark(weights)
        draft = self._uploader.draft(weights | {"acting": weights["acting"] | place.as_tensors()}, update)
        self._state.note_version(draft.version.number)
        return draft

    def _publish(self, draft: Draft | None = None) -> Draft:
        draft = draft or self._draft()
        self.version, self._published_at = draft.version.number, time.monotonic()
        self._uploader.publish(draft, self._fields("running"))
        return draft

    def _fields(self, run_state: str, all_drops: bool = False) -> dict[str, Any]:
        self._reported_at, self._reported_drops = time.monotonic(), self._intake.ledger.dropped
        return self._state.report(run_state, self.version, all_drops=all_drops)


class _Uploader:
    """Numbers versions, and puts them where they can be fetched. One thread does the uploads, in order."""

    def __init__(self, job: Job, lease: Lease, epoch: Epoch) -> None:
        self.latest: Draft | None = None
        self.announcement: Future[None] | None = None  # of the last version that went through the store
        self._objects, self._lease, self._retrier = job.objects, lease, job.retrier
        self._cache_bytes = int(job.config.publish.cache_mb * 1e6)
        self._epoch = self._reserving = epoch
        self._next_number = epoch.end_version - BLOCK
        self._thread = ThreadPoolExecutor(1, "upload")
        self._jobs: deque[Future[None]] = deque()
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
        """Moves the version key to the draft: at once if it fits in Redis's cache, or else once it is stored.

        The learner's report goes along, so that a cached version costs one call to Redis.
        """
        retry = self._retrier.retry
        if keep := min(CACHED_VERSIONS, self._cache_bytes // draft.size):
            try:
                retry("Redis", lambda: self._lease.report(report, draft.version, draft.parts, keep))
                return
            except TooLarge as error:
                log.warning("%s Until then, this learner sends its versions through the store.", error)
                self._cache_bytes = 0
        retry("Redis", lambda: self._lease.report(report))
        while len(self._jobs) >= WAITING_UPLOADS:
            self._wait_for_a_job()
        draft.upload = self.announcement = self._submit(self._store_and_announce, draft)

    def store(self, draft: Draft) -> Future[None]:
        if draft.upload is None:
            draft.upload = self._submit(self._store, draft)
            self._stored_at = time.monotonic()
        return draft.upload

    def tend(self) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        if self.latest and not self._jobs:
            # On S3 this leaves it to the checkpoints, each of which stores its version.
            every_s = paced(self._objects.store, 2 + self.latest.size / 1e6, 2 * CHECKPOINT_S)
            if time.monotonic() > self._stored_at + every_s:
                self.store(self.latest)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _take_number(self) -> int:
        """Returns the next version number. Blocks of them are reserved in the store, ahead of need."""
        if self._next_number >= self._reserving.end_version - BLOCK // 2:
            self._reserving = self._reserving.extended()
            self._submit(self._reserve, self._reserving)
        while self._next_number >= self._epoch.end_version:
            self._wait_for_a_job()
        self._next_number += 1
        return self._next_number - 1

    def _submit(self, job: Callable[[Any], None], argument: Draft | Epoch) -> Future[None]:
        self._jobs.append(self._thread.submit(job, argument))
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
        bundle = draft.version.bundle
        self._retrier.retry("The store", lambda: self._objects.write(bundle, draft.parts), SAVE_GRACE_S)

    def _store_and_announce(self, draft: Draft) -> None:
        self._store(draft)
        if not self._retrier.stopping:  # a Redis that is down must not hold up the last checkpoint
            self._retrier.retry("Redis", lambda: self._lease.report({}, draft.version))
