"""`mqrl status` and `mqrl workers`."""

from mqrl.cli import options as o
from mqrl.cli.finding import Found, to_look
from mqrl.cli.status_text import WORKER_COLUMNS, status_rows, worker_rows
from mqrl.cli.terminal import answer, labelled, table
from mqrl.run.stored.orders import pending_orders

MAX_WORKERS_SHOWN = 20


def status(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """Show a run's progress and ledger, what holds it back, and what would help."""
    found = to_look(run, redis, store)
    if as_json:
        return answer("", found.status, as_json=True)
    lines = labelled({**status_rows(found), "pending": _pending(found)})
    if listed := worker_rows(found.status["workers"]):
        lines += ["", *table(WORKER_COLUMNS, listed[:MAX_WORKERS_SHOWN])]
    if (more := len(listed) - MAX_WORKERS_SHOWN) > 0:
        lines.append(f"and {more:,} more, which `mqrl workers` lists")
    return answer("\n".join(lines))


def workers(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """List the living workers, with each collector's version, rate, share of waiting and dropped steps."""
    found = to_look(run, redis, store)
    living = found.status["workers"]
    nobody = [f"The run {found.name!r} has no living worker."]
    answer(
        "\n".join(table(WORKER_COLUMNS, worker_rows(living)) if living else nobody), living, as_json=as_json
    )


def _pending(found: Found) -> str | None:
    if found.view and found.view.has_learner:
        return None
    words = [
        f"rollback to {order.details['version']}" if order.verb == "rollback" else order.verb
        for order in pending_orders(found.objects)
        if order.verb in ("purge", "rollback")
    ]
    return f"{', '.join(words)}: the next learner does that first" if words else None
