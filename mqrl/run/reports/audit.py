"""Inspects a run's queue and audits its ledger from outside, while the run goes on.

The queue lies in two places: Redis's log, and the entries that the newest checkpoint holds.

The learner may trim at any moment, but only what a stored checkpoint covers. So a checkpoint that is read
before Redis is never ahead of it, and one that is read after the log covers all that the log lacked.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mqrl.broker.connection import Broker
from mqrl.broker.queue import START, Entry, entries_between, last_entry, position
from mqrl.broker.view import Totals, quarantined, read_totals
from mqrl.errors import Corrupt
from mqrl.run.ledger import Ledger
from mqrl.run.record import Record
from mqrl.run.stored.checkpoints import newest_state, saved_entries, stored_refusals
from mqrl.run.stored.epochs import owned
from mqrl.store import Missing
from mqrl.store.layout import RunStore, get_segment
from mqrl.wire.demonstrations import MARK
from mqrl.wire.segment import Segment, decode
from mqrl.wire.tensors import Tensors, load_tensors

FIRST_VALUES = 6


def held_entries(objects: RunStore) -> list[Entry]:
    """Returns the entries that the learner had read, and not yet consumed, at its last checkpoint."""
    for bundle in reversed(owned(objects, "checkpoints")):
        with contextlib.suppress(Missing, Corrupt):
            intake = objects.read_json(bundle, "state")["intake"]
            return intake["held"] and saved_entries(intake, load_tensors(objects.read(bundle, "tensors")))
    return []


def find_entry(objects: RunStore, broker: Broker | None, wanted: str | None) -> Entry | None:
    """Returns the entry with the id `wanted`, or with no id the newest one."""
    if broker:
        found = next(entries_between(broker, wanted, wanted), None) if wanted else last_entry(broker)
        if found:
            return found
    return next((entry for entry in reversed(held_entries(objects)) if wanted in (None, entry.id)), None)


def refusals(objects: RunStore, broker: Broker | None) -> list[dict[str, Any]]:
    """Returns the notes of quarantined entries, newest first.

    Redis has the latest, and the store has those from before Redis lost its data.
    """
    notes = {
        note["id"]: note for note in (*stored_refusals(objects), *(quarantined(broker) if broker else ()))
    }
    return sorted(notes.values(), key=lambda note: position(note["id"]), reverse=True)


def open_entry(objects: RunStore, record: Record, entry: Entry) -> Segment:
    """Returns an entry's segment, or raises Missing or Corrupt."""
    payload = get_segment(objects, entry.ref) if entry.ref else entry.data
    return decode(payload, record.schema.nbytes(worst_case=True))


def describe_entry(objects: RunStore, record: Record, entry: Entry) -> dict[str, Any]:
    """Returns an entry's fields and a summary of each array. `problem` is why the learner would refuse it."""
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
    """Returns a NumPy number as JSON can hold it, with None for NaN and the infinities."""
    if value is None or not np.isfinite(value):
        return None
    return float(value) if value.dtype.kind == "f" else int(value)


@dataclass
class Finding:
    """The result of one check. If it has `checked` nothing, it was skipped, and its `note` says why."""

    checked: int = 0
    note: str = ""
    problems: list[str] = field(default_factory=list)

    @property
    def result(self) -> str:
        return "failed" if self.problems else "ok" if self.checked else "skipped"


@dataclass(frozen=True)
class Evidence:
    """What an audit reads, in this order. `before` and `after` are the `intake` of the newest checkpoint.

    Without Redis there are no `totals`.
    """

    before: dict[str, Any]
    totals: Totals | None
    entries: list[Entry]  # oldest first
    after: dict[str, Any]


def gather(objects: RunStore, broker: Broker | None) -> Evidence:
    held, before = held_entries(objects), _saved_intake(objects)
    totals = read_totals(broker) if broker else None
    logged = list(entries_between(broker, last=totals.last_id)) if broker and totals else []
    entries = sorted({entry.id: entry for entry in (*held, *logged)}.values(), key=lambda e: position(e.id))
    return Evidence(before, totals, entries, _saved_intake(objects))


def check_ledger(evidence: Evidence, steps: dict[str, int]) -> Finding:
    """Checks that the learner's count of steps by fate agrees with Redis's count by sender.

    `steps` is that field of the status.
    """
    finding, ledger, totals = Finding(1), evidence.before["ledger"], evidence.totals
    fates = {fate: count for fate, count in steps.items() if fate != "produced"}
    finding.note = f"{steps['produced']:,} produced = " + " + ".join(f"{n:,} {f}" for f, n in fates.items())
    if steps["produced"] != sum(fates.values()) or min(fates.values()) < 0:
        finding.problems.append(f"The fates come to {sum(fates.values()):,}, or one is negative.")
    saved = sum(ledger[fate] for fate in fates.keys() - {"queued"})
    if (saved := saved + sum(entry["steps"] for entry in evidence.before["held"])) != ledger["seen"]:
        finding.problems.append(f"The checkpoint gives a fate to {saved:,} steps of {ledger['seen']:,}.")
    if totals:
        read = {name: sender["end"] for name, sender in ledger["senders"].items()}
        since = sum(max(end - read.get(name, 0), 0) for name, (_, end) in totals.senders.items())
        if totals.produced != ledger["seen"] + since:
            finding.problems.append(
                f"Redis counts {totals.produced:,} steps produced, but the checkpoint has {ledger['seen']:,} "
                f"and collectors have sent {since:,} since."
            )
    return finding


def check_sequences(evidence: Evidence) -> Finding:
    """Checks that each collector's segment numbers lead from the checkpoint, through the log, to Redis's."""
    ledger = evidence.after["ledger"]
    positions = {name: (sender["seq"], sender["end"]) for name, sender in ledger["senders"].items()}
    finding = Finding()

    def expect_no_gap(sender: str, seq: int, end: int) -> None:
        last_seq, last_end = positions.get(sender, (0, 0))
        if seq > last_seq:
            numbers = f"segment {seq}" if seq == last_seq + 1 else f"segments {last_seq + 1} to {seq}"
            finding.problems.append(f"The log lacks {numbers} of {sender}: {end - last_end:,} steps.")

    for entry in evidence.entries:
        if position(entry.id) <= position(ledger["cursor"]):
            continue
        if not entry.seq:
            finding.problems.append(f"{entry.id} did not come through the push script.")
        elif entry.seq <= positions.get(entry.sender, (0, 0))[0]:
            finding.problems.append(f"{entry.id} repeats number {entry.seq} of {entry.sender}.")
        else:
            expect_no_gap(entry.sender, entry.seq - 1, entry.end - entry.steps)
            positions[entry.sender] = (entry.seq, entry.end)
    for sender, (seq, end) in evidence.totals.senders.items() if evidence.totals else ():
        expect_no_gap(sender, seq, end)
    finding.checked = sum(seq for seq, _ in positions.values())
    finding.note = f"{finding.checked:,} segments, from {len(positions):,} of the run's collectors"
    if ledger["lost"]:
        finding.note += f"; earlier gaps are in the ledger, as {ledger['lost']:,} lost steps"
    return finding


def valid_segments(
    objects: RunStore, record: Record, entries: Iterable[Entry], finding: Finding
) -> Iterator[tuple[Entry, Segment]]:
    """Yields the segments that decode and fit the schema, and notes the others in `finding`.

    They come one at a time, since they are many times larger unpacked.
    """
    saved = _saved_intake(objects)
    for entry in (entry for entry in entries if entry.seq):
        try:
            segment = open_entry(objects, record, entry)
            record.schema.check(segment.arrays, entry.steps)
        except Missing:
            if _is_done_with(saved, entry) or _is_done_with(saved := _saved_intake(objects), entry):
                continue  # so retention has removed it
            finding.problems.append(f"{entry.id}, from {entry.sender}: its object is not in the store.")
        except Corrupt as error:
            finding.problems.append(f"{entry.id}, from {entry.sender}: {error}.")
        else:
            yield entry, segment
        finding.checked += 1
    finding.note = f"{finding.checked:,} decoded" if finding.checked else "none is queued or in the log"


class Continuity:
    """Checks that each segment begins where its collector's last one ended."""

    def __init__(self, record: Record) -> None:
        self.finding = Finding(note="no two segments at hand follow each other")
        self._in_any_order = record.config.external or record.config.is_paced
        self._last: dict[str, tuple[int, Tensors]] = {}  # by sender: its sequence number, and where it ended

    def add(self, entry: Entry, segment: Segment) -> None:
        arrays, finding = segment.arrays, self.finding
        if not {"stream", "valid", "terminated", "truncated", "obs.0"} <= arrays.keys():
            finding.note = "does not apply: this run's segments are not the steps of a single agent"
            return
        if MARK in arrays:  # which does not show how the episode after its last begins
            return
        if self._in_any_order:
            finding.note = (
                "does not apply: steps that come at their own pace are laid out afresh in each segment"
            )
            return
        seq, end = self._last.get(entry.sender, (-1, {}))
        self._last[entry.sender] = (entry.seq, _ending(arrays))
        if entry.seq != seq + 1 or arrays["stream"][0] != end["stream"][0]:
            return
        skipped = int(arrays["stream"][1] - end["stream"][1])
        if skipped > 0 and end["over"].all():
            return  # a segment of nothing but resets is not sent
        finding.checked += 1
        finding.note = f"{finding.checked:,} begin where the one before ended"
        seen = [name for name in end if name == "mask" or name.startswith("obs.")]
        if skipped:
            finding.problems.append(f"{entry.id}, from {entry.sender}, is off by {skipped:+,} steps in time.")
        elif broken := [name for name in seen if not np.array_equal(arrays[name][0], end[name])]:
            finding.problems.append(
                f"{entry.id}, from {entry.sender}, begins with another {broken[0]!r} than the last ended on."
            )


def _ending(arrays: Tensors) -> Tensors:
    """Returns the time, observations and mask on which a segment ends, and which episodes are over."""
    end = {name: array[-1].copy() for name, array in arrays.items() if name.startswith("obs.")}
    if "last_mask" in arrays:
        end["mask"] = arrays["last_mask"].copy()
    over = arrays["terminated"][-1] | arrays["truncated"][-1]
    return end | {"stream": arrays["stream"] + [0, len(arrays["valid"])], "over": over}


def _saved_intake(objects: RunStore) -> dict[str, Any]:
    state = newest_state(objects)
    return state["intake"] if state else {"ledger": Ledger(START).save(), "held": []}


def _is_done_with(intake: dict[str, Any], entry: Entry) -> bool:
    """Returns whether the learner had read the entry by that checkpoint, and no longer held it."""
    was_read = position(entry.id) <= position(intake["ledger"]["cursor"])
    return was_read and all(held["ref"] != entry.ref for held in intake["held"])
