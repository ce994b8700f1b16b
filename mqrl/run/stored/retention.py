"""What the store no longer needs."""

import time
from typing import Any

from mqrl.broker.connection import Deposed
from mqrl.config.settings import Config
from mqrl.run.stored.epochs import Epoch
from mqrl.run.stored.shelf import expired_policies
from mqrl.store.layout import Bundle, RunStore
from mqrl.store.references import Reference, list_segments

ORPHAN_AFTER_S = 3600


def expired_bundles(objects: RunStore, epoch: Epoch, config: Config) -> list[Bundle]:
    """Old epoch records, versions and checkpoints, and whatever earlier learners left half done or too late.

    List them before proving the lease and remove them after: a learner that freezes in between then removes
    nothing that its successor needs.
    """
    records = objects.bundles("epochs")
    if records and records[-1].epoch > epoch.number:
        raise Deposed("the store has a newer epoch")
    furthest = max(records, key=lambda record: record.number, default=None)
    expired = [record for record in records[:-1] if record is not furthest]
    for kind, keep in (("versions", config.publish.keep), ("checkpoints", config.checkpoint.keep)):
        found = objects.bundles(kind, half_written=True)
        expired += [bundle for bundle in found if bundle.whole and epoch.owns(bundle)][:-keep]
        expired += [b for b in found if b.epoch < epoch.number and not (b.whole and epoch.owns(b))]
    return expired + (expired_policies(objects, epoch) if config.policies else [])


def expired_segments(objects: RunStore, intake: dict[str, Any]) -> list[Reference]:
    """Referenced segments that a checkpoint with this `intake` covers, and those never pushed."""
    held, senders = {entry["ref"] for entry in intake["held"]}, intake["ledger"]["senders"]

    def is_expired(reference: Reference) -> bool:
        if sender := senders.get(reference.sender):
            return bool(reference.seq <= sender["seq"])
        return reference.written_s < time.time() - ORPHAN_AFTER_S

    return [
        reference
        for reference in list_segments(objects)
        if reference.name not in held and is_expired(reference)
    ]
