"""Pinned versions. A pin is a copy, so no retention can race with it."""

import contextlib
from dataclasses import dataclass, replace

from mqrl.broker.connection import Broker
from mqrl.broker.versions import current_version
from mqrl.errors import BadInput, Corrupt
from mqrl.run.stored.copies import write_copy
from mqrl.run.stored.epochs import owned
from mqrl.run.stored.policies import redeemed
from mqrl.run.stored.versions import fetch_whole, read_version
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore
from mqrl.wire.tensors import Tensors, dump_tensors, load_tensors


@dataclass(frozen=True)
class Copy:
    """A version in memory, where it lasts while a person is asked about it."""

    bundle: Bundle
    parts: dict[str, bytes]
    trainer: bytes | None  # all that its checkpoint has of the trainer, if one is kept

    @property
    def number(self) -> int:
        return self.bundle.number


def copy_version(objects: RunStore, broker: Broker | None, wanted: str) -> Copy:
    """From the store, or from Redis's cache if it is too new for that."""
    if broker and (newest := current_version(broker)) and wanted.strip() == str(newest.number):
        with contextlib.suppress(Missing, Corrupt):
            return _copy(objects, newest.bundle, fetch_whole(broker, objects, newest))
    return _copy(objects, *read_version(objects, wanted))


def pin(objects: RunStore, copy: Copy) -> None:
    if copy.trainer and not _numbered(objects, "trainers", copy.number):
        parts = {"tensors": copy.trainer}
        objects.write(Bundle.of("trainers", copy.number, copy.bundle.epoch, parts), parts)
    write_copy(objects, replace(copy.bundle, kind="pins"), copy.parts)


def unpin(objects: RunStore, number: int) -> None:
    for kind in ("pins", "trainers"):
        objects.remove(b for b in objects.bundles(kind, half_written=True) if b.number == number)


def outlives_its_pin(objects: RunStore, number: int) -> bool:
    others = (*owned(objects, "versions"), *objects.bundles("best"), *objects.bundles("champions"))
    return any(bundle.number == number for bundle in others)


def read_pinned(objects: RunStore, number: int) -> tuple[Tensors, Tensors | None]:
    """Its weights, and its trainer if that was kept too."""
    if not (pinned := _numbered(objects, "pins", number)):
        raise BadInput(f"Version {number} is no longer pinned.")
    parts = [load_tensors(objects.read(pinned, part)) for part in PARTS["pins"]]
    trainer = _numbered(objects, "trainers", number)
    weights = {name: array for part in parts for name, array in part.items()}
    return weights, load_tensors(objects.read(trainer, "tensors")) if trainer else None


def _copy(objects: RunStore, bundle: Bundle, parts: dict[str, bytes]) -> Copy:
    """Its hashes are those of the parts in hand, which differ where tickets were redeemed."""
    whole = Bundle.of("versions", bundle.number, bundle.epoch, parts)
    return Copy(whole, parts, _trainer(objects, bundle.number))


def _numbered(objects: RunStore, kind: str, number: int) -> Bundle | None:
    return next((bundle for bundle in objects.bundles(kind) if bundle.number == number), None)


def _trainer(objects: RunStore, number: int) -> bytes | None:
    with contextlib.suppress(Missing, Corrupt):
        if kept := _numbered(objects, "trainers", number):
            return objects.read(kept, "tensors")
    for checkpoint in reversed(owned(objects, "checkpoints")):
        with contextlib.suppress(Missing, Corrupt):
            if objects.read_json(checkpoint, "state")["summary"]["version"] == number:
                tensors = load_tensors(redeemed(objects, objects.read(checkpoint, "tensors"), "trainer"))
                return dump_tensors({k: array for k, array in tensors.items() if not k.startswith("held.")})
    return None
