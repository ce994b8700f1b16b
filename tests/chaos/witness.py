"""What Redis accepted, from its append-only file. No mqrl code takes part in reading it."""

import time
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

EntryId = tuple[int, int]


class Span(NamedTuple):
    """A segment: the steps from `first` up to `end` of one collector process."""

    sender: int
    first: int
    end: int

    @property
    def steps(self) -> int:
        return self.end - self.first

    def __repr__(self) -> str:
        return f"{self.sender:08x}[{self.first}:{self.end}]"


class Publication(NamedTuple):
    number: int
    update: int
    weights: bytes  # their hash
    at_s: float


@dataclass
class Moment:
    """What Redis held when its file was `offset` bytes long."""

    offset: int = 0
    log: dict[EntryId, Span] = field(default_factory=dict)
    told: dict[int, int] = field(
        default_factory=dict
    )  # by sender, the steps that Redis knows it to have sent
    leader: str | None = None

    def copy(self) -> "Moment":
        return replace(self, log=dict(self.log), told=dict(self.told))


class Witness:
    """With `appendfsync always`, no client hears of a write before it is in the file."""

    def __init__(self, folder: Path) -> None:
        self.accepted: dict[Span, EntryId] = {}  # ever, whatever Redis has lost since
        self.published: list[Publication] = []
        self.now = Moment()
        self._folder = folder
        self._past: deque[tuple[float, Moment]] = deque(maxlen=200)

    def follow(self) -> None:
        with self._file().open("rb") as file:
            file.seek(start := self.now.offset)
            data = file.read()
        at, commands = 0, []
        while parsed := _parse(data, at):
            command, at = parsed
            commands.append(command)
            # A script's writes count together or not at all, as they do when Redis loads the file.
            if commands[0][0].upper() != b"MULTI" or command[0].upper() == b"EXEC":
                for name, *args in commands:
                    self._apply(name.upper(), args)
                self.now.offset, commands = start + at, []
        self._past.append((time.monotonic(), self.now.copy()))

    def forget(self) -> set[Span]:
        """Call it when Redis is dead and about to start empty. Returns what its log held."""
        self.follow()
        self._past.clear()
        return self._go_back(Moment())

    def roll_back(self, seconds: float) -> set[Span]:
        """Cuts the last seconds off the file of a dead Redis. Returns what its log loses by that."""
        self.follow()
        while len(self._past) > 1 and self._past[-1][0] > time.monotonic() - seconds:
            self._past.pop()
        moment = self._past[-1][1].copy()
        with self._file().open("r+b") as file:
            file.truncate(moment.offset)
        return self._go_back(moment)

    def _go_back(self, moment: Moment) -> set[Span]:
        gone, self.now = set(self.now.log.values()) - set(moment.log.values()), moment
        return gone

    def _file(self) -> Path:
        [path] = self._folder.rglob("*.incr.aof")  # rewriting is off
        return path

    def _apply(self, name: bytes, args: list[bytes]) -> None:
        now, key = self.now, args[0].rpartition(b":")[2] if args else b""
        if (name, key) == (b"XADD", b"stream") and b"sender" in (entry := _fields(args[2:])):
            end = int(entry[b"end"])
            span = Span(int(entry[b"sender"], 16), end - int(entry[b"steps"]), end)
            now.log[entry_id(args[1])], self.accepted[span] = span, entry_id(args[1])
        elif (name, key) == (b"XTRIM", b"stream"):
            assert args[1].upper() == b"MINID", f"the witness cannot follow {args}"
            now.log = {id: span for id, span in now.log.items() if id >= entry_id(args[-1])}
        elif (name, key) == (b"XDEL", b"stream"):
            for id in args[1:]:
                now.log.pop(entry_id(id), None)
        elif (name, key) == (b"HSET", b"senders"):
            now.told |= {int(id, 16): int(text.split(b":")[1]) for id, text in _fields(args[1:]).items()}
        elif (name, key) == (b"HSET", b"state") and (holder := _fields(args[1:]).get(b"holder")):
            now.leader = holder.decode()
        elif (name, key) == (b"HSET", b"version") and b"number" in (version := _fields(args[1:])):
            number, update, at_ms = (int(version[part]) for part in (b"number", b"update", b"at"))
            self.published.append(Publication(number, update, version[b"acting"], at_ms / 1000))


def entry_id(text: bytes) -> EntryId:
    time_ms, serial = text.split(b"-")
    return int(time_ms), int(serial)


def _fields(words: list[bytes]) -> dict[bytes, bytes]:
    return dict(zip(words[::2], words[1::2], strict=True))


def _parse(data: bytes, at: int) -> tuple[list[bytes], int] | None:
    """One command in Redis's protocol and where it ends, or None if it is not all there yet."""
    if (end := data.find(b"\r\n", at)) < 0:
        return None
    words, count, at = [], int(data[at + 1 : end]), end + 2
    for _ in range(count):
        if (end := data.find(b"\r\n", at)) < 0:
            return None
        size = int(data[at + 1 : end])
        words.append(data[end + 2 : end + 2 + size])
        at = end + size + 4
    return (words, at) if at <= len(data) else None
