"""Segments that travel by reference: `RUN/segments/SENDER-SEQ-SECONDS.SHA256.msgpack`."""

import re
from dataclasses import dataclass

from mqrl.errors import Corrupt
from mqrl.store.layout import RunStore, sha256

_NAME = re.compile(r"([0-9a-z]{1,32})-(\d{1,18})-(\d{1,18})\.([0-9a-f]{64})\.msgpack")


@dataclass(frozen=True)
class Reference:
    name: str
    sender: str
    seq: int
    written_s: int


def put_segment(objects: RunStore, sender: str, seq: int, payload: bytes, written_s: int) -> str:
    name = f"{sender}-{seq}-{written_s}.{sha256(payload)}.msgpack"
    objects.store.put(_key(objects, name), payload)
    return name


def get_segment(objects: RunStore, name: str) -> bytes:
    """Raises Missing or Corrupt."""
    if not (parts := _NAME.fullmatch(name)):
        raise Corrupt("its reference is not the name of a segment")
    payload = objects.store.get(_key(objects, name))
    if sha256(payload) != parts[4]:
        raise Corrupt("the object that it refers to does not match its SHA-256")
    return payload


def list_segments(objects: RunStore) -> list[Reference]:
    names = (_NAME.fullmatch(key.rpartition("/")[2]) for key in objects.store.keys(_key(objects, "")))
    return [Reference(name[0], name[1], int(name[2]), int(name[3])) for name in names if name]


def remove_segments(objects: RunStore, references: list[Reference]) -> None:
    if references:
        objects.store.delete(_key(objects, reference.name) for reference in references)


def _key(objects: RunStore, name: str) -> str:
    return f"{objects.run}/segments/{name}"
