"""TensorBoard event files in the store, under `RUN/tensorboard/`.

An object cannot be appended to, so a run's charts are many small files, which TensorBoard reads in order.

The TFRecord framing is done here, because TensorBoard's own `RecordWriter` takes 0.3 s to import, a sixth of
the time to a run's first update. Its message classes alone take a tenth of that.
"""

import json
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypedDict

import google_crc32c

from mqrl.config.tables import flatten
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
    events = []
    for row in rows:
        values = [{"tag": tag, "simple_value": value} for tag, value in row["scalars"].items()]
        events.append({"wall_time": row["time"], "step": row["step"], "summary": {"value": values}})
    objects.store.put(events_key(objects, role, number), _event_file(events))


def write_hyperparameters(objects: RunStore, table: Mapping[str, Any]) -> None:
    """Writes a config for TensorBoard's HParams tab, which shows it with the charts in the folders below."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData(session_start_info={"group_name": objects.run})
    values = {key: value for key, value in flatten(table).items() if value is not None}
    for key, value in values.items():
        field = {bool: "bool_value", int: "number_value", float: "number_value"}.get(type(value))
        setattr(
            data.session_start_info.hparams[key], field or "string_value", value if field else as_text(value)
        )
    summary = {
        "tag": "_hparams_/session_start_info",
        "metadata": {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}},
        "tensor": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 0}]}},
    }
    event = {"wall_time": time.time(), "summary": {"value": [summary]}}
    objects.store.put(f"{objects.run}/tensorboard/events.out.tfevents.{0:010d}", _event_file([event]))


def as_text(setting: Any) -> str:
    """Returns a setting's value for a table that holds only text."""
    return setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False)


def read_events(objects: RunStore, role: str) -> Iterator[Row]:
    """Yields a role's rows in order. The rest of a file is skipped from where it is damaged."""
    for key in event_keys(objects, role):
        yield from _read_file(objects, key)


def read_recent_events(objects: RunStore, steps: Mapping[str, int]) -> dict[str, list[Row]]:
    """Returns each role's rows in order, from the last file that reaches back to its entry of `steps`."""
    recent: dict[str, list[Row]] = {}
    below = (key for key in event_keys(objects) if key.count("/") > 2)
    for role, keys in groupby(below, lambda key: key.split("/")[2]):
        files = []
        for key in reversed(list(keys)):
            files.append(rows := list(_read_file(objects, key)))
            if rows and rows[0]["step"] <= steps.get(role, -1):
                break
        recent[role] = [row for rows in reversed(files) for row in rows]
    return recent


def _read_file(objects: RunStore, key: str) -> Iterator[Row]:
    try:
        data = objects.store.get(key)
    except Missing:
        return
    for record in _records(data):
        event = _event_class().FromString(record)
        if scalars := {value.tag: value.simple_value for value in event.summary.value}:
            yield Row(step=event.step, time=event.wall_time, scalars=scalars)


def _event_file(events: Sequence[dict[str, Any]]) -> bytes:
    """Returns a file of events, each given as the fields of its message."""
    header = {"wall_time": events[0]["wall_time"], "file_version": "brain.Event:2"}
    return b"".join(_frame(_event_class()(**event).SerializeToString()) for event in (header, *events))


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
