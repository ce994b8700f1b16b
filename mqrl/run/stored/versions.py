"""Finds, reads and pins versions: by the version key, by number, or as latest, best or champion.

A pin is a copy of its version, so no retention can race with it.
"""

import contextlib
from dataclasses import dataclass, replace

from mqrl.broker.connection import Broker
from mqrl.broker.versions import Version, cached_part, current_version
from mqrl.errors import BadInput, Corrupt, MqrlError
from mqrl.run.stored.best import best
from mqrl.run.stored.champions import champions
from mqrl.run.stored.epochs import owned
from mqrl.run.stored.policies import with_stored_policies
from mqrl.store import Missing
from mqrl.store.layout import PARTS, Bundle, RunStore, write_copy
from mqrl.wire.tensors import Tensors, dump_tensors, load_tensors

READ_ATTEMPTS = 5  # a live run's retention may remove a version between the listing and the read


def fetch_part(broker: Broker, objects: RunStore, version: Version, part: str) -> bytes:
    """Returns a version's part, checked, from Redis's cache or else the store. Raises Missing or Corrupt."""
    return cached_part(broker, version, part) or objects.read(_stored(objects, version), part)


def fetch_whole(broker: Broker, objects: RunStore, version: Version) -> dict[str, bytes]:
    """Returns both parts of a published version, with any stored policies that they point to."""
    return {
        p: with_stored_policies(objects, fetch_part(broker, objects, version, p), p)
        for p in PARTS["versions"]
    }


def read_whole(objects: RunStore, bundle: Bundle, part: str) -> bytes:
    """Returns a stored version's part, with any stored policies that it points to."""
    return with_stored_policies(objects, objects.read(bundle, part), part)


def read_version(objects: RunStore, wanted: int | str) -> tuple[Bundle, dict[str, bytes]]:
    """Returns a named or numbered version's bundle and both its parts, from the store alone."""
    failure: Missing | None = None
    for _ in range(READ_ATTEMPTS):
        bundle = find_version(objects, str(wanted).strip().lower())
        try:
            return bundle, {part: read_whole(objects, bundle, part) for part in PARTS["versions"]}
        except Missing as error:
            failure = error
        except Corrupt as error:
            raise _damaged(bundle, error) from None
    raise MqrlError(f"Version {wanted} kept vanishing while it was read: {failure}")


def load_version(objects: RunStore, wanted: int | str) -> tuple[int, Tensors]:
    """Returns a named or numbered version's number, and all its tensors."""
    bundle, parts = read_version(objects, wanted)
    try:
        return bundle.number, {name: a for data in parts.values() for name, a in load_tensors(data).items()}
    except Corrupt as error:
        raise _damaged(bundle, error) from None


def kept_versions(objects: RunStore) -> dict[int, Bundle]:
    """Returns every version that the store has the bytes of, by number."""
    copies = [bundle for kind in ("best", "champions", "pins") for bundle in objects.bundles(kind)]
    bundles = [*owned(objects, "versions"), *copies]
    return {bundle.number: bundle for bundle in bundles}


def find_version(objects: RunStore, wanted: str) -> Bundle:
    """Returns the bundle of latest, best, champion or a number, or raises BadInput that says what is kept."""
    if wanted == "best":
        if leader := best(objects):
            return leader[0]
        raise BadInput(
            f"The run {objects.run!r} has no best version, as no evaluator has scored one. Use latest."
        )
    if wanted == "champion":
        if line := champions(objects):
            return line[-1]
        raise BadInput(f"The run {objects.run!r} has no champion. One comes with self-play and an evaluator.")
    if wanted != "latest" and not (wanted.isdecimal() and len(wanted) < 19):
        raise BadInput(f"A version is a number, latest, best or champion, not {wanted[:40]!r}.")
    if not (stored := owned(objects, "versions")):
        raise BadInput(f"The run {objects.run!r} has no version yet. Train it first.")
    if wanted == "latest":
        return stored[-1]
    by_number = kept_versions(objects)
    if int(wanted) not in by_number:
        kept = ", ".join(
            map(str, sorted({*sorted(by_number)[-20:], *(b.number for b in objects.bundles("pins"))}))
        )
        raise BadInput(f"The store does not keep version {wanted} of {objects.run!r}. It has: {kept}.")
    return by_number[int(wanted)]


def _damaged(bundle: Bundle, error: Corrupt) -> Corrupt:
    return Corrupt(f"Version {bundle.number} is damaged: {error}. Choose another version.")


def _stored(objects: RunStore, version: Version) -> Bundle:
    """Returns a published version's bundle. If the version key lacks its hashes, a listing gives them."""
    if version.hashed:
        return version.bundle
    for bundle in objects.bundles("versions"):
        if bundle.stem == version.bundle.stem:
            return bundle
    raise Missing(f"Version {version.number} is neither in the cache nor in the store.")


@dataclass(frozen=True)
class VersionCopy:
    """A version that is held in memory, so that retention cannot take it while a command asks to confirm."""

    bundle: Bundle
    parts: dict[str, bytes]
    trainer: bytes | None  # all that its checkpoint has of the trainer, if one is kept

    @property
    def number(self) -> int:
        return self.bundle.number


def copy_version(objects: RunStore, broker: Broker | None, wanted: str) -> VersionCopy:
    """Reads a version into memory: from the store, or from Redis's cache if it is too new for that."""
    if broker and (newest := current_version(broker)) and wanted.strip() == str(newest.number):
        with contextlib.suppress(Missing, Corrupt):
            return _copy(objects, newest.bundle, fetch_whole(broker, objects, newest))
    return _copy(objects, *read_version(objects, wanted))


def pin(objects: RunStore, copy: VersionCopy) -> None:
    """Keeps a version until it is unpinned, with its trainer if the copy has one."""
    if copy.trainer and not _numbered(objects, "trainers", copy.number):
        parts = {"tensors": copy.trainer}
        objects.write(Bundle.of("trainers", copy.number, copy.bundle.epoch, parts), parts)
    write_copy(objects, replace(copy.bundle, kind="pins"), copy.parts)


def unpin(objects: RunStore, number: int) -> None:
    for kind in ("pins", "trainers"):
        objects.remove(b for b in objects.bundles(kind, half_written=True) if b.number == number)


def outlives_its_pin(objects: RunStore, number: int) -> bool:
    """Returns whether the store keeps the version for another reason than its pin."""
    others = (*owned(objects, "versions"), *objects.bundles("best"), *objects.bundles("champions"))
    return any(bundle.number == number for bundle in others)


def read_pinned(objects: RunStore, number: int) -> tuple[Tensors, Tensors | None]:
    """Returns a pinned version's weights, and its trainer if that was kept too."""
    if not (pinned := _numbered(objects, "pins", number)):
        raise BadInput(f"Version {number} is no longer pinned.")
    parts = [load_tensors(objects.read(pinned, part)) for part in PARTS["pins"]]
    trainer = _numbered(objects, "trainers", number)
    weights = {name: array for part in parts for name, array in part.items()}
    return weights, load_tensors(objects.read(trainer, "tensors")) if trainer else None


def _copy(objects: RunStore, bundle: Bundle, parts: dict[str, bytes]) -> VersionCopy:
    """Returns a copy that is hashed afresh, since its parts may have policies in place of pointers."""
    whole = Bundle.of("versions", bundle.number, bundle.epoch, parts)
    return VersionCopy(whole, parts, _trainer(objects, bundle.number))


def _numbered(objects: RunStore, kind: str, number: int) -> Bundle | None:
    return next((bundle for bundle in objects.bundles(kind) if bundle.number == number), None)


def _trainer(objects: RunStore, number: int) -> bytes | None:
    """Returns the trainer's tensors at that version, if a pin or a checkpoint has them."""
    with contextlib.suppress(Missing, Corrupt):
        if kept := _numbered(objects, "trainers", number):
            return objects.read(kept, "tensors")
    for checkpoint in reversed(owned(objects, "checkpoints")):
        with contextlib.suppress(Missing, Corrupt):
            if objects.read_json(checkpoint, "state")["summary"]["version"] == number:
                tensors = load_tensors(
                    with_stored_policies(objects, objects.read(checkpoint, "tensors"), "trainer")
                )
                return dump_tensors({k: array for k, array in tensors.items() if not k.startswith("held.")})
    return None
