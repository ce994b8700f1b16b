"""Which versions and checkpoints belong to the run, when a deposed learner may still be uploading.

A learner that takes over writes an epoch record, which lists all that it inherits. From then on the run
consists of that list and of what carries the new epoch in its key. The record's own number is the end
of the block of version numbers that the learner may use.
"""

import contextlib
from dataclasses import dataclass, replace

from mqrl.errors import Corrupt
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore

BLOCK = 1000


@dataclass(frozen=True)
class Epoch:
    """One learner's time as the leader, as its record in the store describes it."""

    number: int
    end_version: int  # the first number after its block
    inherited: dict[str, list[str]] | None  # stems by kind; None if the record is damaged or gone
    redis: str | None = None  # the id of the Redis that its learner led on

    def owns(self, bundle: Bundle) -> bool:
        """Returns whether a version or checkpoint belongs to the run: it is of this epoch, or inherited."""
        if bundle.epoch >= self.number or self.inherited is None:
            return bundle.epoch <= self.number
        return bundle.stem in self.inherited[bundle.kind]

    def extended(self) -> "Epoch":
        """Returns the same epoch with another block of version numbers."""
        return replace(self, end_version=self.end_version + BLOCK)

    def write(self, objects: RunStore) -> None:
        fields = {"inherited": self.inherited, "redis": self.redis}
        objects.write_json("epochs", self.end_version, self.number, fields)


def current_epoch(objects: RunStore) -> Epoch | None:
    """Returns the newest learner's epoch, or None if no learner has led the run yet."""
    while records := objects.bundles("epochs"):
        try:
            data = objects.read_json(records[-1], "record")
        except Missing:
            continue  # its learner has just replaced it
        except Corrupt:
            data = {"inherited": None}
        # A deposed learner may have reserved further than the newest one did.
        end_version = max(record.number for record in records)
        return Epoch(records[-1].epoch, end_version, data["inherited"], data.get("redis"))
    return _inferred_epoch(objects)


def newest_epoch_number(objects: RunStore) -> int:
    if records := objects.bundles("epochs"):
        return records[-1].epoch
    return epoch.number if (epoch := _inferred_epoch(objects)) else 0


def owned(objects: RunStore, kind: str, epoch: Epoch | None = None) -> list[Bundle]:
    """Lists the versions or the checkpoints that belong to the run, oldest first."""
    epoch = epoch or current_epoch(objects)
    return [bundle for bundle in objects.bundles(kind) if epoch and epoch.owns(bundle)]


def successor(
    objects: RunStore, before: Epoch | None, number: int, checkpoints: list[Bundle], redis: str | None
) -> Epoch:
    """Returns the epoch after `before`, not yet written. Call it with the lease held.

    `checkpoints` end with the one that the learner loaded. Listing them anew could find a late upload.
    """
    versions = owned(objects, "versions", before) if before else []
    inherited = {"checkpoints": [b.stem for b in checkpoints], "versions": [b.stem for b in versions]}
    if before is None:
        return Epoch(number, BLOCK, inherited, redis or None)
    return Epoch(number, before.end_version + BLOCK, inherited, redis or before.redis)


def _inferred_epoch(objects: RunStore) -> Epoch | None:
    """Returns an epoch that owns all that is in the store, for a run whose epoch records are gone.

    It is None if the store has nothing of a learner's.
    """
    present = {key.split("/")[1] for key in objects.store.keys(objects.run)}
    kinds = present & {"checkpoints", "versions", "best", "pins", "champions", "scores"}
    if not (found := [bundle for kind in kinds for bundle in objects.bundles(kind, half_written=True)]):
        return None
    number = max((bundle.epoch for bundle in found if bundle.kind != "champions"), default=0)
    highest = max((bundle.number for bundle in found if bundle.kind != "checkpoints"), default=0)
    if checkpoints := [bundle for bundle in found if bundle.kind == "checkpoints" and bundle.whole]:
        with contextlib.suppress(Missing, Corrupt):
            highest = max(highest, objects.read_json(checkpoints[-1], "state")["summary"]["version"])
    # A block further, since its learner may have published versions that never reached the store.
    return Epoch(number, (highest // BLOCK + 2) * BLOCK, None)
