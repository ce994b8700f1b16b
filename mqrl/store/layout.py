"""Where a run's objects lie in the store, and how they are written, listed and checked.

Nearly everything is a bundle: a few immutable parts under `RUN/KIND/NUMBER-EPOCH.PART.SHA256.SUFFIX`. A
bundle exists once all its parts do, and each read checks the hash in the key. docs/formats.md specifies what
each kind holds.

A segment that is too large for Redis lies under `RUN/segments/SENDER-SEQ-SECONDS.SHA256.msgpack`.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mqrl.errors import Corrupt, NewerFormat, require_format
from mqrl.store.backend import Store

FORMAT = 1

PARTS = {
    "config": {"record": "json"},  # numbered by revision; its epoch counts the live changes to that
    "code": {"files": "zip"},  # numbered by the revision that shipped it
    "epochs": {"record": "json"},  # numbered by the end of its block of version numbers
    "versions": {"acting": "safetensors", "rest": "safetensors"},
    "checkpoints": {"tensors": "safetensors", "state": "json"},
    "replay": {"tensors": "safetensors", "link": "json"},  # increments, numbered along their chain
    "archive": {"tensors": "safetensors", "link": "json"},  # likewise
    "demos": {"tensors": "safetensors", "link": "json"},  # likewise
    "start": {"weights": "safetensors"},  # a copy of another run's version, under its number there
    "graphs": {"graphs": "msgpack"},  # by the network's place among the run's; its epoch is the revision
    "scale": {"order": "json"},  # what `mqrl scale` last said, numbered by order
    "pins": {"acting": "safetensors", "rest": "safetensors"},  # copies of versions
    "trainers": {"tensors": "safetensors"},  # of a pinned version: the trainer, from its checkpoint
    "orders": {"order": "json"},  # in the order of their epochs, which are times; the number is random
    # Numbered by version; the epoch is its place in the line of champions.
    "champions": {"acting": "safetensors", "rest": "safetensors", "record": "json"},
    # A policy that the policy map has moved out of memory. The epoch is a time, and the number is random.
    "policies": {"acting": "safetensors", "rest": "safetensors", "trainer": "safetensors"},
    "scores": {"score": "json"},  # numbered by version
    "best": {"acting": "safetensors", "rest": "safetensors", "score": "json"},
}

_NAME = re.compile(r"(\d+)-(\d+)\.([a-z]+)\.([0-9a-f]{64})\.([a-z]+)")

_SEGMENT_NAME = re.compile(r"([0-9a-z]{1,32})-(\d{1,18})-(\d{1,18})\.([0-9a-f]{64})\.msgpack")

COPIES = ("champions", "best", "pins", "trainers")  # the kinds that are copied from a version or checkpoint


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def to_json(fields: Mapping[str, Any]) -> bytes:
    """Returns the fields as JSON, with the number of the format."""
    return json.dumps({"format": FORMAT, **fields}, allow_nan=False).encode()


@dataclass(frozen=True)
class Bundle:
    """Names a stored bundle. It holds the hashes of the parts, and not their bytes."""

    kind: str
    number: int
    epoch: int
    hashes: dict[str, str]  # by part

    @classmethod
    def of(cls, kind: str, number: int, epoch: int, parts: Mapping[str, bytes]) -> "Bundle":
        """Returns the name that a bundle of these parts has."""
        return cls(kind, number, epoch, {part: sha256(data) for part, data in parts.items()})

    @property
    def stem(self) -> str:
        return f"{self.number:010d}-{self.epoch}"

    @property
    def whole(self) -> bool:
        """Whether it has every part of its kind, as opposed to being half written."""
        return self.hashes.keys() == PARTS[self.kind].keys()

    def verified(self, part: str, data: bytes) -> bytes:
        """Returns `data`, or raises Corrupt if it does not match the part's hash."""
        if sha256(data) != self.hashes[part]:
            raise Corrupt(f"{self.kind}/{self.stem}.{part} does not match its SHA-256")
        return data


@dataclass(frozen=True)
class RunStore:
    """Reads and writes the bundles under one run's prefix of a store."""

    store: Store
    run: str

    def write(self, bundle: Bundle, parts: Mapping[str, bytes]) -> None:
        for part in PARTS[bundle.kind]:
            self.store.put(self.key(bundle, part), parts[part])

    def write_json(self, kind: str, number: int, epoch: int, fields: Mapping[str, Any]) -> Bundle:
        """Writes a bundle whose only part is JSON, and returns it."""
        parts = dict.fromkeys(PARTS[kind], to_json(fields))
        bundle = Bundle.of(kind, number, epoch, parts)
        self.write(bundle, parts)
        return bundle

    def read(self, bundle: Bundle, part: str) -> bytes:
        return bundle.verified(part, self.store.get(self.key(bundle, part)))

    def read_json(self, bundle: Bundle, part: str) -> Any:
        fields = json.loads(self.read(bundle, part))
        require_format(fields.pop("format", None), FORMAT, f"{self.run}/{bundle.kind}/{bundle.stem}")
        return fields

    def bundles(self, kind: str, *, half_written: bool = False) -> list[Bundle]:
        """Lists the bundles of a kind, oldest first: by epoch, and then by number."""
        hashes: dict[tuple[int, int], dict[str, str]] = defaultdict(dict)
        for key in self.store.keys(f"{self.run}/{kind}/"):
            if name := _NAME.fullmatch(key.rpartition("/")[2]):
                if PARTS[kind].get(name[3]) != name[5]:  # or its bundle would pass for half written
                    raise NewerFormat(f"{key} is in a format that this mqrl does not know. Upgrade mqrl.")
                hashes[int(name[2]), int(name[1])][name[3]] = name[4]
        found = (Bundle(kind, number, epoch, parts) for (epoch, number), parts in sorted(hashes.items()))
        return [bundle for bundle in found if half_written or bundle.whole]

    def remove(self, bundles: Iterable[Bundle]) -> None:
        if keys := [self.key(bundle, part) for bundle in bundles for part in bundle.hashes]:
            self.store.delete(keys)

    def key(self, bundle: Bundle, part: str) -> str:
        suffix = PARTS[bundle.kind][part]
        return f"{self.run}/{bundle.kind}/{bundle.stem}.{part}.{bundle.hashes[part]}.{suffix}"


@dataclass(frozen=True)
class Reference:
    """The name of a segment in the store, with the fields that the name is made of."""

    name: str
    sender: str
    seq: int
    written_s: int


def put_segment(objects: RunStore, sender: str, seq: int, payload: bytes, written_s: int) -> str:
    """Stores a segment, and returns the name by which a log entry refers to it."""
    name = f"{sender}-{seq}-{written_s}.{sha256(payload)}.msgpack"
    objects.store.put(_segment_key(objects, name), payload)
    return name


def get_segment(objects: RunStore, name: str) -> bytes:
    """Returns a stored segment's bytes, or raises Missing or Corrupt."""
    if not (parts := _SEGMENT_NAME.fullmatch(name)):
        raise Corrupt("its reference is not the name of a segment")
    payload = objects.store.get(_segment_key(objects, name))
    if sha256(payload) != parts[4]:
        raise Corrupt("the object that it refers to does not match its SHA-256")
    return payload


def list_segments(objects: RunStore) -> list[Reference]:
    names = (
        _SEGMENT_NAME.fullmatch(key.rpartition("/")[2])
        for key in objects.store.keys(_segment_key(objects, ""))
    )
    return [Reference(name[0], name[1], int(name[2]), int(name[3])) for name in names if name]


def remove_segments(objects: RunStore, references: list[Reference]) -> None:
    if references:
        objects.store.delete(_segment_key(objects, reference.name) for reference in references)


def _segment_key(objects: RunStore, name: str) -> str:
    return f"{objects.run}/segments/{name}"


def find_leftovers(objects: RunStore, kinds: Iterable[str] = COPIES) -> list[Bundle]:
    """Lists the copies of versions that are unfinished. No reader sees them, but they take up room.

    Their writer may have been killed, or may still be at work: nothing tells the two apart.
    """
    found = []
    for kind in kinds:
        bundles = objects.bundles(kind, half_written=True)
        if kind == "trainers":  # each is the first part of a pin
            pinned = {pin.number for pin in objects.bundles("pins")}
            found += [bundle for bundle in bundles if bundle.number not in pinned]
        else:
            found += [bundle for bundle in bundles if not bundle.whole]
    return found


def remove_leftovers(objects: RunStore, listed: list[Bundle]) -> None:
    """Removes those of the listed leftovers that have not changed since."""
    still = find_leftovers(objects, {bundle.kind for bundle in listed})
    objects.remove(bundle for bundle in listed if bundle in still)


def write_copy(objects: RunStore, bundle: Bundle, parts: Mapping[str, bytes]) -> None:
    """Writes a copy of a version, and removes the leftovers of its kind.

    Another process may take this copy for a leftover while it is being written. Then it is written again.
    """
    earlier = find_leftovers(objects, [bundle.kind])
    objects.write(bundle, parts)
    if bundle.stem not in {whole.stem for whole in objects.bundles(bundle.kind)}:
        objects.write(bundle, parts)
    remove_leftovers(objects, earlier)
