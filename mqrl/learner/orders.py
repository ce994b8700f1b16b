"""The learner carries out the run's orders, between two updates."""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mqrl.broker.queue import Entry, last_entry, position
from mqrl.broker.steering import copied_orders
from mqrl.errors import BadInput, Corrupt, Unavailable
from mqrl.learner.state import Learning
from mqrl.learner.tenure import Tenure
from mqrl.run.pacing import COMMANDS_S, paced
from mqrl.run.stored.orders import Order, Orders, read_orders
from mqrl.run.stored.versions import read_pinned
from mqrl.store import Missing

log = logging.getLogger(__name__)

REDIS_POLL_S = 0.1
STORE_POLL_S = 5.0  # for an order whose giver did not reach Redis
REST_S = 0.05

# What a rollback leaves as it is: the replay, the counts that pace it, and the opponents.
_KEPT = ("replay.", "counts.", "league.")


class Steering:
    """The store is read on a thread of its own, so that its outage does not hold up training."""

    def __init__(self, learning: Learning, tenure: Tenure) -> None:
        self._learning, self._tenure = learning, tenure
        self._broker, self._retry = learning.intake.lease.broker, learning.retrier.retry
        self._reader = ThreadPoolExecutor(1, "orders")
        self._reading: Future[Orders] | None = None
        self._orders = Orders()
        self._heard = -1
        self._store_poll_s = paced(learning.objects.store, STORE_POLL_S, COMMANDS_S)
        self._redis_due = self._store_due = 0.0

    def __enter__(self) -> "Steering":
        """Before the gate opens, so that an emptied Redis lets nobody through who is paused or blocked."""
        self._take(self._retry("The store", lambda: read_orders(self._learning.objects)))
        self._retry("Redis", lambda: self._orders.copy_to(self._broker))
        self._heard, self._store_due = len(self._orders.given), time.monotonic() + self._store_poll_s
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.shutdown(wait=False)

    @property
    def run_is_over(self) -> bool:
        """Whether a limit is met, and no order waits. A rollback may leave a target to be reached again."""
        return self._learning.limit_met and not self._pending

    def holds_back(self) -> bool:
        """Carries out what is new. True if the run is paused or stopped, and so must not update."""
        self._listen()
        # The updates that an earlier learner published are repeated first, from the same data.
        if not (self._pending or self._halted) or not self._tenure.end_replay_if_level():
            return False
        learning = self._learning
        while self._pending:
            self._carry_out(self._pending.pop(0))
        learning.told_to_stop = self._orders.stop(learning.record.revision)
        if self._orders.paused and not learning.told_to_stop:
            seconds = learning.progress.seconds
            try:
                learning.retrier.sleep(REST_S)
                self._tenure.rest()
            finally:
                learning.progress.resume_clock(seconds)
                learning.charts.stopwatch.restart()
        return self._halted or learning.limit_met

    def _listen(self) -> None:
        if self._reading and self._reading.done():
            reading, self._reading = self._reading, None
            with contextlib.suppress(Unavailable):
                self._take(reading.result())
        if (now := time.monotonic()) < self._redis_due:
            return
        self._redis_due = now + REDIS_POLL_S
        copied = self._retry("Redis", lambda: copied_orders(self._broker))
        if copied < len(self._orders.given):
            self._retry("Redis", lambda: self._orders.copy_to(self._broker))
        if not self._reading and (copied != self._heard or now >= self._store_due):
            self._heard, self._store_due = copied, now + self._store_poll_s
            self._reading = self._reader.submit(read_orders, self._learning.objects, self._orders)

    def _take(self, orders: Orders) -> None:
        if self._orders.paused and not orders.paused:
            log.info("Resumed.")
        self._orders, self._pending = orders, orders.pending(self._learning.history.receipts)
        self._halted = orders.paused or orders.stop(self._learning.record.revision)

    def _carry_out(self, order: Order) -> None:
        """The order's effect and its receipt reach the store in one checkpoint, so a kill splits nothing."""
        learning, details = self._learning, order.details
        receipt: dict[str, Any] = {}
        if order.verb == "rollback":
            receipt = self._roll_back(details["version"])
        elif order.verb == "purge":
            until = position(details["until"])
            receipt = self._drop(lambda entry: position(entry.id) <= until)
        elif order.verb == "block" and details["name"] in self._orders.blocked:
            receipt = self._drop(lambda entry: entry.sender in details["senders"])
        learning.history.receipts[order.id] = receipt
        self._tenure.save_now()
        if "error" in receipt:
            log.warning("Could not roll back to version %d: %s", details["version"], receipt["error"])
        else:
            log.info("%s", _DONE[order.verb].format(**{"steps": 0, **details, **receipt}))

    def _drop(self, unwanted: Callable[[Entry], bool]) -> dict[str, int]:
        intake = self._learning.intake
        last = self._retry("Redis", lambda: last_entry(self._broker))
        while last and position(intake.ledger.cursor) < position(last.id) and intake.read():
            pass
        dropped = intake.drop_held(unwanted)
        return {"segments": len(dropped), "steps": sum(entry.steps for entry in dropped)}

    def _roll_back(self, number: int) -> dict[str, Any]:
        """It counts as an update, so that data from before it can be told from data after."""
        learning, trainer = self._learning, self._learning.trainer
        try:
            weights, saved = self._retry("The store", lambda: read_pinned(learning.objects, number))
        except (BadInput, Corrupt, Missing) as error:
            return {"error": str(error)}
        self._tenure.save_now()  # with the replay's last increment, which a restore would take for saved
        # All that can be cut short comes first, so that a last checkpoint has the whole rollback or none.
        on_policy = learning.record.config.replay is None
        receipt = self._drop(lambda _: on_policy)
        present = trainer.save()
        try:
            if saved:
                back = {k: v for k, v in saved.items() if not k.startswith(_KEPT)}
                trainer.restore(back | {k: v for k, v in present.items() if k.startswith(_KEPT)})
            else:
                trainer.load_weights(weights)
        except (KeyError, ValueError, RuntimeError) as error:
            trainer.restore(present)
            return {"error": f"It does not fit the run's present settings ({error!r:.200})."}
        progress = learning.progress
        progress.updates += 1
        progress.returns.clear()
        progress.lengths.clear()
        learning.intake.fresh_from = progress.updates if on_policy else 0
        return {**receipt, "published": self._tenure.branch_off(number)}


_DONE = {
    "pause": "Paused.",
    "block": "Blocked {name}, and dropped {steps:,} of its queued steps.",
    "purge": "Purged {steps:,} queued steps.",
    "rollback": "Rolled back to version {version}, which is now version {published}.",
}
