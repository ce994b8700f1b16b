"""Turns the log into batches. What a batch holds follows from the log alone, so a restart repeats it."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mqrl.broker.lease import Accounts, Lease
from mqrl.broker.queue import START, Entry, position, read_entries, refusal
from mqrl.broker.view import read_view
from mqrl.errors import Corrupt
from mqrl.run.ledger import Ledger, Sender
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.run.stored.checkpoints import saved_entries
from mqrl.store.backend import Missing
from mqrl.store.layout import RunStore, get_segment
from mqrl.wire.segment import Segment, decode
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

READ_AHEAD = 16
HOPELESS_SEGMENTS, HOPELESS_S = 10, 2.0  # of nothing but unfit segments, from every collector


class Accepted(NamedTuple):
    entry: Entry
    segment: Segment
    lag: int


class _Unfit(Corrupt):
    """A segment that is whole, but holds values that cannot be learned from."""


@dataclass
class _Drought:
    """The unfit segments since the last fit one."""

    since: float = field(default_factory=time.monotonic)
    senders: Counter[str] = field(default_factory=Counter)


class Intake:
    """An entry waits in the inbox, is then dropped, quarantined or accepted, and at last consumed.

    Each call that can fail comes before or after a change to the ledger, never in the middle of one.
    """

    lease: Lease  # set by each tenure

    def __init__(self, record: Record, objects: RunStore, retrier: Retrier) -> None:
        self.ledger = Ledger()
        self.surplus = 0  # steps by which earlier batches ran over; the next is that much smaller
        self.bytes_read = 0
        self.wants: Callable[[Tensors], bool] = lambda segment: True
        self.unwanted_version: int | None = None  # of the last segment that `wants` turned down
        self.fresh_from = 0  # data made before this update is dropped, as it came before a rollback
        self._refused: deque[dict[str, Any]] = deque(maxlen=100)
        self.inherited_until = START  # where the log ended when this learner took over
        self._inbox: deque[Entry] = deque()
        self._accepted: list[Accepted] = []
        self._record, self._objects, self._retrier = record, objects, retrier
        self._max_bytes = record.schema.nbytes(worst_case=True)
        self._fetcher = ThreadPoolExecutor(2, "fetch")
        self._fetches: dict[str, Future[bytes]] = {}
        self._warned_at = -np.inf
        self.hopeless: str | None = None  # why no collector's data can be used
        self._drought: _Drought | None = None
        self._fit = self._unfit = 0  # segments that this process has checked, before the drought
        self._reconciled_ms = 0  # on Redis's clock

    @property
    def held(self) -> list[Entry]:
        """Read, and still queued."""
        return [*(accepted.entry for accepted in self._accepted), *self._inbox]

    @property
    def missing_slots(self) -> set[int]:
        """The lockstep slots, or the shares of a generation, that the batch still waits for."""
        return set(range(self._record.config.turns)) - {accepted.segment.slot for accepted in self._accepted}

    def read(self, block_ms: int = 0) -> bool:
        """Moves entries from Redis to the inbox. False if there were none."""
        broker, ledger = self.lease.broker, self.ledger
        entries = self._retrier.retry(
            "Redis", lambda: read_entries(broker, ledger.cursor, READ_AHEAD, block_ms)
        )
        lost = ledger.lost
        for entry in entries:
            self.bytes_read += entry.size
            if ledger.admit(entry):
                self._enqueue(entry)
            else:
                reason = (
                    "it repeats a sequence number" if entry.seq else "it did not come through the push script"
                )
                self._quarantine(replace(entry, steps=0), reason)
        self._report_loss(lost)
        return bool(entries)

    def next_batch(self, updates: int) -> list[Accepted] | None:
        """Sifts the inbox. A batch counts as consumed from the moment that it is returned."""
        config = self._record.config
        max_lag = 0 if config.turns else config.staleness.max_lag
        while self._inbox:
            entry = self._inbox[0]
            # Weights can be ahead of the learner's, if it lost updates along with Redis's data.
            lag = abs(updates - entry.update)
            try:
                segment = self._open(entry) if lag <= max_lag and entry.update >= self.fresh_from else None
            except Corrupt as error:
                self._quarantine(self._dequeue(), str(error))
                if isinstance(error, _Unfit):
                    self._note_unfit(entry.sender, str(error))
                continue
            except Missing:
                self._write_off(self._dequeue())
                continue
            self._dequeue()
            if segment is None or not self._is_wanted(segment):
                self.ledger.drop(entry)
                continue
            self._accepted.append(Accepted(entry, segment, lag))
            steps = sum(accepted.entry.steps for accepted in self._accepted)
            if config.turns:
                if not self.missing_slots:
                    return sorted(self._consume(steps), key=lambda accepted: accepted.segment.slot)
            elif self.surplus + steps >= config.batch_size:
                self.surplus = (self.surplus + steps) % config.batch_size
                return self._consume(steps)
        return None

    def reconcile(self) -> Accounts:
        """Squares the ledger with Redis, either of which may know of steps that the other does not."""
        ledger, lost = self.ledger, self.ledger.lost
        senders = {name: (sender.seq, sender.end) for name, sender in ledger.senders.items()}
        others = ledger.seen - sum(end for _, end in senders.values())
        busy = {entry.sender for entry in self.held}
        long_gone = ledger.long_gone(self._reconciled_ms) - busy
        accounts = self._retrier.retry(
            "Redis", lambda: self.lease.reconcile(ledger.cursor, senders, long_gone, others)
        )
        ledger.settle(accounts, busy)
        self._reconciled_ms = accounts.now_ms
        self._report_loss(lost)
        return accounts

    def save(self) -> tuple[dict[str, Any], Tensors]:
        """Held entries go into the checkpoint, so that all that was read can be trimmed."""
        held = self.held
        entries = [{**vars(entry), "data": None} for entry in held]
        payloads = {f"held.{n}": np.frombuffer(entry.data, np.uint8) for n, entry in enumerate(held)}
        state = {"ledger": self.ledger.save(), "surplus": self.surplus, "held": entries}
        return {**state, "fresh_from": self.fresh_from, "refused": list(self._refused)}, payloads

    def restore(self, state: dict[str, Any], tensors: Tensors) -> None:
        senders = {name: Sender(**sender) for name, sender in state["ledger"]["senders"].items()}
        self.ledger = Ledger(**{**state["ledger"], "senders": senders})
        self.surplus = state["surplus"] % self._record.config.batch_size
        self.fresh_from = state["fresh_from"]
        self._refused.extend(state["refused"])
        for entry in saved_entries(state, tensors):
            self._enqueue(entry)

    def drop_held(self, unwanted: Callable[[Entry], bool] = lambda _: True) -> list[Entry]:
        dropped = [entry for entry in self.held if unwanted(entry)]
        for entry in dropped:
            self.ledger.drop(entry)
            self._fetches.pop(entry.id, None)
        self._inbox = deque(entry for entry in self._inbox if not unwanted(entry))
        self._accepted = [accepted for accepted in self._accepted if not unwanted(accepted.entry)]
        return dropped

    def _is_wanted(self, segment: Segment) -> bool:
        """A second segment for the same turn is not."""
        if not self.wants(segment.arrays):
            self.unwanted_version = segment.version
            return False
        return not self._record.config.turns or segment.slot in self.missing_slots

    def _enqueue(self, entry: Entry) -> None:
        self._inbox.append(entry)
        if name := entry.ref:
            self._fetches[entry.id] = self._fetcher.submit(
                self._retrier.retry, "The store", lambda: get_segment(self._objects, name)
            )

    def _dequeue(self) -> Entry:
        self._fetches.pop(self._inbox[0].id, None)
        return self._inbox.popleft()

    def _open(self, entry: Entry) -> Segment:
        payload = entry.data
        if fetch := self._fetches.get(entry.id):
            while not wait([fetch], timeout=0.1).done:
                self._retrier.sleep(0)
            payload = fetch.result()
        segment = decode(payload, self._max_bytes)
        try:
            self._record.schema.check(segment.arrays, entry.steps)
        except Corrupt as error:
            raise _Unfit(str(error)) from None
        self._unfit += self._drought.senders.total() if self._drought else 0
        self._fit, self._drought = self._fit + 1, None
        return segment

    def _note_unfit(self, sender: str, reason: str) -> None:
        """The more often segments have been unfit among fit ones, the longer a drought must last."""
        drought = self._drought = self._drought or _Drought()
        drought.senders[sender] += 1
        count, enough = drought.senders.total(), HOPELESS_SEGMENTS * (1 + 3 * self._unfit / max(self._fit, 1))
        if count >= enough and time.monotonic() >= drought.since + HOPELESS_S:
            workers = self._retrier.retry("Redis", lambda: read_view(self.lease.broker)).workers
            sources = {
                name for name, about in workers.items() if about.get("role") in ("collector", "gateway")
            }
            if sources and sources <= drought.senders.keys():
                self.hopeless = (
                    f"The run has stopped, as it could use none of the last {count:,} segments. In the last, "
                    f"{reason}. Mend the environment, which `mqrl check` helps with, and resume the run."
                )

    def _consume(self, steps: int) -> list[Accepted]:
        batch, self._accepted = self._accepted, []
        self.ledger.consumed += steps
        return batch

    def _quarantine(self, entry: Entry, reason: str) -> None:
        self.ledger.quarantined += entry.steps
        self.ledger.quarantined_entries += 1
        self._refused.append(refusal(entry, reason))
        if time.monotonic() > self._warned_at + 1:
            self._warned_at = time.monotonic()
            log.warning("Quarantined a segment from collector %r: %s.", entry.sender, reason)
        self._retrier.retry("Redis", lambda: self.lease.quarantine(entry, reason))

    def _write_off(self, entry: Entry) -> None:
        if position(entry.id) > position(self.inherited_until):
            self._quarantine(entry, "the object that it refers to is not in the store")
        else:  # a checkpoint that has since been damaged covered it, and so deleted it
            self.ledger.lost += entry.steps
            self._report_loss(self.ledger.lost - entry.steps)

    def _report_loss(self, before: int) -> None:
        if self.ledger.lost > before:
            log.warning(
                "%s steps that Redis had accepted are gone from its log. They count as lost.",
                f"{self.ledger.lost - before:,}",
            )
