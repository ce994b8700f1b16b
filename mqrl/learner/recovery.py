"""How a learner comes to lead the run: the lease, then the checkpoint, then its own epoch record.

Going on from a version when a run has no checkpoint left, so that nothing trained is lost with it.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace

from mqrl.broker.connection import Broker
from mqrl.broker.home import redis_id
from mqrl.broker.lease import Lease
from mqrl.broker.versions import current_version
from mqrl.broker.view import has_whole_log, read_totals, read_view
from mqrl.errors import Corrupt, MqrlError
from mqrl.learner.state import Learning
from mqrl.learner.tenure import Tenure
from mqrl.run.catalog import latest_revision
from mqrl.run.home import require_own_redis
from mqrl.run.ledger import Ledger, Sender
from mqrl.run.stored.best import retire_best
from mqrl.run.stored.checkpoints import newest_checkpoint
from mqrl.run.stored.epochs import Epoch, current_epoch, newest_epoch_number, owned, successor
from mqrl.run.stored.events import event_keys, events_key, read_events, write_events
from mqrl.run.stored.increments import starting_archive
from mqrl.run.stored.versions import VersionCopy, kept_versions, pin, read_whole
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore
from mqrl.wire.tensors import load_tensors

log = logging.getLogger(__name__)


STANDBY_POLL_S = 0.1


def take_over(
    learning: Learning, broker: Broker, token: str, on_lease: Callable[[Lease], None]
) -> Tenure | str:
    """Waits as a standby. Returns "finished" or "restart" where there is nothing for this process to lead."""
    objects, retry = learning.objects, learning.retrier.retry
    seconds = learning.progress.seconds if learning.epoch else 0.0
    lease = _wait_for_lease(learning, broker, token)
    if lease is None:
        return "finished"
    on_lease(lease)
    before = retry("The store", lambda: current_epoch(objects))
    if before and before.number != learning.epoch:
        retry("Reaching the run", lambda: require_own_redis(objects, broker, before, learning.retrier.sleep))
    if before and before.number >= lease.epoch:  # the store has seen an epoch that Redis has not
        stored = before.number
        if not (lease := retry("Redis", lambda: Lease.acquire(broker, token, stored))):
            return "restart"
    if retry("The store", lambda: latest_revision(objects)) > learning.record.revision:
        return "restart"

    learning.progress.resume_clock(seconds)
    if learning.epoch is None:
        checkpoints = _recover(learning, broker, before)
    elif before is None or before.number != learning.epoch:
        return "restart"  # another learner has led since, so what this one has in memory is a dead end
    else:
        log.info("Redis had lost the lease. Going on from update %d, in memory.", learning.progress.updates)
        checkpoints = retry("The store", lambda: owned(objects, "checkpoints", before))

    number, here = lease.epoch, retry("Redis", lambda: redis_id(broker))
    epoch = retry("The store", lambda: successor(objects, before, number, checkpoints, here))
    retry("The store", lambda: epoch.write(objects))
    recovered, learning.epoch = learning.epoch is None, epoch.number
    lease = replace(lease, stored_epoch=lambda: newest_epoch_number(objects))
    retry("Redis", lease.confirm)
    if recovered and learning.history.version is None:  # it starts from the very beginning
        retry("Redis", lambda: lease.report({"whole_log": 1}))
    if recovered:
        retry("The store", lambda: _square_charts(learning))
    if recovered and learning.record.task:  # the command that changed the task may have been killed
        retry("The store", lambda: retire_best(objects, learning.record.task))
    return Tenure(learning, lease, epoch)


def _wait_for_lease(learning: Learning, broker: Broker, token: str) -> Lease | None:
    retrier, told = learning.retrier, False
    retrier.retry("Redis", broker.check)
    while True:
        if told and retrier.retry("Redis", lambda: read_view(broker)).finished(learning.record.revision):
            return None
        if lease := retrier.retry("Redis", lambda: Lease.acquire(broker, token)):
            return lease
        if not told:
            log.info("Another learner holds the lease. Standing by.")
            told = True
        retrier.sleep(STANDBY_POLL_S)


def _recover(learning: Learning, broker: Broker, epoch: Epoch | None) -> list[Bundle]:
    objects, retry = learning.objects, learning.retrier.retry
    checkpoint, sound = retry("The store", lambda: newest_checkpoint(objects, epoch))
    if checkpoint:
        learning.restore(checkpoint)
        log.info(
            "Resuming at update %s, %s steps.",
            f"{learning.progress.updates:,}",
            f"{learning.steps:,}",
        )
        if learning.record.config.offline and (replay := learning.trainer.replay) and not replay.steps:
            _fill_replay(learning)  # its one increment is damaged, and no collector will bring new steps
        return sound
    # A learner that died before its first checkpoint left a log from which its updates can be repeated.
    repeatable = retry("Redis", lambda: has_whole_log(broker))
    salvaged = epoch and not repeatable and salvage(learning, broker)
    if learning.record.config.starts_from_weights and not salvaged:
        learning.trainer.load_weights(load_tensors(retry("The store", lambda: _starting_weights(objects))))
    if learning.record.config.start.archive:
        _fill_replay(learning)
    return sound


def _starting_weights(objects: RunStore) -> bytes:
    if not (found := objects.bundles("start")):
        raise MqrlError(
            f"The weights that the run {objects.run!r} is to start from are gone from its start/ folder. "
            "Restore that, or record the run again under another --run."
        )
    return objects.read(found[-1], "weights")


def _fill_replay(learning: Learning) -> None:
    taken = 0

    def take_the_rest() -> None:
        nonlocal taken
        for segment in itertools.islice(
            starting_archive(learning.objects.store, learning.record), taken, None
        ):
            learning.retrier.sleep(0)
            learning.trainer.remember([segment])
            taken += 1

    learning.retrier.retry("The store", take_the_rest)
    log.info("Filled the replay with %s segments of %r.", f"{taken:,}", learning.record.config.start.archive)


def _square_charts(learning: Learning) -> None:
    """Makes the event files end where the checkpoint does, whether its learner wrote them or not."""
    objects, charts = learning.objects, learning.charts
    first_unwritten = events_key(objects, "learner", charts.files + bool(charts.rows))
    objects.store.delete([key for key in event_keys(objects, "learner") if key >= first_unwritten])
    if charts.rows:
        write_events(objects, "learner", charts.files, charts.rows)
        charts.written(len(charts.rows))


def salvage(learning: Learning, broker: Broker) -> bool:
    """Loads the newest sound version. False if the store has none that was trained."""
    objects, retry = learning.objects, learning.retrier.retry
    if not (copy := retry("The store", lambda: _newest_trained(objects))):
        return False
    learning.trainer.load_weights(
        {n: a for data in copy.parts.values() for n, a in load_tensors(data).items()}
    )
    retry(
        "The store", lambda: pin(objects, copy)
    )  # a new optimiser or critic may spoil these weights at first
    learning.history.version = copy.number

    steps, learning.charts.files = retry("The store", lambda: _charted(objects))
    books, published = retry("Redis", lambda: (read_totals(broker), current_version(broker)))
    # Which of the log's entries are in these weights cannot be told, and none may count twice.
    senders, seen = (
        {name: Sender(*place) for name, place in books.senders.items()},
        max(books.produced, steps),
    )
    if not learning.record.config.offline:
        learning.intake.ledger = Ledger(books.last_id, senders, seen, consumed=steps, lost=seen - steps)
    updates = max(steps // learning.record.config.batch_size, published.update + 1 if published else 1)
    learning.progress.updates = learning.intake.fresh_from = updates
    if archived := retry("The store", lambda: objects.bundles("archive")):
        learning.bulk.continue_archive(archived[-1])
    log.warning(
        "The run has no checkpoint, so it goes on from version %d, which is now pinned, at about %s steps. "
        "The optimiser's state, the recent returns%s and the queued steps are gone.",
        copy.number,
        f"{steps:,}",
        ", the replay" if learning.trainer.replay else "",
    )
    return True


def _newest_trained(objects: RunStore) -> VersionCopy | None:
    """Version 0 is published before the first update."""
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
    """The steps that the learner's charts reach, and the number for its next file."""
    numbers = (key.rpartition(".")[2] for key in event_keys(objects, "learner"))
    files = max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)
    return max((row["step"] for row in read_events(objects, "learner")), default=0), files
