"""Carries out the admin orders between two updates: pause, stop, block, purge, rollback and set."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mqrl.broker.queue import Entry, position
from mqrl.broker.steering import copied_orders
from mqrl.errors import BadInput, Corrupt, NewerFormat, Unavailable
from mqrl.learner.checkpointer import Checkpointer
from mqrl.learner.publisher import Publisher
from mqrl.learner.state import LearnerState
from mqrl.run.catalog import Edition
from mqrl.run.changes import read_edition
from mqrl.run.pacing import COMMANDS_S, paced
from mqrl.run.stored.best import present_task, retire_best
from mqrl.run.stored.orders import Order, Orders, read_orders
from mqrl.run.stored.versions import read_pinned
from mqrl.run.worker import Job
from mqrl.store import Missing

log = logging.getLogger(__name__)

REDIS_POLL_S = 0.1
STORE_POLL_S = 5.0  # for an order whose giver did not reach Redis

_DONE = {
    "pause": "Paused.",
    "block": "Blocked {name}, and dropped {steps:,} of its queued steps.",
    "purge": "Purged {steps:,} queued steps.",
    "rollback": "Rolled back to version {version}, which is now version {published}.",
}


class AdminOrders:
    """Follows the run's orders. The store is read on a thread, so its outage does not hold up training."""

    def __init__(self, job: Job, state: LearnerState, publisher: Publisher, checkpointer: Checkpointer):
        self._objects, self._record, self._broker = job.objects, job.record, job.broker
        self._retry = job.retrier.retry
        self._state, self._publisher, self._checkpointer = state, publisher, checkpointer
        self._reader = ThreadPoolExecutor(1, "orders")
        self._reading: Future[Orders] | None = None
        self._orders, self._halted = Orders(), False
        self._pending: list[Order] = []
        self._announced: Edition = (0, 0)
        self._unreadable: Edition | None = None
        self._heard = -1  # the number of orders in Redis's copy when the store was last read
        self._store_poll_s = paced(job.objects.store, STORE_POLL_S, COMMANDS_S)
        self._redis_due = self._store_due = 0.0

    @property
    def run_is_over(self) -> bool:
        """Whether a limit is met, and no order waits. A rollback may leave a target to be reached again."""
        return self._state.is_finished and not (self._pending or self._newer_edition())

    @property
    def paused(self) -> bool:
        return self._orders.paused and not self._state.told_to_stop

    def load(self) -> None:
        """Reads the orders from the store, and gives Redis its copy of who is paused or blocked."""
        self._take(self._retry("The store", lambda: read_orders(self._objects)))
        self._retry("Redis", lambda: self._orders.copy_to(self._broker))
        self._heard, self._store_due = len(self._orders.given), time.monotonic() + self._store_poll_s

    def hold_back(self) -> bool:
        """Carries out any new orders. Returns True if the run is paused or over, and so must not update."""
        self._listen()
        # The updates that an earlier learner published are repeated first, from the same data.
        edition = self._newer_edition()
        if not (self._pending or self._halted or edition) or not self._publisher.end_catching_up_if_level():
            return False
        if edition:
            self._change_settings(edition)
        while self._pending:
            self._carry_out(self._pending.pop(0))
        self._state.note_stop_order(self._orders.stop(self._record.revision))
        return self._halted or self._state.is_finished

    def close(self) -> None:
        self._reader.shutdown(wait=False)

    def _listen(self) -> None:
        """Has the store read when Redis tells of a new order, and now and then even if it does not."""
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
            self._reading = self._reader.submit(read_orders, self._objects, self._orders)

    def _take(self, orders: Orders) -> None:
        if self._orders.paused and not orders.paused:
            log.info("Resumed.")
        self._orders, self._pending = orders, orders.pending(self._state.receipts)
        self._announced = orders.edition
        if self._announced[0] > self._record.revision:
            self._checkpointer.look_for_revision()
        self._halted = orders.paused or orders.stop(self._record.revision)

    def _newer_edition(self) -> Edition | None:
        """Returns the record with live changes that the learner has yet to take, if there is one.

        The checkpointer finds one whose command was killed before it gave its order.
        """
        own, newest = self._state.record.edition, max(self._announced, self._checkpointer.stored_edition)
        return newest if newest > own and newest[0] == own[0] and newest != self._unreadable else None

    def _change_settings(self, edition: Edition) -> None:
        """Takes new settings, and saves before the next update, so that a kill cannot move the change."""
        state, objects = self._state, self._objects
        try:
            before, after = (
                self._retry("The store", functools.partial(read_edition, objects, own))
                for own in (state.record.edition, edition)
            )
        except (Corrupt, Missing, NewerFormat) as error:
            log.warning("Going on with the same settings. %s", error)
            self._unreadable = edition
            return
        self._checkpointer.collect(wait=True)  # a stop that cuts this short must leave nothing half done
        state.apply_settings(after)
        told = state.note_change(before, after)
        is_new_task = state.begin_live_task_if_new(self._publisher.hold_back_version())
        self._checkpointer.save_now()
        if is_new_task:  # the command may have been killed before it had
            self._retry("The store", lambda: retire_best(objects, present_task(objects)))
        log.info("Changed at update %s: %s.", f"{state.updates:,}", told or "nothing, in the end")

    def _carry_out(self, order: Order) -> None:
        """Stores an order's effect and its receipt in one checkpoint, so that a kill splits nothing."""
        details = order.details
        receipt: dict[str, Any] = {}
        if order.verb == "rollback":
            receipt = self._roll_back(details["version"])
        elif order.verb == "purge":
            receipt = self._drop(lambda entry: position(entry.id) <= position(details["until"]))
        elif order.verb == "block" and details["name"] in self._orders.blocked:
            receipt = self._drop(lambda entry: entry.sender in details["senders"])
        self._state.note_receipt(order.id, receipt)
        self._checkpointer.save_now()
        if "error" in receipt:
            log.warning("Could not roll back to version %d: %s", details["version"], receipt["error"])
        else:
            log.info("%s", _DONE[order.verb].format(**{"steps": 0, **details, **receipt}))

    def _drop(self, unwanted: Callable[[Entry], bool]) -> dict[str, int]:
        dropped = self._state.intake.drop_queued(unwanted)
        return {"segments": len(dropped), "steps": sum(entry.steps for entry in dropped)}

    def _roll_back(self, number: int) -> dict[str, Any]:
        """Goes back to a pinned version, under a new number. Returns the order's receipt."""
        try:
            weights, saved = self._retry("The store", lambda: read_pinned(self._objects, number))
        except (BadInput, Corrupt, Missing) as error:
            return {"error": str(error)}
        self._checkpointer.save_now()  # with the replay's last increment, which a restore takes for saved
        # All that can be cut short comes first, so that a last checkpoint has the whole rollback or none.
        on_policy = self._record.config.replay is None
        receipt = self._drop(lambda _: on_policy)
        if misfit := self._state.roll_back(weights, saved):
            return {"error": misfit}
        version = self._publisher.hold_back_version()
        self._state.begin_branch(version, rolled_back_to=number)
        return {**receipt, "published": version}
