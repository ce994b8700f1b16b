"""`mqrl status` and `mqrl workers`."""

from mqrl.cli import options as o
from mqrl.cli.finding import to_look
from mqrl.cli.status_text import WORKER_COLUMNS, show_status, worker_rows
from mqrl.cli.terminal import answer, table


def status(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """Show a run's progress and ledger, what holds it back, and what would help."""
    show_status(run, redis, store, as_json)


def workers(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """List the living workers, with each collector's version, rate, share of waiting and dropped steps."""
    found = to_look(run, redis, store)
    living = found.status["workers"]
    nobody = [f"The run {found.name!r} has no living worker."]
    answer(
        "\n".join(table(WORKER_COLUMNS, worker_rows(living)) if living else nobody), living, as_json=as_json
    )
