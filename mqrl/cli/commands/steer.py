"""`mqrl pause`, `resume`, `stop`, `block` and `unblock`."""

from typing import Annotated

from typer import Argument

from mqrl.broker.steering import mark_finished
from mqrl.broker.view import read_view
from mqrl.cli import options as o
from mqrl.cli.finding import Found, to_steer
from mqrl.cli.receipts import await_learner, await_receipt, conclude, dropped_text, has_a_learner
from mqrl.cli.terminal import confirm, counted, one_line
from mqrl.errors import BadInput, nearest
from mqrl.run.reports.status import PRODUCERS
from mqrl.run.stored.orders import give_order, read_orders

Worker = Annotated[
    str,
    Argument(
        metavar="WORKER", help="A collector's id, or a host for all of its collectors.", show_default=False
    ),
]


def pause(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """Hold the run: the learner saves and waits, and collectors wait. It lasts until `resume`."""
    found = _unfinished(to_steer(run, redis, store))
    if read_orders(found.objects).paused:
        return conclude(found, "pause", {}, f"The run {found.name!r} is already paused.", as_json)
    receipt = await_receipt(found, give_order(found.objects, found.broker, "pause"))
    text = (
        f"The run {found.name!r} is paused{'' if receipt is None else ' and saved'}. `mqrl resume` goes on."
    )
    return conclude(found, "pause", receipt, text, as_json)


def resume(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """Let a paused run go on."""
    found = to_steer(run, redis, store)
    if not read_orders(found.objects).paused:
        _unfinished(found)
        text = f"The run {found.name!r} is not paused."
    else:
        give_order(found.objects, found.broker, "resume")
        text = f"The run {found.name!r} is no longer paused."
    if not has_a_learner(found.view) and not found.out_of_sight:
        text += " It has no learner: `mqrl train` or `mqrl learner` starts one."
    conclude(found, "resume", {}, text, as_json)


def stop(
    yes: o.Yes = False,
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Finish the run as a limit would: the learner saves, and every role on every host exits."""
    found = to_steer(run, redis, store)
    if found.status["state"] == "finished":
        return conclude(found, "stop", {}, f"The run {found.name!r} has already finished.", as_json)
    living = "workers" if found.out_of_sight else counted(len(found.status["workers"]), "worker")
    confirm(
        f"This finishes the run {found.name!r}, and ends its {living}. `mqrl train` can resume it.", yes=yes
    )
    give_order(found.objects, found.broker, "stop", revision=found.head.revision)
    finished = await_learner(found, lambda status, _: status["state"] == "finished")
    if finished:
        text = f"The run {found.name!r} has saved and finished."
    else:
        text = f"The run {found.name!r} is told to stop."
        if found.broker and not has_a_learner(read_view(found.broker)):
            mark_finished(found.broker, found.head.revision)
    return conclude(found, "stop", {} if finished else None, text, as_json)


def block(
    worker: Worker,
    yes: o.Yes = False,
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Take no more segments from a collector or a host, and drop those of its that are queued."""
    found = _unfinished(to_steer(run, redis, store))
    if worker in read_orders(found.objects).blocked:
        return conclude(found, "block", {"worker": worker}, f"{worker} is already blocked.", as_json)
    senders = _collectors_named(found, worker)
    host = f"the host {worker}, with its {counted(len(senders), 'collector')} and any that it starts"
    whom = f"the collector {worker}" if senders == [worker] else host
    net_spec = f"This blocks {whom}, and drops its queued segments."
    if found.head.config["staleness"]["lockstep"]:
        net_spec += " In lockstep, the learner then waits until another collector has that slot."
    confirm(net_spec, yes=yes)
    receipt = await_receipt(
        found, give_order(found.objects, found.broker, "block", name=worker, senders=senders)
    )
    text = f"{worker} is blocked until `mqrl unblock`.{dropped_text(receipt)}"
    return conclude(found, "block", receipt, text, as_json, worker=worker)


def unblock(
    worker: Worker, run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False
) -> None:
    """Take segments from a blocked collector or host again."""
    found = to_steer(run, redis, store)
    if worker not in (blocked := read_orders(found.objects).blocked):
        raise BadInput(
            f"{worker[:80]!r} is not blocked. {nearest(worker, blocked) if blocked else 'Nothing is.'}"
        )
    give_order(found.objects, found.broker, "unblock", name=worker)
    conclude(found, "unblock", {}, f"{worker} is no longer blocked.", as_json, worker=worker)


def _unfinished(found: Found) -> Found:
    if found.status["state"] == "finished":
        raise BadInput(f"The run {found.name!r} has finished. To go on, train it again with --run.")
    return found


def _collectors_named(found: Found, name: str) -> list[str]:
    living = found.status["workers"]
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
        raise BadInput(f"The run {found.name!r} has no living collector to block.{found.redis_hint}")
    known = dict.fromkeys(w[key] for key in ("host", "id") for w in producers if w[key])
    hint = nearest(name, known) or "`mqrl workers` lists them."
    raise BadInput(f"No living collector has the id or host {name[:80]!r}. {one_line(hint)}")
