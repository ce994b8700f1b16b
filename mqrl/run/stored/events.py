"""TensorBoard event files in the store, under `RUN/tensorboard/`.

An object cannot be appended to, so a run's charts are many small files, which TensorBoard reads in order.

The TFRecord framing is done here, because TensorBoard's own `RecordWriter` takes 0.3 s to import, a sixth of
the time to a run's first update. Its message classes alone take a tenth of that.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import google_crc32c

from mqrl.store import Missing
from mqrl.store.layout import RunStore


class Row(TypedDict):
    """The values of a role's charts at one step."""

    step: int  # env steps consumed
    time: float
    scalars: dict[str, float]


def events_key(objects: RunStore, role: str, number: int) -> str:
    return f"{objects.run}/tensorboard/{role}/events.out.tfevents.{number:010d}"


def event_keys(objects: RunStore, role: str = "") -> list[str]:
    return objects.store.keys(f"{objects.run}/tensorboard/{role}")


def write_events(objects: RunStore, role: str, number: int, rows: Sequence[Row]) -> None:
    """Writes the rows as a role's event file of that number."""
    event = _event_class()
    events = [event(wall_time=rows[0]["time"], file_version="brain.Event:2")]
    for row in rows:
        values = [{"tag": tag, "simple_value": value} for tag, value in row["scalars"].items()]
        events.append(event(wall_time=row["time"], step=row["step"], summary={"value": values}))
    objects.store.put(
        events_key(objects, role, number), b"".join(_frame(e.SerializeToString()) for e in events)
    )


def read_events(objects: RunStore, role: str) -> Iterator[Row]:
    """Yields a role's rows in order. The rest of a file is skipped from where it is damaged."""
    for key in event_keys(objects, role):
        try:
            data = objects.store.get(key)
        except Missing:
            continue
        for record in _records(data):
            event = _event_class().FromString(record)
            if scalars := {value.tag: value.simple_value for value in event.summary.value}:
                yield Row(step=event.step, time=event.wall_time, scalars=scalars)


def _event_class() -> Any:
    """Imports TensorBoard's message class on first use, since the light install lacks it."""
    from tensorboard.compat.proto.event_pb2 import Event

    return Event


def _frame(record: bytes) -> bytes:
    """Returns a TFRecord: the length and the data, each followed by its checksum."""
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def _records(data: bytes) -> Iterator[bytes]:
    """Yields the data of each TFRecord, up to the first that is damaged."""
    at = 0
    while at + 12 <= len(data):
        end = at + 12 + struct.unpack_from("<Q", data, at)[0]
        record = data[at + 12 : end]
        if data[end : end + 4] != _checksum(record):
            return
        yield record
        at = end + 4


def _checksum(data: bytes) -> bytes:
    """Returns the masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
