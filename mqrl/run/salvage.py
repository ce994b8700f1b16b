"""Going on from a version when a run has no checkpoint left, so that nothing trained is lost with it."""

import contextlib
import logging

from mqrl.broker.connection import Broker
from mqrl.broker.versions import current_version
from mqrl.broker.view import read_books
from mqrl.errors import Corrupt
from mqrl.run.learning import Learning
from mqrl.run.ledger import Ledger, Sender
from mqrl.run.stored.events import event_keys, read_events
from mqrl.run.stored.pins import Copy, pin
from mqrl.run.stored.versions import kept_versions, read_whole
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore
from mqrl.wire.tensors import load_tensors

log = logging.getLogger(__name__)


def salvage(learning: Learning, broker: Broker) -> bool:
    """Loads the newest sound version. False if the store has none that was trained."""
    objects, retry = learning.objects, learning.patience.retry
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
    books, published = retry("Redis", lambda: (read_books(broker), current_version(broker)))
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


def _newest_trained(objects: RunStore) -> Copy | None:
    """Version 0 is published before the first update."""
    kept = [bundle for number, bundle in sorted(kept_versions(objects).items(), reverse=True) if number]
    for bundle in kept:
        with contextlib.suppress(Missing, Corrupt):
            parts = {part: read_whole(objects, bundle, part) for part in PARTS["versions"]}
            return Copy(Bundle.of("versions", bundle.number, bundle.epoch, parts), parts, None)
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
