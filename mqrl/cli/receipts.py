"""Waiting for the learner to carry out an order, and saying what came of it."""

import time
from collections.abc import Callable
from typing import Any

from mqrl.broker.view import View, read_view
from mqrl.cli.finding import Found
from mqrl.cli.terminal import answer, counted
from mqrl.errors import MqrlError, Unavailable
from mqrl.run.reports.status import Status, status_of
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.orders import Order

ANSWER_S = 30.0  # how long a living learner is waited for
POLL_S = 0.1


def await_receipt(found: Found, order: Order) -> dict[str, Any] | None:
    """What the learner did. None if there is no learner, or it takes too long: the order stands."""
    receipts: dict[str, dict[str, Any]] = {}

    def is_done(_: object, summary: dict[str, Any]) -> bool:
        if summary["receipts"] > found.summary["receipts"] and (state := newest_state(found.objects)):
            receipts.update(state["history"]["receipts"])
        return order.id in receipts and summary["receipts"] >= len(receipts)

    if not await_learner(found, is_done):
        return None
    if "error" in receipts[order.id]:
        raise MqrlError(f"The learner could not do it, and goes on as before. {receipts[order.id]['error']}")
    return receipts[order.id]


def conclude(
    found: Found, verb: str, receipt: dict[str, Any] | None, text: str, as_json: bool, **details: Any
) -> None:
    """With no receipt, the order has yet to reach a learner."""
    if receipt is None:
        if found.out_of_sight:
            text += "\nNo learner is in sight without --redis. A living one finds the order in seconds."
        elif has_a_learner(found.view):
            text += (
                "\nThe learner has not answered yet. The order stands, and `mqrl status` shows its effect."
            )
        else:
            text += "\nNo learner is alive. The order stands, and the next one carries it out first."
    result = {"run": found.name, "order": verb, "done": receipt is not None, **details, **(receipt or {})}
    answer(text, result, as_json=as_json)


def dropped_text(receipt: dict[str, Any] | None) -> str:
    if not (receipt and receipt["steps"]):
        return ""
    return f" Dropped {counted(receipt['segments'], 'segment')}, of {counted(receipt['steps'], 'step')}."


def await_learner(found: Found, is_done: Callable[[Status, dict[str, Any]], bool]) -> bool:
    deadline, broker = time.monotonic() + ANSWER_S, found.broker
    while broker and time.monotonic() < deadline:
        try:
            view = read_view(broker)
        except Unavailable:  # an embedded server ends with its run
            return is_done(*status_of(found.objects, found.head, None, None))
        if is_done(*status_of(found.objects, found.head, broker, view)):
            return True
        if not has_a_learner(view):
            break
        time.sleep(POLL_S)
    return False


def has_a_learner(view: View | None) -> bool:
    """One that leads, stands by or is starting."""
    return bool(view and (view.has_learner or any(w.get("role") == "learner" for w in view.workers.values())))
