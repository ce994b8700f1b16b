"""The log of segments, a Redis stream. A collector claims a credit and pushes; a reader follows a cursor."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import PROTOCOL, Broker, OutOfMemory, TooLarge, as_dict
from mqrl.broker.registry import Member, Replaced
from mqrl.broker.versions import Version
from mqrl.errors import BadInput, MqrlError

START = "0-0"

_SEALED = (b"sender", b"seq", b"steps", b"end", b"update")


@dataclass(frozen=True)
class Credit:
    """Permission to collect one segment, with the version to use for it."""

    version: Version
    fresh_s: float | None  # how much longer the version may be used
    stale: bool  # it is past a limit, and the run says to continue
    rank: int  # this collector's place among the living ones, or the turn that it is to play
    fleet: int  # the number of living collectors, or of turns
    pace: int = 0  # the steps a second that the learner takes while it has some; 0 if that is unknown


class Producer:
    """Claims credits and pushes segments for one worker. Each call is a single try."""

    def __init__(self, member: Member, revision: int) -> None:
        self.last_lag = 0  # the lag that the last segment will have when it is consumed
        self.pause_s = 0.0  # the least to wait after a refusal, which grows with the fleet
        self._member = member
        self._broker = member.broker
        self._revision = revision

    @property
    def next_seq(self) -> int:
        return self._member.accepted[0] + 1

    def claim(self, steps: int, ttl_s: float, held: int = -1, uses: int = 0, needed: int = 0) -> Credit | str:
        """Returns a credit for `steps`, or the reason why there is none.

        The collector has made `uses` segments with the version `held`. The reasons are no_learner, no_credit,
        no_share, stale, full, turn, spare, vacancy, paused, blocked, revised and finished.
        """
        member = self._member
        request = (steps, int(ttl_s * 1000), held, uses, self._revision, PROTOCOL)
        verdict, *details = self._broker.script(
            "claim", member.worker, member.slot, *request, member.host, needed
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
        """Appends a segment to the log. Returns accepted, full, blocked, no_learner or finished.

        Until it is accepted, push the same segment again. With a `ref`, the log gets only that name of an
        object in the store. `turn` is the turn that was played, which by default is the worker's slot.
        """
        member = self._member
        seq, end = self.next_seq, member.accepted[1] + steps
        body = ("ref", ref) if ref else ("data", memoryview(payload))
        header = (seq, steps, end, update, len(payload), member.slot if turn is None else turn)
        try:
            reply = self._broker.script("push", member.worker, *header, member.heard_ms, *body, member.host)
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
        """Tells the learner that this version cannot be had, so that it publishes another when it is idle."""
        self._broker.script("flag", "stuck", version.number)

    def _refused(self, verdict: bytes, pause_ms: int = 0) -> str:
        self.pause_s = pause_ms / 1000
        return verdict.decode()


@dataclass(frozen=True)
class Entry:
    """One entry of the log: a segment, or a reference to one in the store.

    An entry that did not come through the push script has a `seq` of 0, and counts no steps.
    """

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
    """Returns up to `count` entries after the cursor, and waits up to `block_ms` for the first."""
    block = ("BLOCK", block_ms) if block_ms else ()
    try:
        reply = broker.command("XREAD", "COUNT", count, *block, "STREAMS", broker.keys["stream"], cursor)
    except TooLarge:  # some hosted servers limit the size of a reply
        if count == 1:
            raise
        return read_entries(broker, cursor, count // 2)
    return [_entry(broker.run_id, id.decode(), fields) for id, fields in (reply[0][1] if reply else ())]


def entries_between(broker: Broker, first: str = "-", last: str = "+", page: int = 16) -> Iterator[Entry]:
    """Yields the entries from `first` to `last`, inclusive, in pages so as not to hold up Redis."""
    while found := broker.command("XRANGE", broker.keys["stream"], first, last, "COUNT", page):
        yield from (_entry(broker.run_id, id.decode(), fields) for id, fields in found)
        first = f"({found[-1][0].decode()}"


def last_entry(broker: Broker) -> Entry | None:
    found = broker.command("XREVRANGE", broker.keys["stream"], "+", "-", "COUNT", 1)
    return _entry(broker.run_id, found[0][0].decode(), found[0][1]) if found else None


def refusal(entry: Entry, reason: str) -> dict[str, Any]:
    """Returns the note that is kept of a quarantined entry."""
    note = {"id": entry.id, "sender": entry.sender, "seq": entry.seq, "steps": entry.steps}
    return note | {"bytes": entry.size, "reason": reason[:500], "first_bytes": entry.data[:256].hex()}


def position(entry_id: str) -> tuple[int, int]:
    """Returns an entry's id in a form that sorts as the log does."""
    time_ms, _, serial = entry_id.partition("-")
    return int(time_ms), int(serial)


def _entry(run_id: str, id: str, fields: dict[bytes, bytes]) -> Entry:
    """Parses an entry's fields, which anything with access to Redis may have written."""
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
