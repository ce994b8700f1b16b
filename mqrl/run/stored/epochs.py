"""Which versions and checkpoints belong to the run, when a deposed learner may still be uploading.

A learner that takes over writes an epoch record, which lists all that it inherits. From then on the run
consists of that list and of what carries the new epoch in its key. The record's own number is the end
of the block of version numbers that the learner may use.
"""

from dataclasses import dataclass, replace

from mqrl.errors import Corrupt
from mqrl.store import Missing
from mqrl.store.layout import Bundle, RunStore

BLOCK = 1000


@dataclass(frozen=True)
class Epoch:
    number: int
    end_version: int  # the first number after its block
    inherited: dict[str, list[str]] | None  # stems by kind; None if the record is damaged

    def owns(self, bundle: Bundle) -> bool:
        if bundle.epoch >= self.number or self.inherited is None:
            return bundle.epoch <= self.number
        return bundle.stem in self.inherited[bundle.kind]

    def extended(self) -> "Epoch":
        return replace(self, end_version=self.end_version + BLOCK)

    def write(self, objects: RunStore) -> None:
        objects.write_json("epochs", self.end_version, self.number, {"inherited": self.inherited})


def current_epoch(objects: RunStore) -> Epoch | None:
    while records := objects.bundles("epochs"):
        try:
            data = objects.read_json(records[-1], "record")
        except Missing:
            continue  # its learner has just replaced it
        except Corrupt:
            data = {"inherited": None}
        # A deposed learner may have reserved further than the newest one did.
        return Epoch(records[-1].epoch, max(record.number for record in records), data["inherited"])
    return None


def newest_epoch_number(objects: RunStore) -> int:
    return max((record.epoch for record in objects.bundles("epochs")), default=0)


def owned(objects: RunStore, kind: str, epoch: Epoch | None = None) -> list[Bundle]:
    """The run's versions or checkpoints, oldest first."""
    epoch = epoch or current_epoch(objects)
    return [bundle for bundle in objects.bundles(kind) if epoch and epoch.owns(bundle)]


def successor(objects: RunStore, before: Epoch | None, number: int, checkpoints: list[Bundle]) -> Epoch:
    """The epoch after `before`, not yet written. Call it with the lease held.

    `checkpoints` end with the one that the learner loaded. Listing them anew could find a late upload.
    """
    versions = owned(objects, "versions", before) if before else []
    inherited = {"checkpoints": [b.stem for b in checkpoints], "versions": [b.stem for b in versions]}
    return Epoch(number, (before.end_version if before else 0) + BLOCK, inherited)
