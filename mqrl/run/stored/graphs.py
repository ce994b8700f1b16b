"""A run's ONNX graphs in the store, and the request that makes a learner export them.

A bundle's number is its network's index in `Record.net_specs`, and its epoch is the record's revision.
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
    """Why a network could not be exported. It is stored in place of the graphs, so nobody waits for them."""

    reason: str


Export = Graphs | Refusal


def read_export(objects: RunStore, record: Record, index: int) -> Export | None:
    """Returns a network's graphs, or the refusal to export them, or None if there is neither.

    A refusal or a user's encoder from an earlier revision does not count, since the code may have changed.
    """
    for bundle in reversed([bundle for bundle in objects.bundles("graphs") if bundle.number == index]):
        with contextlib.suppress(Missing, Corrupt):
            data = msgpack.unpackb(objects.read(bundle, "graphs"))
            require_format(data.get("format"), FORMAT, f"{objects.run}/graphs/{bundle.stem}")
            if bundle.epoch < record.revision and ("refusal" in data or record.net_specs[index].custom):
                return None
            if "refusal" in data:
                return Refusal(data["refusal"])
            return Graphs(Graph(**data["act"]), data["q"] and Graph(**data["q"]))
    return None


def write_export(objects: RunStore, record: Record, index: int, export: Export) -> None:
    """Stores a network's export, in place of any that is damaged or out of date."""
    data = (
        {"refusal": export.reason}
        if isinstance(export, Refusal)
        else {name: graph and graph._asdict() for name, graph in export._asdict().items()}
    )
    parts = {"graphs": msgpack.packb({"format": FORMAT, **data})}
    bundle = Bundle.of("graphs", index, record.revision, parts)
    # First, since a listing shows only one bundle of a number and an epoch.
    objects.remove(
        old for old in objects.bundles("graphs") if old.number == index and old.epoch <= bundle.epoch
    )
    objects.write(bundle, parts)


def unexported(objects: RunStore, record: Record) -> list[int]:
    """Returns the indices of the networks that have no export yet."""
    return [index for index in range(len(record.net_specs)) if read_export(objects, record, index) is None]


def ask_for_export(objects: RunStore) -> None:
    if not export_is_wanted(objects):
        objects.store.put(_request_key(objects), b"")


def export_is_wanted(objects: RunStore) -> bool:
    try:
        objects.store.get(_request_key(objects))
    except Missing:
        return False
    return True


def clear_export_request(objects: RunStore) -> None:
    objects.store.delete([_request_key(objects)])


def _request_key(objects: RunStore) -> str:
    return f"{objects.run}/graphs/wanted"
