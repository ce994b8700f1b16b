"""One learner's time at the head of the run: when to publish, when to checkpoint, and how to end."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

from mqrl.broker.connection import Deposed
from mqrl.broker.lease import Lease, rules
from mqrl.broker.queue import position
from mqrl.broker.versions import current_version
from mqrl.errors import MqrlError
from mqrl.learner.checkpointer import Saver
from mqrl.learner.publisher import Draft, Publisher
from mqrl.learner.state import Learning
from mqrl.learner.target_watcher import TargetWatcher
from mqrl.run.pacing import COMMANDS_S, paced, queue_bytes
from mqrl.run.retry import Retrier, Stopped
from mqrl.run.stored.epochs import BLOCK, Epoch
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

RECONCILE_S = 60.0  # for each 200 senders, since its work grows with them
SLOWEST_RECONCILE_S = 900.0
RESTING_REPORT_S = 1.0
RESTING_REVISION_S = 2.0
LIFT_AFTER_S = 1.0  # how long a starved learner leaves some collectors waiting while others work
LAST_SEGMENTS_S = 1.0


class Tenure:
    def __init__(self, learning: Learning, lease: Lease, epoch: Epoch) -> None:
        self.version = 0
        self._learning, self._intake, self._lease = learning, learning.intake, lease
        self._intake.lease = lease
        self._config = learning.record.config
        self._queue_bytes = queue_bytes(learning.objects.store, learning.record)
        self._retrier = Retrier(learning.retrier)
        self._publisher = Publisher(learning.objects, lease, epoch, self._config.publish, self._retrier)
        self._saver = Saver(learning.objects, learning.record, learning.bulk, lease, epoch, self._retrier)
        self._verdict = TargetWatcher(learning, lease.broker, self._retrier)
        self._inherited_update = -1  # of the version that an earlier learner published
        self._replay_until: str | None = None
        self._saved: tuple[int, int, int] | None = None  # the marks of the last checkpoint
        self._bytes_covered = self._intake.bytes_read
        self._full = False
        self._reported_drops = 0
        self._reconciled_at = self._reported_at = self._published_at = time.monotonic()
        self._revision_due = 0.0
        self._unannounced: Draft | None = None
        self._copying: tuple[Callable[[], dict[str, Tensors]], int] | None = None  # weights, and their update
        self._first_version, parent = epoch.end_version - BLOCK, learning.history.version
        self._note_branch("start" if parent is None else "resume", self._first_version, parent)

    @property
    def replaying(self) -> bool:
        return self._replay_until is not None

    @property
    def revised(self) -> bool:
        return self._saver.revised

    def open(self) -> None:
        if published := self._retrier.retry("Redis", lambda: current_version(self._lease.broker)):
            self.version, self._inherited_update = published.number, published.update
        if self._learning.progress.task != self._learning.record.task:
            self._learning.begin_task(self._first_version, self._inherited_update)
        self._replay_until = self._intake.reconcile().tail or self._intake.ledger.cursor
        self._intake.inherited_until = self._replay_until
        self._verdict.follow()
        self._open_gate()

    def publish_if_due(self) -> bool:
        """After an update. A replay repeats what an earlier learner published, so it publishes nothing."""
        updates = self._learning.progress.updates
        if updates > self._inherited_update:
            self._replay_until = None
        due = not (self.replaying or updates % self._config.publish.every_updates)
        if due and not (copy := self._learning.trainer.weights_later()):
            self._publish()
            return True
        # A GPU has only been handed this update. While it works, the version before can be published.
        if not self.publish_copied():
            self._report()
        if due and copy:
            self._copying = copy, updates
        return due

    @property
    def owes_a_version(self) -> bool:
        return self._copying is not None

    def publish_copied(self) -> bool:
        if not self._copying:
            return False
        weights, update = self._copying
        self._publish(self._number(weights(), update))
        return True

    def caught_up(self) -> None:
        """With an empty inbox. Once the old log is used up, collectors need weights that this learner has."""
        if self._replay_until and position(self._intake.ledger.cursor) >= position(self._replay_until):
            self._end_replay()
        elif self._intake.unwanted_version == self.version and not self.replaying:
            self._publish()  # it names an earlier champion, so no update would ever come of it
        elif (
            time.monotonic() > self._reported_at + 0.1 or self._intake.ledger.dropped != self._reported_drops
        ):
            self._report()  # what was dropped frees credits

    def starving(self, idle_s: float) -> str:
        """When nothing came. Lifts any wait that could last for ever, and says what it waits for."""
        intake, learning, announcing = self._intake, self._learning, self._publisher.announcing
        hunger = self._retrier.retry(
            "Redis", lambda: self._lease.idle_state(intake.ledger.cursor, intake.missing_slots)
        )
        if hunger is None:
            return "learning"
        if self.replaying:
            self._end_replay()
            return "learning"
        # A failover can take Redis back to any earlier state of this tenure, with the lease intact.
        if hunger.produced != intake.ledger.seen or not hunger.open:
            intake.reconcile()
            self._open_gate()
        if hunger.revision > learning.record.revision:
            self._saver.look_for_revision()
        self._full = hunger.full
        quiet_s = min(idle_s, time.monotonic() - self._published_at)
        stuck = hunger.stuck and (not hunger.promised or quiet_s > LIFT_AFTER_S)
        outdated = not 0 <= learning.progress.updates - hunger.update < self._config.publish.every_updates
        if (stuck or outdated) and not (announcing or self._retrier.stopping):
            self._publish()  # a new number resets both the reuse count and the age
        if slots := intake.missing_slots:
            what = "shares" if self._config.shares else "lockstep slots"
            return f"waiting for {what} {', '.join(map(str, sorted(slots)[:8]))}"
        return (
            f"waiting for {hunger.promised:,} steps that collectors are playing"
            if hunger.promised
            else "waiting for collectors"
        )

    def checkpoint_if_due(self) -> None:
        learning, saver = self._learning, self._saver
        self._publisher.tend()
        self._verdict.follow()
        learning.charts.written(saver.collect())
        every_s = min(RECONCILE_S * max(len(self._intake.ledger.senders) / 200, 1), SLOWEST_RECONCILE_S)
        if time.monotonic() > self._reconciled_at + every_s:
            self._reconciled_at = time.monotonic()
            self._intake.reconcile()
        if saver.busy or self.replaying:
            return
        crowded = self._full or self._intake.bytes_read - self._bytes_covered >= self._queue_bytes / 2
        at_a_version = learning.progress.updates % self._config.publish.every_updates == 0
        if crowded and self._marks() == self._saved:
            # Nothing is left to save, but only a trim tells the collectors to try again.
            self._retrier.retry("Redis", lambda: self._lease.trim(self._intake.ledger.cursor))
            self._full = False
        elif crowded or (at_a_version and saver.timer_is_due and self._marks() != self._saved):
            self._checkpoint("running", self._version_to_save())

    def end_replay_if_level(self) -> bool:
        """False while an earlier learner's last published update is still ahead."""
        if self.replaying and self._learning.progress.updates >= self._inherited_update:
            self._end_replay()
        return not self.replaying

    def rest(self) -> None:
        """In place of an update, while the run is paused."""
        self.publish_copied()
        now = time.monotonic()
        if now > self._reported_at + RESTING_REPORT_S:
            self._open_gate()  # again, as a failover may have undone it
        if now > self._revision_due:
            self._revision_due = now + paced(self._learning.objects.store, RESTING_REVISION_S, COMMANDS_S)
            self._saver.look_for_revision()
        self.checkpoint_if_due()

    def branch_off(self, parent: int) -> int:
        """Numbers weights that come from that version. `save_now` publishes them, once they are safe."""
        self._unannounced = self._draft()
        self._note_branch("rollback", self._unannounced.version.number, parent)
        return self._unannounced.version.number

    def save_now(self) -> None:
        charts = self._learning.charts
        charts.written(self._saver.collect(wait=True))
        self._checkpoint("running", self._version_to_save())
        charts.written(self._saver.collect(wait=True))
        if draft := self._unannounced:
            self._unannounced = None
            self._publish(draft)
        else:
            self._report()

    def conclude(self) -> bool:
        """Closes the log, and takes what is left in it into a last checkpoint. True if the run finished."""
        learning = self._learning
        state = "finished" if learning.limit_met else "stopped"
        with contextlib.suppress(Stopped):  # without Redis there is still the store
            self._drain()
            self._version_to_save()
        learning.charts.add_row(learning.progress, self._intake.ledger, learning.steps, force=True)
        try:
            learning.charts.written(self._saver.collect(wait=True))
        except Stopped:
            log.debug("The checkpoint before the last one was cut short.")
        try:
            last = self._current() or self._draft()
            self._checkpoint(state, last)
            learning.charts.written(self._saver.collect(wait=True))
        except Stopped:
            raise MqrlError(
                f"Could not save a last checkpoint. {' '.join(self._retrier.problems.values())}"
            ) from None
        with contextlib.suppress(Stopped, Deposed):
            fields = {**self._fields(state), "gate": "finished" if state == "finished" else "closed"}
            # Finishing empties the cache, so the version key must name the version that was just stored.
            version = last.version if state == "finished" else None
            self._retrier.retry("Redis", lambda: self._lease.report(fields, version))
        log.info(
            "Saved at update %s, %s steps.",
            f"{learning.progress.updates:,}",
            f"{learning.steps:,}",
        )
        return state == "finished"

    def close(self) -> None:
        """Waits for the threads, which must not use the token once this process's next tenure has it."""
        self._retrier.abandon()
        self._publisher.close()
        self._saver.close()

    def _drain(self) -> None:
        intake, deadline = self._intake, time.monotonic() + LAST_SEGMENTS_S
        # Collectors that are stopping too are sending what they have.
        while self._retrier.stopping and time.monotonic() < deadline:
            if not intake.read(5):
                hunger = self._retrier.retry("Redis", lambda: self._lease.idle_state(intake.ledger.cursor))
                if hunger and not hunger.promised:
                    break
        self._report({"gate": "closed"})
        while intake.read():
            pass
        intake.reconcile()

    def _note_branch(self, how: str, first: int, parent: int | None) -> None:
        learning = self._learning
        learning.history.branch(
            how, first, self._lease.epoch, parent, learning.progress.updates, learning.steps
        )

    def _open_gate(self) -> None:
        record, ledger = self._learning.record, self._intake.ledger
        ledger.unreported.update(name for name, sender in ledger.senders.items() if sender.dropped)
        self._report(rules(record.config, record.revision, self._queue_bytes))

    def _end_replay(self) -> None:
        self._replay_until = None
        if self._learning.progress.updates != self._inherited_update:
            self._publish()

    def _current(self) -> Draft | None:
        latest = self._publisher.latest
        return latest if latest and latest.version.update == self._learning.progress.updates else None

    def _version_to_save(self) -> Draft:
        is_news = not self.replaying and self._learning.progress.updates != self._inherited_update
        return self._current() or (self._publish() if is_news else self._draft())

    def _draft(self) -> Draft:
        return self._number(self._learning.trainer.weights(), self._learning.progress.updates)

    def _number(self, weights: dict[str, Tensors], update: int) -> Draft:
        self._copying = None  # it is these weights, or older ones
        draft = self._publisher.draft(weights, update)
        self._learning.history.version = draft.version.number
        return draft

    def _publish(self, draft: Draft | None = None) -> Draft:
        draft = draft or self._draft()
        self.version, self._published_at = draft.version.number, time.monotonic()
        self._publisher.publish(draft, self._fields("running"))
        return draft

    def _report(self, more: dict[str, Any] | None = None) -> None:
        fields = {**self._fields("running"), **(more or {})}
        self._retrier.retry("Redis", lambda: self._lease.report(fields))

    def _fields(self, state: str) -> dict[str, Any]:
        self._reported_at, self._reported_drops = time.monotonic(), self._intake.ledger.dropped
        return self._learning.report(state, self.version)

    def _marks(self) -> tuple[int, int, int]:
        return self._learning.progress.updates, self._intake.ledger.seen, self._intake.bytes_read

    def _checkpoint(self, state: str, draft: Draft) -> None:
        learning = self._learning
        self._saved, self._bytes_covered, self._full = self._marks(), self._intake.bytes_read, False
        charts = state != "running" or learning.charts.file_is_due(learning.progress)
        self._saver.start(
            learning.save(state, draft.version.number), self._publisher.store(draft), write_charts=charts
        )
