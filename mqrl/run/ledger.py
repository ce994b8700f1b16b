"""The learner's account of every step that Redis accepted."""

from dataclasses import dataclass, field

from mqrl.broker.entries import START, Entry
from mqrl.broker.lease import Accounts

FORGET_AFTER_MS = 3_600_000


@dataclass
class Sender:
    seq: int = 0
    end: int = 0  # its steps so far
    dropped: int = 0
    seen_ms: int = 0


@dataclass
class Ledger:
    """Steps are numbered per sender, so a gap in the log shows however it came about."""

    cursor: str = START  # the last entry read
    senders: dict[str, Sender] = field(default_factory=dict)
    seen: int = 0  # the steps of all senders, ever: read, or found missing
    consumed: int = 0
    dropped: int = 0
    quarantined: int = 0
    lost: int = 0
    quarantined_entries: int = 0
    forgotten: list[str] = field(default_factory=list)  # gone from `senders`, and perhaps still in Redis

    def admit(self, entry: Entry) -> bool:
        """Moves the cursor. False if the entry is not a new one from the push script."""
        self.cursor = entry.id
        known = self.senders.get(entry.sender, Sender())
        if entry.seq <= known.seq or entry.end - entry.steps < known.end:
            return False
        self._advance(entry.sender, entry.seq, entry.end, in_the_log=entry.steps)
        return True

    def drop(self, entry: Entry) -> None:
        self.dropped += entry.steps
        self.senders.setdefault(entry.sender, Sender(entry.seq, entry.end)).dropped += entry.steps

    def settle(self, accounts: Accounts) -> None:
        """With the whole log read, what Redis accepted and the learner has not seen is lost."""
        for name, (seq, end) in accounts.senders.items() if accounts.tail is None else ():
            if seq > self.senders.get(name, Sender()).seq:
                self._advance(name, seq, end, in_the_log=0)

    def forget_the_long_gone(self, accounts: Accounts, busy: set[str]) -> None:
        """Keeps the list short on a fleet whose members come and go. `busy` still have entries waiting."""
        for name, sender in list(self.senders.items()):
            all_read = accounts.senders.get(name, (0, 0))[0] <= sender.seq
            if name in accounts.alive or name in busy or not all_read or not sender.seen_ms:
                sender.seen_ms = accounts.now_ms
            elif accounts.now_ms - sender.seen_ms > FORGET_AFTER_MS:
                del self.senders[name]
                self.forgotten = [*self.forgotten[-10_000:], name]

    def _advance(self, name: str, seq: int, end: int, in_the_log: int) -> None:
        sender = self.senders.setdefault(name, Sender())
        self.lost += end - sender.end - in_the_log
        self.seen += end - sender.end
        sender.seq, sender.end = seq, end
