"""How a learner comes to lead the run: the lease, then the checkpoint, then its own epoch record."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace

from mqrl.broker.connection import Broker
from mqrl.broker.home import redis_id
from mqrl.broker.lease import Lease
from mqrl.broker.standing import has_whole_log
from mqrl.broker.view import look
from mqrl.errors import MqrlError
from mqrl.run.catalog import latest_revision
from mqrl.run.home import require_own_redis
from mqrl.run.learning import Learning
from mqrl.run.salvage import salvage
from mqrl.run.stored.archive import starting_archive
from mqrl.run.stored.best import retire_best
from mqrl.run.stored.checkpoints import newest_checkpoint
from mqrl.run.stored.epochs import Epoch, current_epoch, newest_epoch_number, owned, successor
from mqrl.run.stored.events import event_keys, events_key, write_events
from mqrl.run.tenure import Tenure
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.tensors import load_tensors

log = logging.getLogger(__name__)

STANDBY_POLL_S = 0.1


def take_over(
    learning: Learning, broker: Broker, token: str, on_lease: Callable[[Lease], None]
) -> Tenure | str:
    """Waits as a standby. Returns "finished" or "restart" where there is nothing for this process to lead."""
    objects, retry = learning.objects, learning.patience.retry
    seconds = learning.progress.seconds if learning.epoch else 0.0
    lease = _wait_for_lease(learning, broker, token)
    if lease is None:
        return "finished"
    on_lease(lease)
    before = retry("The store", lambda: current_epoch(objects))
    if before and before.number != learning.epoch:
        retry("Reaching the run", lambda: require_own_redis(objects, broker, before, learning.patience.sleep))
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
    patience, told = learning.patience, False
    patience.retry("Redis", broker.check)
    while True:
        if told and patience.retry("Redis", lambda: look(broker)).finished(learning.record.revision):
            return None
        if lease := patience.retry("Redis", lambda: Lease.acquire(broker, token)):
            return lease
        if not told:
            log.info("Another learner holds the lease. Standing by.")
            told = True
        patience.sleep(STANDBY_POLL_S)


def _recover(learning: Learning, broker: Broker, epoch: Epoch | None) -> list[Bundle]:
    objects, retry = learning.objects, learning.patience.retry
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
            learning.patience.sleep(0)
            learning.trainer.remember([segment])  # type: ignore[attr-defined]
            taken += 1

    learning.patience.retry("The store", take_the_rest)
    log.info("Filled the replay with %s segments of %r.", f"{taken:,}", learning.record.config.start.archive)


def _square_charts(learning: Learning) -> None:
    """Makes the event files end where the checkpoint does, whether its learner wrote them or not."""
    objects, charts = learning.objects, learning.charts
    first_unwritten = events_key(objects, "learner", charts.files + bool(charts.rows))
    objects.store.delete([key for key in event_keys(objects, "learner") if key >= first_unwritten])
    if charts.rows:
        write_events(objects, "learner", charts.files, charts.rows)
        charts.written(len(charts.rows))
