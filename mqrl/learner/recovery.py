"""How a learner comes to lead the run: the lease, then the checkpoint, then an epoch record of its own."""

import contextlib
import itertools
import logging
from dataclasses import replace

from mqrl.broker.home import redis_id
from mqrl.broker.lease import Lease
from mqrl.broker.versions import current_version
from mqrl.broker.view import has_whole_log, read_totals, read_view
from mqrl.errors import Corrupt, MqrlError
from mqrl.learner.state import LearnerState
from mqrl.run.catalog import Edition, latest_revision
from mqrl.run.changes import read_edition
from mqrl.run.home import require_own_redis
from mqrl.run.record import Record
from mqrl.run.stored.best import present_task, retire_best
from mqrl.run.stored.checkpoints import newest_checkpoint
from mqrl.run.stored.epochs import Epoch, current_epoch, newest_epoch_number, owned, successor
from mqrl.run.stored.events import event_keys, read_events
from mqrl.run.stored.increments import starting_archive
from mqrl.run.stored.versions import VersionCopy, kept_versions, pin, read_whole
from mqrl.run.worker import Job
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore
from mqrl.wire.tensors import load_tensors

log = logging.getLogger(__name__)

STANDBY_POLL_S = 0.1


class Recovery:
    """One attempt to take over the run. The loop calls its public methods in the order that they stand in."""

    def __init__(self, job: Job, state: LearnerState) -> None:
        self._objects, self._record, self._broker, self._token = (
            job.objects,
            job.record,
            job.broker,
            job.worker,
        )
        self._state, self._retry, self._sleep = state, job.retrier.retry, job.retrier.sleep
        self._has_led = bool(state.epoch)  # and so has a state in memory
        self._before: Epoch | None = None  # the newest epoch in the store
        self._checkpoints: list[Bundle] = []  # those that the new epoch inherits

    def wait_for_lease(self) -> Lease | None:
        """Stands by while another learner holds the lease. Returns None if that one finishes the run."""
        broker, told = self._broker, False
        self._retry("Redis", broker.check)
        while True:
            if told and self._retry("Redis", lambda: read_view(broker)).finished(self._record.revision):
                return None
            if lease := self._retry("Redis", lambda: Lease.acquire(broker, self._token)):
                return lease
            if not told:
                log.info("Another learner holds the lease. Standing by.")
                told = True
            self._sleep(STANDBY_POLL_S)

    def check_against_store(self, lease: Lease) -> Lease | None:
        """Returns a lease that is newer than every epoch in the store, or None if this process must restart.

        It must if the settings have changed, or if another learner has led since this one last did: what it
        has in memory is then a dead end.
        """
        objects, broker, retry = self._objects, self._broker, self._retry
        before = self._before = retry("The store", lambda: current_epoch(objects))
        if before and before.number != self._state.epoch:
            retry("Reaching the run", lambda: require_own_redis(objects, broker, before, self._sleep))
        newest: Lease | None = lease
        if before and before.number >= lease.epoch:  # the store has seen an epoch that Redis has not
            newest = retry("Redis", lambda: Lease.acquire(broker, self._token, before.number))
        if not newest or retry("The store", lambda: latest_revision(objects)) > self._record.revision:
            return None
        return None if self._has_led and (not before or before.number != self._state.epoch) else newest

    def restore(self) -> None:
        """Loads the newest sound checkpoint, unless this process has a later state in memory."""
        objects, state, before = self._objects, self._state, self._before
        if self._has_led:
            log.info("Redis had lost the lease. Going on from update %d, in memory.", state.updates)
            self._checkpoints = self._retry("The store", lambda: owned(objects, "checkpoints", before))
            return
        checkpoint, self._checkpoints = self._retry("The store", lambda: newest_checkpoint(objects, before))
        summary = checkpoint.state["summary"] if checkpoint else {}
        saved = summary.get("revision", 0), summary.get("changes", 0)
        # Lost updates are repeated under the settings that they had. Later changes are then orders to do.
        start = saved if saved[0] == self._record.revision else (self._record.revision, 0)
        if start != state.record.edition and (earlier := self._read(start)):
            state.apply_settings(earlier)
        if not checkpoint:
            self._start_without_checkpoint()
            return
        state.restore(checkpoint)
        if saved != start and (then := self._read(saved)) and (now := self._read(start)):
            state.note_change(then, now)
        log.info("Resuming at update %s, %s steps.", f"{state.updates:,}", f"{state.steps:,}")
        is_of_archive = self._record.config.offline and self._record.config.start.archive
        if is_of_archive and (replay := state.trainer.replay) and not replay.steps:
            self._fill_replay()  # its one increment is damaged, and no collector will bring new steps

    def begin_epoch(self, lease: Lease) -> tuple[Lease, Epoch]:
        """Stores the epoch record, which lists what this learner inherits, and then tidies up the store.

        The lease is confirmed in between, so a learner that was frozen meanwhile changes nothing more.
        """
        objects, state, retry = self._objects, self._state, self._retry
        number, here = lease.epoch, retry("Redis", lambda: redis_id(self._broker))
        epoch = retry("The store", lambda: successor(objects, self._before, number, self._checkpoints, here))
        retry("The store", lambda: epoch.write(objects))
        state.begin_epoch(number)
        lease = replace(lease, stored_epoch=lambda: newest_epoch_number(objects))
        retry("Redis", lease.confirm)
        if not self._has_led:
            if state.last_version is None:  # it starts from the very beginning
                retry("Redis", lambda: lease.report({"whole_log": 1}))
            retry("The store", lambda: state.charts.rewind_files(objects))
            if state.record.task:  # the command that changed the task may have been killed
                retry("The store", lambda: retire_best(objects, present_task(objects)))
        return lease, epoch

    def _read(self, edition: Edition) -> Record | None:
        """Returns an earlier record, unless it has been deleted or damaged."""
        with contextlib.suppress(Missing, Corrupt):
            return self._retry("The store", lambda: read_edition(self._objects, edition))
        return None

    def _start_without_checkpoint(self) -> None:
        config = self._record.config
        # A learner that died before its first checkpoint left a log from which its updates can be repeated.
        repeatable = self._retry("Redis", lambda: has_whole_log(self._broker))
        salvaged = self._before and not repeatable and self._salvage()
        if config.starts_from_weights and not salvaged:
            weights = self._retry("The store", lambda: _starting_weights(self._objects))
            self._state.trainer.load_weights(load_tensors(weights))
        if config.start.archive:
            self._fill_replay()
        if not salvaged:
            self._state.demos.start_afresh()

    def _salvage(self) -> bool:
        """Goes on from the newest sound version, so that nothing trained is lost with the checkpoints.

        Returns False if the store has no version that was trained.
        """
        objects, broker, state, retry = self._objects, self._broker, self._state, self._retry
        if not (copy := retry("The store", lambda: _newest_trained(objects))):
            return False
        state.trainer.load_weights(
            weights := {n: a for d in copy.parts.values() for n, a in load_tensors(d).items()}
        )
        state.demos.salvage(weights)
        retry("The store", lambda: pin(objects, copy))  # a new optimiser or critic may spoil them at first
        steps, chart_files = retry("The store", lambda: _charted(objects))
        totals, published = retry("Redis", lambda: (read_totals(broker), current_version(broker)))
        state.salvage(copy.number, steps, chart_files, totals, published.update if published else 0)
        if archived := retry("The store", lambda: objects.bundles("archive")):
            state.increments.continue_archive(archived[-1])
        log.warning(
            "The run has no checkpoint, so it goes on from version %d, which is now pinned, at about %s "
            "steps. The optimiser's state, the recent returns%s and the queued steps are gone.",
            copy.number,
            f"{steps:,}",
            ", the replay" if state.trainer.replay else "",
        )
        return True

    def _fill_replay(self) -> None:
        """Adds the segments of `start.archive`. After an outage it goes on from where it was."""
        record, taken = self._record, 0

        def take_the_rest() -> None:
            nonlocal taken
            for segment in itertools.islice(starting_archive(self._objects.store, record), taken, None):
                self._sleep(0)
                self._state.trainer.remember([segment])
                taken += 1

        self._retry("The store", take_the_rest)
        log.info("Filled the replay with %s segments of %r.", f"{taken:,}", record.config.start.archive)


def _starting_weights(objects: RunStore) -> bytes:
    if not (found := objects.bundles("start")):
        raise MqrlError(
            f"The weights that the run {objects.run!r} is to start from are gone from its start/ folder. "
            "Restore that, or record the run again under another --run."
        )
    return objects.read(found[-1], "weights")


def _newest_trained(objects: RunStore) -> VersionCopy | None:
    """Returns the newest sound version other than 0, which is published before the first update."""
    kept = [bundle for number, bundle in sorted(kept_versions(objects).items(), reverse=True) if number]
    for bundle in kept:
        with contextlib.suppress(Missing, Corrupt):
            parts = {part: read_whole(objects, bundle, part) for part in PARTS["versions"]}
            return VersionCopy(Bundle.of("versions", bundle.number, bundle.epoch, parts), parts, None)
    if kept:
        raise Corrupt(
            f"The run {objects.run!r} has no checkpoint, and each of its versions is damaged or lacks its "
            "policies/. Restore one, or pick another --run."
        )
    return None


def _charted(objects: RunStore) -> tuple[int, int]:
    """Returns the steps that the learner's charts reach, and the number for its next file."""
    numbers = (key.rpartition(".")[2] for key in event_keys(objects, "learner"))
    files = max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)
    return max((row["step"] for row in read_events(objects, "learner")), default=0), files
