"""A collector's side of the log: take a credit, then push.

Reading the log by cursor.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import PROTOCOL, Broker, OutOfMemory, TooLarge, as_dict
from mqrl.broker.registry import Member, Replaced
from mqrl.broker.versions import Version
from mqrl.errors import BadInput, MqrlError


@dataclass(frozen=True)
class Credit:
    version: Version
    fresh_s: float | None  # how much longer the version may be used
    stale: bool  # it is past a limit, and the run says to continue
    rank: int  # of this collector, by slot; or of the share that it is to play
    fleet: int  # collectors alive; or shares


class Producer:
    def __init__(self, member: Member, revision: int) -> None:
        self.last_lag = 0  # that the last segment will have when consumed
        self.pause_s = 0.0  # the least to wait after a refusal, which grows with the fleet
        self._member = member
        self._broker = member.broker
        self._revision = revision

    @property
    def next_seq(self) -> int:
        return self._member.accepted[0] + 1

    def claim(self, steps: int, ttl_s: float, held: int = -1, uses: int = 0) -> Credit | str:
        """A credit for `steps`, or the reason why not. The collector has made `uses` segments with `held`.

        The reasons: no_learner, no_credit, no_share, stale, full, turn, spare, vacancy, paused, blocked,
        revised and finished.
        """
        member, ttl_ms = self._member, int(ttl_s * 1000)
        verdict, *details = self._broker.script(
            "claim",
            member.worker,
            member.slot,
            steps,
            ttl_ms,
            held,
            uses,
            self._revision,
            PROTOCOL,
            member.host,
        )
        if verdict == b"protocol":
            raise BadInput(
                f"The run's learner speaks protocol {details[0].decode()}, and this collector speaks "
                f"{PROTOCOL}. Install the same mqrl on both."
            )
        if verdict not in (b"go", b"go_stale"):
            return self._refused(verdict, *details)
        fresh_ms, version = int(details[0]), Version.from_fields(as_dict(details[1]))
        return Credit(
            version, fresh_ms / 1000 if fresh_ms >= 0 else None, verdict == b"go_stale", *details[2:]
        )

    def push(
        self, payload: bytes, steps: int, update: int, ref: str | None = None, turn: int | None = None
    ) -> str:
        """Replies accepted, full, blocked, no_learner or finished. Until accepted, push the same again.

        `turn` is the share that was played, where that and not the slot says which segment this is.
        """
        member = self._member
        seq, end = self.next_seq, member.accepted[1] + steps
        body = ("ref", ref) if ref else ("data", memoryview(payload))
        try:
            reply = self._broker.script(
                "push",
                member.worker,
                seq,
                steps,
                end,
                update,
                len(payload),
                member.slot if turn is None else turn,
                member.heard_ms,
                *body,
                member.host,
            )
        except OutOfMemory:
            self._broker.script("flag", "full", 1)
            raise
        if isinstance(reply, int):
            member.accepted, self.last_lag = (seq, end), reply - update
            return "accepted"
        verdict = self._refused(*reply)
        if verdict == "full":
            self._broker.script("flag", "full", 1)
        elif verdict == "forgotten":
            raise Replaced("it was out of touch, and the run has closed its account")
        elif verdict == "too_large":
            raise MqrlError(f"A segment of {len(payload) / 1e6:.1f} MB is over queue.max_mb. Raise that.")
        return verdict

    def cannot_fetch(self, version: Version) -> None:
        """Asks a starved learner for a new version."""
        self._broker.script("flag", "stuck", version.number)

    def _refused(self, verdict: bytes, pause_ms: int = 0) -> str:
        self.pause_s = pause_ms / 1000
        return verdict.decode()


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
