"""A run's graphs in the store, and the request that makes a learner export them.

A bundle's number is its network's place in `Record.net_specs`, and its epoch is the record's revision.
"""

import contextlib
from dataclasses import dataclass

import msgpack

from mqrl.acting.forward import Graph, Graphs
from mqrl.errors import Corrupt, require_format
from mqrl.run.record import Record
from mqrl.store import Missing
from mqrl.store.layout import FORMAT, Bundle, RunStore


@dataclass(frozen=True)
class Refusal:
    """Stored in place of the graphs, so that nobody waits for them."""

    reason: str


Export = Graphs | Refusal


def read_export(objects: RunStore, record: Record, place: int) -> Export | None:
    """None if there is none to use. A new revision may have mended or changed a user's encoder."""
    for bundle in reversed([bundle for bundle in objects.bundles("graphs") if bundle.number == place]):
        with contextlib.suppress(Missing, Corrupt):
            data = msgpack.unpackb(objects.read(bundle, "graphs"))
            require_format(data.get("format"), FORMAT, f"{objects.run}/graphs/{bundle.stem}")
            if bundle.epoch < record.revision and ("refusal" in data or record.net_specs[place].custom):
                return None
            if "refusal" in data:
                return Refusal(data["refusal"])
            return Graphs(Graph(**data["act"]), data["q"] and Graph(**data["q"]))
    return None


def write_export(objects: RunStore, record: Record, place: int, export: Export) -> None:
    """Replaces what is damaged or out of date."""
    data = (
        {"refusal": export.reason}
        if isinstance(export, Refusal)
        else {name: graph and graph._asdict() for name, graph in export._asdict().items()}
    )
    parts = {"graphs": msgpack.packb({"format": FORMAT, **data})}
    bundle = Bundle.of("graphs", place, record.revision, parts)
    # First, since a listing shows only one bundle of a number and an epoch.
    objects.remove(
        old for old in objects.bundles("graphs") if old.number == place and old.epoch <= bundle.epoch
    )
    objects.write(bundle, parts)


def unexported(objects: RunStore, record: Record) -> list[int]:
    return [place for place in range(len(record.net_specs)) if read_export(objects, record, place) is None]


def ask_for_export(objects: RunStore) -> None:
    if not export_is_wanted(objects):
        objects.store.put(_request(objects), b"")


def export_is_wanted(objects: RunStore) -> bool:
    try:
        objects.store.get(_request(objects))
    except Missing:
        return False
    return True


def clear_export_request(objects: RunStore) -> None:
    objects.store.delete([_request(objects)])


def _request(objects: RunStore) -> str:
    return f"{objects.run}/graphs/wanted"
