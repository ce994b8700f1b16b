"""Finds what the store no longer needs, for the learner after a checkpoint and for `mqrl versions gc`."""

import contextlib
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import Deposed
from mqrl.config.settings import Config
from mqrl.errors import Corrupt, MqrlError
from mqrl.run.stored.checkpoints import newest_checkpoint
from mqrl.run.stored.epochs import Epoch, current_epoch, newest_epoch_number
from mqrl.run.stored.increments import newest_first
from mqrl.run.stored.policies import expired_policies
from mqrl.store import Missing
from mqrl.store.layout import (
    Bundle,
    Reference,
    RunStore,
    find_leftovers,
    list_segments,
    remove_leftovers,
    remove_segments,
)

ORPHAN_AFTER_S = 3600


def expired_bundles(objects: RunStore, epoch: Epoch, config: Config) -> list[Bundle]:
    """Lists old epoch records, versions and checkpoints, and what earlier learners left unfinished or late.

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
    """Lists the stored segments that a checkpoint with this `intake` covers, and old ones never pushed."""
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


@dataclass(frozen=True)
class Garbage:
    """What `mqrl versions gc` removes: what retention would, and what killed processes left behind."""

    epoch: int
    bundles: list[Bundle]
    segments: list[Reference]
    leftovers: list[Bundle]

    @property
    def counts(self) -> dict[str, int]:
        """The number of bundles and segments, by kind."""
        others = Counter(segments=len(self.segments), leftovers=len(self.leftovers))
        return dict(Counter(bundle.kind for bundle in self.bundles) + others)

    def remove(self, objects: RunStore) -> None:
        if newest_epoch_number(objects) != self.epoch:
            raise MqrlError("A new learner took over meanwhile, so nothing was removed. Try again.")
        objects.remove(self.bundles)
        remove_segments(objects, self.segments)
        remove_leftovers(objects, self.leftovers)


def find_garbage(objects: RunStore, config: Config, keep: int | None, published: int | None) -> Garbage:
    """Returns what can be removed, even beside a living learner. `keep` stands in for `publish.keep`."""
    leftovers, epoch = find_leftovers(objects), current_epoch(objects)
    checkpoint, sound = newest_checkpoint(objects, epoch)
    if not (epoch and checkpoint):
        return Garbage(newest_epoch_number(objects), [], [], leftovers)
    state, newest = checkpoint.state, sound[-1]
    if keep is not None:
        config = config.model_copy(update={"publish": config.publish.model_copy(update={"keep": keep})})
    try:
        expired = expired_bundles(objects, epoch, config)
    except Deposed:
        raise MqrlError("A new learner is taking over, so nothing was removed. Try again.") from None
    # What is newer than the newest sound checkpoint may be all that a collector or a recovery has.
    needed = {"versions": min(state["summary"]["version"], published or state["summary"]["version"])}
    bundles = [
        bundle
        for bundle in expired
        if bundle != newest and not (epoch.owns(bundle) and bundle.number >= needed.get(bundle.kind, 2**63))
    ]
    for kind in ("replay", "archive"):
        with contextlib.suppress(Missing, Corrupt):  # what lies behind a broken link cannot be told
            chain = {bundle.stem for bundle, _ in newest_first(objects, state[kind])}
            bundles += [
                bundle
                for bundle in objects.bundles(kind, half_written=True)
                if bundle.epoch < newest.epoch
                and bundle.number >= state[kind]["oldest"]
                and bundle.stem not in chain
            ]
    return Garbage(epoch.number, bundles, expired_segments(objects, state["intake"]), leftovers)
