"""The learner's account of every step that Redis accepted."""

from dataclasses import dataclass, field
from typing import Any

from mqrl.broker.lease import Accounts
from mqrl.broker.queue import START, Entry

FORGET_AFTER_MS = 3_600_000


@dataclass
class Sender:
    """How far the learner has read one collector or gateway."""

    seq: int = 0  # of its last segment
    end: int = 0  # its steps so far
    dropped: int = 0
    gone_ms: int = 0  # since when it has been away with nothing left to read


@dataclass
class Ledger:
    """Counts the steps of each fate. A checkpoint stores its fields by name.

    Steps are numbered per sender, so a gap in the log shows however it came about.
    """

    cursor: str = START  # the last entry read
    senders: dict[str, Sender] = field(default_factory=dict)
    seen: int = 0  # the steps of all senders, ever: read, or found missing
    consumed: int = 0
    dropped: int = 0
    quarantined: int = 0
    lost: int = 0
    quarantined_entries: int = 0
    unreported: set[str] = field(default_factory=set)  # senders with drops that Redis has not been told of

    def save(self) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if name != "unreported"}
        return {**counts, "senders": {name: vars(sender).copy() for name, sender in self.senders.items()}}

    def take_drops(self, again: bool) -> dict[str, int]:
        names = {name for name, sender in self.senders.items() if sender.dropped} if again else set()
        names, self.unreported = names | self.unreported, set()
        return {name: self.senders[name].dropped for name in names if name in self.senders}

    def admit(self, entry: Entry) -> bool:
        """Moves the cursor to an entry. Returns False if that is not a new one from the push script."""
        self.cursor = entry.id
        known = self.senders.get(entry.sender, Sender())
        if entry.seq <= known.seq or entry.end - entry.steps < known.end:
            return False
        self._advance(entry.sender, entry.seq, entry.end, in_the_log=entry.steps)
        return True

    def drop(self, entry: Entry) -> None:
        self.dropped += entry.steps
        self.unreported.add(entry.sender)
        self.senders.setdefault(entry.sender, Sender(entry.seq, entry.end)).dropped += entry.steps

    def settle(self, accounts: Accounts, busy: set[str]) -> None:
        """Brings the senders up to Redis's accounts, and notes which of them have gone.

        With the whole log read, what Redis accepted and the learner has not seen is lost.
        `busy` senders have entries that were read and still wait.
        """
        for name, (seq, end) in accounts.senders.items():
            # Listed even before it is read, so that retention spares the objects that it refers to.
            sender = self.senders.setdefault(name, Sender())
            if seq > sender.seq and accounts.tail is None:
                self._advance(name, seq, end, in_the_log=0)
            away = name not in accounts.alive and name not in busy and seq <= sender.seq
            sender.gone_ms = (sender.gone_ms or accounts.now_ms) if away else 0
            if name in accounts.forgotten:
                del self.senders[name]

    def long_gone(self, now_ms: int) -> set[str]:
        """Returns the senders to forget, which keeps the list short on a fleet whose members come and go."""
        return {name for name, s in self.senders.items() if 0 < s.gone_ms < now_ms - FORGET_AFTER_MS}

    def _advance(self, name: str, seq: int, end: int, in_the_log: int) -> None:
        sender = self.senders.setdefault(name, Sender())
        self.lost += end - sender.end - in_the_log
        self.seen += end - sender.end
        sender.seq, sender.end = seq, end
