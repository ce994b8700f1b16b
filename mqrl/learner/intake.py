"""Turns the log into batches. What a batch holds follows from the log alone, so a restart repeats it."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mqrl.broker.lease import Accounts, IdleState, Lease
from mqrl.broker.queue import START, Entry, last_entry, position, read_entries, refusal
from mqrl.broker.view import Totals, read_view
from mqrl.errors import Corrupt
from mqrl.run.ledger import Ledger, Sender
from mqrl.run.stored.checkpoints import saved_entries
from mqrl.run.worker import Job
from mqrl.store import Missing
from mqrl.store.layout import get_segment
from mqrl.wire.segment import Segment, decode
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

READ_AHEAD = 16
RECONCILE_S = 60.0  # for each 200 senders, since its work grows with them
SLOWEST_RECONCILE_S = 900.0
LAST_SEGMENTS_S = 1.0
HOPELESS_SEGMENTS, HOPELESS_S = 10, 2.0  # of nothing but unfit segments, from every collector

_REPEATED, _NOT_PUSHED = "it repeats a sequence number", "it did not come through the push script"


class Accepted(NamedTuple):
    """A segment that has passed every check and goes into a batch."""

    entry: Entry
    segment: Segment
    lag: int


class _Unfit(Corrupt):
    """A segment that is whole, but holds values that cannot be learned from."""


class Intake:
    """Reads the log, and keeps the ledger of what became of each step.

    An entry waits in the inbox, is then dropped, quarantined or accepted, and at last consumed.
    Each call that can fail comes before or after a change to the ledger, never in the middle of one.
    """

    lease: Lease  # of the present epoch; see `attach`

    def __init__(self, job: Job, wants: Callable[[Tensors], bool]) -> None:
        self.ledger = Ledger()
        self.surplus = 0  # steps by which earlier batches ran over; the next is that much smaller
        self.bytes_read = 0
        self.unwanted_version: int | None = None  # of the last segment that `wants` turned down
        self._fresh_from = 0  # data made before this update is dropped, as it came before a rollback
        self._refused: deque[dict[str, Any]] = deque(maxlen=100)
        self._backlog_end = START  # where the log ended when this learner took over
        self._inbox: deque[Entry] = deque()
        self._accepted: list[Accepted] = []
        self._record, self._objects, self._retrier, self._wants = job.record, job.objects, job.retrier, wants
        self._max_bytes = job.record.schema.nbytes(worst_case=True)
        self._fetcher = ThreadPoolExecutor(2, "fetch")
        self._fetches: dict[str, Future[bytes]] = {}
        self._warned_at = self._streak_began = self._reconciled_at = -np.inf
        self.fatal_error: str | None = None  # why no collector's data can be used
        self._streak: Counter[str] = Counter()  # unfit segments since the last fit one, by sender
        self._fit = self._unfit = 0  # segments that this process has checked, before the streak
        self._reconciled_ms = 0  # on Redis's clock

    @property
    def held(self) -> list[Entry]:
        """The entries that have been read, and still count as queued."""
        return [*(accepted.entry for accepted in self._accepted), *self._inbox]

    @property
    def _missing_slots(self) -> set[int]:
        """The lockstep slots, or the shares of a generation, that the batch still waits for."""
        return set(range(self._record.config.turns)) - {accepted.segment.slot for accepted in self._accepted}

    @property
    def has_read_backlog(self) -> bool:
        return position(self.ledger.cursor) >= position(self._backlog_end)

    def attach(self, lease: Lease) -> None:
        """Makes it use the lease of a new epoch."""
        self.lease, self._reconciled_at = lease, time.monotonic()

    def mark_backlog(self) -> None:
        """Reconciles, and notes where the log ends as this learner takes over."""
        self._backlog_end = self.reconcile().tail or self.ledger.cursor

    def read(self, block_ms: int = 0) -> bool:
        """Moves entries from Redis to the inbox. Returns False if there were none."""
        broker, cursor, lost = self.lease.broker, self.ledger.cursor, self.ledger.lost
        entries = self._retrier.retry("Redis", lambda: read_entries(broker, cursor, READ_AHEAD, block_ms))
        for entry in entries:
            self.bytes_read += entry.size
            if self.ledger.admit(entry):
                self._enqueue(entry)
            else:
                self._quarantine(replace(entry, steps=0), _REPEATED if entry.seq else _NOT_PUSHED)
        self._report_loss(lost)
        return bool(entries)

    def next_batch(self, updates: int, *, singly: bool = False) -> list[Accepted] | None:
        """Sifts the inbox until a batch is full. That counts as consumed as soon as it is returned.

        With `singly`, each segment is a batch, whatever its lag.
        """
        config = self._record.config
        max_lag = np.inf if singly else 0 if config.turns else config.staleness.max_lag
        while self._inbox:
            entry = self._inbox[0]
            # Weights can be ahead of the learner's, if it lost updates along with Redis's data.
            lag = abs(updates - entry.update)
            try:
                segment = self._open(entry) if lag <= max_lag and entry.update >= self._fresh_from else None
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
            if singly:
                return self._consume(steps)
            if config.turns:
                if not self._missing_slots:
                    return sorted(self._consume(steps), key=lambda accepted: accepted.segment.slot)
            elif self.surplus + steps >= config.batch_size:
                self.surplus = (self.surplus + steps) % config.batch_size
                return self._consume(steps)
        return None

    def idle_state(self) -> IdleState | None:
        """Asks Redis why nothing comes. Returns None if the log has more after all."""
        cursor, slots = self.ledger.cursor, self._missing_slots
        return self._retrier.retry("Redis", lambda: self.lease.idle_state(cursor, slots))

    def waiting_for(self, idle: IdleState) -> str:
        """Says what the next batch waits for, as the learner's status."""
        if slots := self._missing_slots:
            what = "shares" if self._record.config.shares else "lockstep slots"
            return f"waiting for {what} {', '.join(map(str, sorted(slots)[:8]))}"
        if idle.promised:
            return f"waiting for {idle.promised:,} steps that collectors are playing"
        return "waiting for collectors"

    def await_last_segments(self) -> None:
        """If this process is stopping, reads on briefly, as collectors that stop too send what they have."""
        deadline = time.monotonic() + LAST_SEGMENTS_S
        while self._retrier.stopping and time.monotonic() < deadline:
            if not self.read(5):
                idle = self._retrier.retry("Redis", lambda: self.lease.idle_state(self.ledger.cursor))
                if idle and not idle.promised:
                    break

    def read_to_end(self) -> None:
        """Reads all of a log that is closed, and reconciles."""
        while self.read():
            pass
        self.reconcile()

    def reconcile_if_due(self) -> None:
        every_s = min(RECONCILE_S * max(len(self.ledger.senders) / 200, 1), SLOWEST_RECONCILE_S)
        if time.monotonic() > self._reconciled_at + every_s:
            self._reconciled_at = time.monotonic()
            self.reconcile()

    def reconcile(self) -> Accounts:
        """Squares the ledger with Redis, either of which may know of steps that the other does not."""
        ledger, cursor, lost = self.ledger, self.ledger.cursor, self.ledger.lost
        senders = {name: (sender.seq, sender.end) for name, sender in ledger.senders.items()}
        others = ledger.seen - sum(end for _, end in senders.values())
        busy = {entry.sender for entry in self.held}
        gone = ledger.long_gone(self._reconciled_ms) - busy
        accounts = self._retrier.retry("Redis", lambda: self.lease.reconcile(cursor, senders, gone, others))
        ledger.settle(accounts, busy)
        self._reconciled_ms = accounts.now_ms
        self._report_loss(lost)
        return accounts

    def take_drops(self, *, again: bool) -> dict[str, int]:
        """Returns the dropped steps of each sender with a drop since the last call, or `again` with any."""
        return self.ledger.take_drops(again)

    def summary(self) -> dict[str, Any]:
        """Returns its part of the run's status."""
        ledger, held = self.ledger, self.held
        steps, size = sum(e.steps for e in held), sum(e.size for e in held)
        oldest = held[0].id if held else None
        return {
            "seen": ledger.seen,
            "steps": {fate: getattr(ledger, fate) for fate in ("consumed", "dropped", "quarantined", "lost")},
            "held": {"steps": steps, "segments": len(held), "bytes": size, "oldest": oldest},
            "quarantined_entries": ledger.quarantined_entries,
        }

    def save(self) -> tuple[dict[str, Any], Tensors]:
        """Returns its part of a checkpoint. Held entries go in whole, so all that was read can be trimmed."""
        held = self.held
        entries = [{**vars(entry), "data": None} for entry in held]
        payloads = {f"held.{n}": np.frombuffer(entry.data, np.uint8) for n, entry in enumerate(held)}
        state = {"ledger": self.ledger.save(), "surplus": self.surplus, "held": entries}
        return {**state, "fresh_from": self._fresh_from, "refused": list(self._refused)}, payloads

    def restore(self, state: dict[str, Any], tensors: Tensors) -> None:
        senders = {name: Sender(**sender) for name, sender in state["ledger"]["senders"].items()}
        self.ledger = Ledger(**{**state["ledger"], "senders": senders})
        self.surplus = state["surplus"] % self._record.config.batch_size
        self._fresh_from = state["fresh_from"]
        self._refused.extend(state["refused"])
        for entry in saved_entries(state, tensors):
            self._enqueue(entry)

    def skip_log(self, totals: Totals, consumed: int) -> None:
        """Starts after all that Redis has accepted, for weights that came without a checkpoint.

        Which of the log's entries are in those weights cannot be told, and none may count twice.
        """
        senders = {name: Sender(*place) for name, place in totals.senders.items()}
        seen = max(totals.produced, consumed)
        self.ledger = Ledger(totals.last_id, senders, seen, consumed=consumed, lost=seen - consumed)

    def drop_older_than(self, update: int) -> None:
        """From now on, drops each segment that was played with the weights of an earlier update."""
        self._fresh_from = update

    def drop_queued(self, unwanted: Callable[[Entry], bool]) -> list[Entry]:
        """Reads the log up to its present end, and then drops and returns the unwanted entries."""
        last = self._retrier.retry("Redis", lambda: last_entry(self.lease.broker))
        while last and position(self.ledger.cursor) < position(last.id) and self.read():
            pass
        return self.drop_held(unwanted)

    def drop_held(self, unwanted: Callable[[Entry], bool] = lambda _: True) -> list[Entry]:
        dropped = [entry for entry in self.held if unwanted(entry)]
        for entry in dropped:
            self.ledger.drop(entry)
            self._fetches.pop(entry.id, None)
        self._inbox = deque(entry for entry in self._inbox if not unwanted(entry))
        self._accepted = [accepted for accepted in self._accepted if not unwanted(accepted.entry)]
        return dropped

    def _is_wanted(self, segment: Segment) -> bool:
        """Returns False if the trainer turns it down, or if the batch has one for its slot already."""
        if not self._wants(segment.arrays):
            self.unwanted_version = segment.version
            return False
        return not self._record.config.turns or segment.slot in self._missing_slots

    def _enqueue(self, entry: Entry) -> None:
        self._inbox.append(entry)
        if name := entry.ref:
            fetch = partial(get_segment, self._objects, name)
            self._fetches[entry.id] = self._fetcher.submit(self._retrier.retry, "The store", fetch)

    def _dequeue(self) -> Entry:
        self._fetches.pop(self._inbox[0].id, None)
        return self._inbox.popleft()

    def _open(self, entry: Entry) -> Segment:
        """Returns the entry's segment, decoded and checked. Raises Missing or Corrupt."""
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
        self._fit, self._unfit = self._fit + 1, self._unfit + self._streak.total()
        self._streak.clear()
        return segment

    def _note_unfit(self, sender: str, reason: str) -> None:
        """Gives the run up as hopeless after a streak of unfit segments from every collector.

        The more often segments have been unfit among fit ones, the longer the streak must last.
        """
        if not self._streak:
            self._streak_began = time.monotonic()
        self._streak[sender] += 1
        count, enough = self._streak.total(), HOPELESS_SEGMENTS * (1 + 3 * self._unfit / max(self._fit, 1))
        if count >= enough and time.monotonic() >= self._streak_began + HOPELESS_S:
            workers = self._retrier.retry("Redis", lambda: read_view(self.lease.broker)).workers
            sources = {name for name, w in workers.items() if w.get("role") in ("collector", "gateway")}
            if sources and sources <= self._streak.keys():
                self.fatal_error = (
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
        """Accounts for an entry whose segment is not in the store."""
        if position(entry.id) > position(self._backlog_end):
            self._quarantine(entry, "the object that it refers to is not in the store")
        else:  # a checkpoint that has since been damaged covered it, and so deleted it
            self.ledger.lost += entry.steps
            self._report_loss(self.ledger.lost - entry.steps)

    def _report_loss(self, before: int) -> None:
        if (lost := self.ledger.lost - before) > 0:
            steps = f"{lost:,}"
            log.warning("%s steps that Redis had accepted are gone from its log. They count as lost.", steps)
