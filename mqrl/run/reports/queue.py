"""Reading the queue from outside. It lies in two places: Redis's log, and the newest checkpoint."""

import contextlib
from typing import Any

import numpy as np

from mqrl.broker.connection import Broker
from mqrl.broker.entries import Entry, entries_between, last_entry, position
from mqrl.broker.view import quarantined
from mqrl.errors import Corrupt
from mqrl.learner.intake import saved_entries
from mqrl.run.record import Record
from mqrl.run.stored.checkpoints import stored_refusals
from mqrl.run.stored.epochs import owned
from mqrl.store import Missing
from mqrl.store.layout import RunStore, get_segment
from mqrl.wire.segment import Segment, decode
from mqrl.wire.tensors import load_tensors

FIRST_VALUES = 6


def held_entries(objects: RunStore) -> list[Entry]:
    """Those that the learner had read and not yet consumed at its last checkpoint."""
    for bundle in reversed(owned(objects, "checkpoints")):
        with contextlib.suppress(Missing, Corrupt):
            intake = objects.read_json(bundle, "state")["intake"]
            return intake["held"] and saved_entries(intake, load_tensors(objects.read(bundle, "tensors")))
    return []


def find_entry(objects: RunStore, broker: Broker | None, wanted: str | None) -> Entry | None:
    """By its id, or else the newest."""
    if broker:
        found = next(entries_between(broker, wanted, wanted), None) if wanted else last_entry(broker)
        if found:
            return found
    return next((entry for entry in reversed(held_entries(objects)) if wanted in (None, entry.id)), None)


def refusals(objects: RunStore, broker: Broker | None) -> list[dict[str, Any]]:
    """Newest first. Redis has the latest, and the store those from before it lost its data."""
    notes = {
        note["id"]: note for note in (*stored_refusals(objects), *(quarantined(broker) if broker else ()))
    }
    return sorted(notes.values(), key=lambda note: position(note["id"]), reverse=True)


def open_entry(objects: RunStore, record: Record, entry: Entry) -> Segment:
    """Raises Missing or Corrupt."""
    payload = get_segment(objects, entry.ref) if entry.ref else entry.data
    return decode(payload, record.schema.nbytes(worst_case=True))


def describe_entry(objects: RunStore, record: Record, entry: Entry) -> dict[str, Any]:
    """Whatever its arrays stand for. `problem` is why the learner would refuse it."""
    about = {key: getattr(entry, key) for key in ("id", "sender", "seq", "steps", "update", "ref")}
    about |= {"bytes": entry.size, "version": None, "slot": None, "arrays": {}, "problem": None}
    try:
        segment = open_entry(objects, record, entry)
        arrays = {name: _describe_array(array) for name, array in segment.arrays.items()}
        about |= {"version": segment.version, "slot": segment.slot, "arrays": arrays}
        record.schema.check(segment.arrays, entry.steps)
    except Missing:
        about["problem"] = "the object that it refers to is not in the store"
    except Corrupt as error:
        about["problem"] = str(error)
    return about if entry.seq else about | {"problem": "it did not come through the push script"}


def _describe_array(array: np.ndarray) -> dict[str, Any]:
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    with np.errstate(all="ignore"):
        ranges = [finite.min(), finite.mean(dtype=np.float64), finite.max()] if finite.size else [None] * 3
    return {
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        **dict(zip(("min", "mean", "max"), map(_plain, ranges), strict=True)),
        "not_finite": array.size - finite.size,
        "first": [_plain(value) for value in array.flat[:FIRST_VALUES]],
    }


def _plain(value: Any) -> float | None:
    """JSON has no NaN."""
    if value is None or not np.isfinite(value):
        return None
    return float(value) if value.dtype.kind == "f" else int(value)
