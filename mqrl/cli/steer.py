"""`mqrl pause`, `resume`, `stop`, `scale`, `block` and `unblock`.

It also holds what every command that gives an order uses to wait for the learner's receipt.
"""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument

from mqrl.api.steering import RunSnapshot, await_learner, has_a_learner, order_stop, snapshot_for_steering
from mqrl.api.terminal import say
from mqrl.broker.steering import MAX_COLLECTORS, Scale, look_at_scale
from mqrl.cli import options as o
from mqrl.cli.output import confirm, counted, one_line, print_result
from mqrl.errors import BadInput, MqrlError, nearest
from mqrl.fleet.location import RunLocation
from mqrl.run.pacing import paced
from mqrl.run.reports.status import PRODUCERS
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.orders import (
    REREAD_S,
    Order,
    ScaleOrders,
    configured,
    give_order,
    give_scale_order,
    read_orders,
    unscalable,
)

Worker = Annotated[
    str,
    Argument(
        metavar="WORKER", help="A collector's id, or a host for all of its collectors.", show_default=False
    ),
]

Count = Annotated[
    str | None,
    Argument(
        metavar="[N|auto]",
        help=f"Collectors on all hosts together, from 0 to {MAX_COLLECTORS}. Without it, show the count.",
        show_default=False,
    ),
]


@o.grouped
def pause(where: o.Where, as_json: o.Json = False) -> None:
    """Hold the run: the learner saves and waits, and collectors wait. It lasts until `resume`."""
    run = _unfinished(snapshot_for_steering(RunLocation.of(*where)))
    if read_orders(run.objects).paused:
        return report_order(run, "pause", {}, f"The run {run.name!r} is already paused.", as_json)
    receipt = await_receipt(run, give_order(run.objects, run.broker, "pause"))
    text = f"The run {run.name!r} is paused{'' if receipt is None else ' and saved'}. `mqrl resume` goes on."
    return report_order(run, "pause", receipt, text, as_json)


@o.grouped
def resume(where: o.Where, as_json: o.Json = False) -> None:
    """Let a paused run go on."""
    run = snapshot_for_steering(RunLocation.of(*where))
    if not read_orders(run.objects).paused:
        _unfinished(run)
        text = f"The run {run.name!r} is not paused."
    else:
        give_order(run.objects, run.broker, "resume")
        text = f"The run {run.name!r} is no longer paused."
    if not has_a_learner(run.view) and not run.may_be_live:
        text += " It has no learner: `mqrl train` or `mqrl learner` starts one."
    report_order(run, "resume", {}, text, as_json)


@o.grouped
def stop(yes: o.Yes = False, *, where: o.Where, as_json: o.Json = False) -> None:
    """Finish the run as a limit would: the learner saves, and every role on every host exits."""
    run = snapshot_for_steering(RunLocation.of(*where))
    if run.status["state"] == "finished":
        return report_order(run, "stop", {}, f"The run {run.name!r} has already finished.", as_json)
    living = "workers" if run.may_be_live else counted(len(run.status["workers"]), "worker")
    confirm(
        f"This finishes the run {run.name!r}, and ends its {living}. `mqrl train` can resume it.", yes=yes
    )
    finished = order_stop(run)
    text = f"The run {run.name!r} {'has saved and finished' if finished else 'is told to stop'}."
    return report_order(run, "stop", {} if finished else None, text, as_json)


@o.grouped
def scale(count: Count = None, *, where: o.Where, as_json: o.Json = False) -> None:
    """Set the number of collectors, or hand it back to the autoscaler.

    `train`, `collector --count auto` and /scale follow it. Collectors that leave send what they have first.
    """
    # Imported here, since the other commands of this module start sooner without them.
    from mqrl.run.home import require_own_store
    from mqrl.run.record import open_run

    override = None if count is None else o.count_or_auto(count, "The count")
    if override is not None and override > MAX_COLLECTORS:
        raise BadInput(f"The count is from 0 to {MAX_COLLECTORS}, not {override}.")
    location = RunLocation.of(*where)
    objects, record = open_run(location.store, location.run)
    config, broker = record.config, location.live_broker(objects, record)
    if (fixed := unscalable(config)) and override is not None:
        raise BadInput(f"The run {objects.run!r} cannot be scaled. {fixed[1]}")

    # Redis first, so that a wrong --redis, or a user who may only look, changes nothing.
    if broker and count is not None:
        broker.check_steering()
        require_own_store(objects, broker)
    current = look_at_scale(broker) if broker else Scale()
    order = (
        ScaleOrders(objects).newest(current) if count is None else give_scale_order(objects, broker, override)
    )
    if count is not None and broker is None:
        within_s = paced(objects.store, REREAD_S)
        say(
            f"Noted in the store. If the run is live on a Redis of yours, it follows within {within_s:.0f} s."
        )

    shown = replace(current, order=order).shown()
    if own := fixed or (order.override is None and configured(config)):
        shown = {"collectors": own[0], "reason": own[1], "override": None}
    elif shown is None:
        shown = {"collectors": None, "reason": "No autoscaler has given a count.", "override": None}
    collectors = "auto" if shown["collectors"] is None else shown["collectors"]
    print_result(f"Collectors: {collectors}. {shown['reason']}", shown, as_json=as_json)


@o.grouped
def block(worker: Worker, yes: o.Yes = False, *, where: o.Where, as_json: o.Json = False) -> None:
    """Take no more segments from a collector or a host, and drop those of its that are queued."""
    run = _unfinished(snapshot_for_steering(RunLocation.of(*where)))
    if worker in read_orders(run.objects).blocked:
        return report_order(run, "block", {"worker": worker}, f"{worker} is already blocked.", as_json)
    senders = _collectors_named(run, worker)
    host = f"the host {worker}, with its {counted(len(senders), 'collector')} and any that it starts"
    whom = f"the collector {worker}" if senders == [worker] else host
    notice = f"This blocks {whom}, and drops its queued segments."
    if run.raw_record.config["staleness"]["lockstep"]:
        notice += " In lockstep, the learner then waits until another collector has that slot."
    confirm(notice, yes=yes)
    receipt = await_receipt(run, give_order(run.objects, run.broker, "block", name=worker, senders=senders))
    text = f"{worker} is blocked until `mqrl unblock`.{dropped_text(receipt)}"
    return report_order(run, "block", receipt, text, as_json, worker=worker)


@o.grouped
def unblock(worker: Worker, where: o.Where, as_json: o.Json = False) -> None:
    """Take segments from a blocked collector or host again."""
    run = snapshot_for_steering(RunLocation.of(*where))
    if worker not in (blocked := read_orders(run.objects).blocked):
        raise BadInput(
            f"{worker[:80]!r} is not blocked. {nearest(worker, blocked) if blocked else 'Nothing is.'}"
        )
    give_order(run.objects, run.broker, "unblock", name=worker)
    report_order(run, "unblock", {}, f"{worker} is no longer blocked.", as_json, worker=worker)


def _unfinished(run: RunSnapshot) -> RunSnapshot:
    """Returns the run, or raises if it has finished."""
    if run.status["state"] == "finished":
        raise BadInput(f"The run {run.name!r} has finished. To go on, train it again with --run.")
    return run


def _collectors_named(run: RunSnapshot, name: str) -> list[str]:
    """Returns the ids of the living collectors with this id or host, or raises if there are none."""
    living = run.status["workers"]
    producers = [worker for worker in living if worker["role"] in PRODUCERS]
    if named := [worker["id"] for worker in producers if name in (worker["id"], worker["host"])]:
        if not (name and name.isprintable()):
            raise BadInput(f"The name {name[:80]!r} cannot be blocked. Block its collectors by id.")
        return named
    if other := next((worker for worker in living if worker["id"] == name), None):
        raise BadInput(
            f"{name!r} sends no segments, as it is the {other['role']}. Only collectors can be blocked."
        )
    if not producers:
        raise BadInput(f"The run {run.name!r} has no living collector to block.{run.redis_hint}")
    known = dict.fromkeys(w[key] for key in ("host", "id") for w in producers if w[key])
    hint = nearest(name, known) or "`mqrl workers` lists them."
    raise BadInput(f"No living collector has the id or host {name[:80]!r}. {one_line(hint)}")


def await_receipt(run: RunSnapshot, order: Order) -> dict[str, Any] | None:
    """Waits for the learner to carry out an order, and returns what it did.

    Returns None if there is no learner, or if it takes too long. The order then still stands.
    """
    receipts: dict[str, dict[str, Any]] = {}

    def is_done(_: object, summary: dict[str, Any]) -> bool:
        if summary["receipts"] > run.summary["receipts"] and (state := newest_state(run.objects)):
            receipts.update(state["history"]["receipts"])
        return order.id in receipts and summary["receipts"] >= len(receipts)

    if not await_learner(run, is_done):
        return None
    if "error" in receipts[order.id]:
        raise MqrlError(f"The learner could not do it, and goes on as before. {receipts[order.id]['error']}")
    return receipts[order.id]


def report_order(
    run: RunSnapshot, verb: str, receipt: dict[str, Any] | None, text: str, as_json: bool, **details: Any
) -> None:
    """Prints what came of an order. With no receipt, it adds that the order has yet to reach a learner."""
    if receipt is None:
        if run.may_be_live:
            text += "\nNo learner is in sight without --redis. A living one finds the order in seconds."
        elif has_a_learner(run.view):
            text += (
                "\nThe learner has not answered yet. The order stands, and `mqrl status` shows its effect."
            )
        else:
            text += "\nNo learner is alive. The order stands, and the next one carries it out first."
    result = {"run": run.name, "order": verb, "done": receipt is not None, **details, **(receipt or {})}
    print_result(text, result, as_json=as_json)


def dropped_text(receipt: dict[str, Any] | None) -> str:
    """Returns a sentence about the segments that an order dropped, or an empty string."""
    if not (receipt and receipt["steps"]):
        return ""
    return f" Dropped {counted(receipt['segments'], 'segment')}, of {counted(receipt['steps'], 'step')}."
