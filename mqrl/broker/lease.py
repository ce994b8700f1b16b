"""The learner's side of Redis. Every write here is refused, as `Deposed`, unless it holds the lease."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import Broker, as_dict
from mqrl.broker.entries import Entry
from mqrl.broker.keys import PROTOCOL
from mqrl.broker.versions import Version
from mqrl.config.settings import Config

LEASE_S = 2.0

Senders = dict[str, tuple[int, int]]  # collector id -> its last sequence number, and its steps so far


@dataclass(frozen=True)
class Hunger:
    """Why a learner that has read the whole log gets no more."""

    produced: int
    promised: int  # steps that collectors are working on
    full: bool  # collectors wait for a trim
    stuck: bool  # collectors wait for a new version


@dataclass(frozen=True)
class Accounts:
    senders: Senders
    alive: set[str]
    tail: str | None  # the id of the log's last entry, if it is after the cursor
    now_ms: int


@dataclass(frozen=True)
class Lease:
    broker: Broker
    token: str
    epoch: int

    @classmethod
    def acquire(cls, broker: Broker, token: str, stored_epoch: int = 0) -> "Lease | None":
        epoch = broker.script("acquire", token, int(LEASE_S * 1000), stored_epoch)
        return cls(broker, token, int(epoch)) if epoch else None

    def renew(self) -> None:
        self.broker.script("renew", self.token, int(LEASE_S * 1000))

    def report(
        self,
        fields: Mapping[str, Any],
        version: Version | None = None,
        parts: Mapping[str, bytes] | None = None,
        keep_cached: int = 0,
    ) -> int:
        """Sets state fields and, if given, publishes a version, all at once. Returns the steps produced."""
        args: list[Any] = [2 * len(fields), *(word for field in fields.items() for word in field)]
        if version:
            bundle = version.bundle
            args += [
                bundle.number,
                bundle.epoch,
                version.update,
                bundle.hashes["acting"],
                bundle.hashes["rest"],
            ]
            args += [keep_cached, memoryview(parts["acting"]), memoryview(parts["rest"])] if parts else [0]
        return int(self.broker.script("report", self.token, *args))

    def hunger(self, cursor: str, missing_slots: Iterable[int] = ()) -> Hunger | None:
        reply = self.broker.script("starve", self.token, cursor, *missing_slots)
        return Hunger(int(reply[0]), reply[1], bool(reply[2]), bool(reply[3])) if reply else None

    def reconcile(
        self, cursor: str, senders: Senders, forgotten: Iterable[str], their_steps: int
    ) -> Accounts:
        """`their_steps` is the sum over every sender that was ever forgotten."""
        rows = [word for sender, position in senders.items() for word in (sender, *position)]
        rows += [word for sender in forgotten for word in (sender, "forget", 0)]
        known, alive, tail, now_ms = self.broker.script("reconcile", self.token, cursor, their_steps, *rows)
        positions = {sender: text.split(":") for sender, text in as_dict(known).items()}
        return Accounts(
            {sender: (int(seq), int(end)) for sender, (seq, end) in positions.items()},
            {worker.decode() for worker in alive},
            tail.decode() or None,
            int(now_ms),
        )

    def trim(self, cursor: str) -> int:
        """Returns the number in the version key, or -1."""
        return int(self.broker.script("trim", self.token, cursor))

    def quarantine(self, entry: Entry, reason: str) -> None:
        note = {"id": entry.id, "sender": entry.sender, "seq": entry.seq, "steps": entry.steps}
        note |= {"bytes": entry.size, "reason": reason[:500], "first_bytes": entry.data[:256].hex()}
        self.broker.script("quarantine", self.token, json.dumps(note))


def rules(config: Config, revision: int, max_bytes: int) -> dict[str, Any]:
    """The state fields by which the scripts grant credits and accept pushes."""
    staleness = config.staleness
    return {
        "gate": "open",
        "protocol": PROTOCOL,
        "revision": revision,
        "batch": config.batch_size,
        "run_ahead": config.run_ahead,
        "max_bytes": max_bytes,
        "max_reuse": staleness.max_reuse or 0,
        "max_age_ms": max(1, round(staleness.max_age_s * 1000)) if staleness.max_age_s else 0,
        "on_stale": staleness.on_stale,
        "slots": config.collector.count if staleness.lockstep else 0,
    }
