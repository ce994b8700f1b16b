"""Reading the log by cursor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import Broker, TooLarge

START = "0-0"

_SEALED = (b"sender", b"seq", b"steps", b"end", b"update")


@dataclass(frozen=True)
class Entry:
    """`seq` is 0 for an entry that did not come through the push script. It counts no steps."""

    id: str
    sender: str
    seq: int
    steps: int
    end: int
    update: int
    size: int
    ref: str | None
    data: bytes
    n: int = -1  # entries pushed before it


def read_entries(broker: Broker, cursor: str, count: int, block_ms: int = 0) -> list[Entry]:
    block = ("BLOCK", block_ms) if block_ms else ()
    try:
        reply = broker.command("XREAD", "COUNT", count, *block, "STREAMS", broker.keys["stream"], cursor)
    except TooLarge:  # some hosted servers limit the size of a reply
        if count == 1:
            raise
        return read_entries(broker, cursor, count // 2)
    return [_entry(broker.run_id, id.decode(), fields) for id, fields in (reply[0][1] if reply else ())]


def entries_between(broker: Broker, first: str = "-", last: str = "+", page: int = 16) -> Iterator[Entry]:
    """With both ends. A page at a time, so that a long log does not hold up Redis."""
    while found := broker.command("XRANGE", broker.keys["stream"], first, last, "COUNT", page):
        yield from (_entry(broker.run_id, id.decode(), fields) for id, fields in found)
        first = f"({found[-1][0].decode()}"


def last_entry(broker: Broker) -> Entry | None:
    found = broker.command("XREVRANGE", broker.keys["stream"], "+", "-", "COUNT", 1)
    return _entry(broker.run_id, found[0][0].decode(), found[0][1]) if found else None


def refusal(entry: Entry, reason: str) -> dict[str, Any]:
    """The note that is kept of a quarantined entry."""
    note = {"id": entry.id, "sender": entry.sender, "seq": entry.seq, "steps": entry.steps}
    return note | {"bytes": entry.size, "reason": reason[:500], "first_bytes": entry.data[:256].hex()}


def position(entry_id: str) -> tuple[int, int]:
    """An id in a form that sorts as the log does."""
    time_ms, _, serial = entry_id.partition("-")
    return int(time_ms), int(serial)


def _entry(run_id: str, id: str, fields: dict[bytes, bytes]) -> Entry:
    sender, *numbers = sealed = [fields.get(name, b"") for name in _SEALED]
    name, data = sender[:32].decode(errors="replace") or "unknown", fields.get(b"data", b"")
    numbers.append(fields.get(b"size", b""))
    readable = all(number.isdigit() and len(number) < 19 for number in numbers)
    if not readable or fields.get(b"seal") != b":".join([run_id.encode(), *sealed]):
        return Entry(id, name, 0, 0, 0, 0, sum(map(len, fields.values())), None, data)
    seq, steps, end, update, size = map(int, numbers)
    ref = fields[b"ref"][:200].decode(errors="replace") if b"ref" in fields else None
    n = fields.get(b"n", b"")[:18]
    return Entry(id, name, seq, steps, end, update, size, ref, data, int(n) if n.isdigit() else -1)
