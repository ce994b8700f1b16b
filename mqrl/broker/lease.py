"""The learner's side of Redis. Every write here is refused, as `Deposed`, unless it holds the lease."""

import json
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mqrl.broker.connection import PROTOCOL, Broker, Deposed, as_dict
from mqrl.broker.queue import Entry, refusal
from mqrl.broker.versions import Version, checksum
from mqrl.config.settings import Config

LEASE_S = 2.0

Senders = dict[str, tuple[int, int]]  # collector id -> its last sequence number, and its steps so far


@dataclass(frozen=True)
class IdleState:
    """What Redis tells a learner that has read the whole log about why it gets no more."""

    produced: int
    promised: int  # steps that collectors are working on
    full: bool  # collectors wait for a trim
    stuck: bool  # collectors wait for a new version
    open: bool  # whether the gate lets collectors claim and push
    update: int  # of the version key, or -1
    revision: int  # of the settings that a collector awaits a learner for, or 0


@dataclass(frozen=True)
class Accounts:
    """Redis's list of senders, after it was reconciled with the learner's ledger."""

    senders: Senders
    alive: set[str]
    tail: str | None  # the id of the log's last entry, if it is after the cursor
    now_ms: int
    forgotten: set[str]  # no longer in Redis's list, as of this call


@dataclass(frozen=True)
class Lease:
    """A learner's right to lead the run. `token` is its worker's id, and `epoch` rises with each takeover."""

    broker: Broker
    token: str
    epoch: int
    stored_epoch: Callable[[], int] = lambda: 0  # asks the store for its newest

    @classmethod
    def acquire(cls, broker: Broker, token: str, stored_epoch: int = 0) -> "Lease | None":
        """Takes the lease, in an epoch after `stored_epoch`. Returns None while another learner holds it."""
        epoch = broker.script("lease", token, "acquire", int(LEASE_S * 1000), stored_epoch)
        return cls(broker, token, int(epoch)) if epoch else None

    def renew(self) -> None:
        """Extends the lease. It never waits for the store, so it cannot revive one that has run out."""
        self.broker.script("lease", self.token, "renew", int(LEASE_S * 1000))

    def confirm(self) -> None:
        """Extends the lease, or revives one that nobody has taken. Otherwise it raises Deposed."""
        self._guarded("lease", "renew", int(LEASE_S * 1000))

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
            hashes = (version.bundle.hashes[part] for part in ("acting", "rest"))
            args += [
                version.number,
                version.bundle.epoch,
                version.update,
                *hashes,
                keep_cached if parts else 0,
            ]
            for data in (parts["acting"], parts["rest"]) if parts else ():
                args += [memoryview(data), checksum(data)]
        return int(self._guarded("report", *args))

    def idle_state(self, cursor: str, missing_slots: Iterable[int] = ()) -> IdleState | None:
        """Returns why nothing follows the cursor, or None if something does after all.

        It also opens the turns in `missing_slots` again, so that collectors play them once more.
        """
        reply = self._guarded("idle_state", cursor, *missing_slots)
        if not reply:
            return None
        produced, promised, full, stuck, is_open, update, revision = map(int, reply)
        return IdleState(produced, promised, bool(full), bool(stuck), bool(is_open), update, revision)

    def reconcile(
        self, cursor: str, senders: Senders, long_gone: Container[str], forgotten_steps: int
    ) -> Accounts:
        """Brings Redis's list of senders up to the learner's, and returns it.

        Redis then forgets those of `long_gone` that have not come back.
        """
        rows = [word for name, place in senders.items() for word in (name, *place, int(name in long_gone))]
        known, alive, tail, now_ms, forgotten = self._guarded("reconcile", cursor, forgotten_steps, *rows)
        positions = {sender: text.split(":") for sender, text in as_dict(known).items()}
        return Accounts(
            {sender: (int(seq), int(end)) for sender, (seq, end) in positions.items()},
            {worker.decode() for worker in alive},
            tail.decode() or None,
            int(now_ms),
            {sender.decode() for sender in forgotten},
        )

    def trim(self, cursor: str) -> int:
        """Removes the entries up to the cursor. Returns the number in the version key, or -1."""
        return int(self._guarded("trim", cursor))

    def quarantine(self, entry: Entry, reason: str) -> None:
        """Keeps a note of an entry that the learner has refused."""
        self._guarded("quarantine", json.dumps(refusal(entry, reason)))

    def _guarded(self, script: str, *args: Any) -> Any:
        """Runs a script that needs the lease, and revives the lease if it ran out and nobody took it.

        Only the store can tell whether somebody did, since Redis may have lost its data.
        """
        while True:
            try:
                return self.broker.script(script, self.token, *args)
            except Deposed:
                holder = self.broker.command("HGET", self.broker.keys["state"], "holder")
                if holder != self.token.encode() or self.stored_epoch() > self.epoch:
                    raise
            self.broker.script("lease", self.token, "revive", int(LEASE_S * 1000))


def rules(config: Config, revision: int, max_bytes: int) -> dict[str, Any]:
    """Returns the state fields by which the scripts grant credits and accept pushes."""
    staleness = config.staleness
    return {
        "gate": "open",
        "protocol": PROTOCOL,
        "revision": revision,
        "batch": config.batch_size,
        "run_ahead": config.run_ahead,
        "useful": 0 if config.offline else config.useful_collectors,
        "furthest_ahead": config.furthest_ahead,
        "max_bytes": max_bytes,
        "max_reuse": staleness.max_reuse or 0,
        "max_age_ms": max(1, round(staleness.max_age_s * 1000)) if staleness.max_age_s else 0,
        "on_stale": staleness.on_stale,
        "slots": config.collector.count if staleness.lockstep else 0,
        "shares": config.shares,
    }
