"""`mqrl status`, `mqrl workers` and `mqrl runs`."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from mqrl.api.steering import take_snapshot
from mqrl.api.terminal import number, say
from mqrl.broker.connection import Broker
from mqrl.cli import options as o
from mqrl.cli.output import print_result, table
from mqrl.cli.status import WORKER_COLUMNS, show_status, snapshot_for_reading, worker_rows
from mqrl.errors import MqrlError, Unavailable
from mqrl.fleet.location import READ_TIMEOUT_S, RunLocation
from mqrl.run.catalog import find_run, run_names


@o.grouped
def status(where: o.Where, as_json: o.Json = False) -> None:
    """Show a run's progress and ledger, what holds it back, and what would help."""
    show_status(*where, as_json)


@o.grouped
def workers(where: o.Where, as_json: o.Json = False) -> None:
    """List the living workers, with each collector's version, rate, share of waiting and dropped steps."""
    snapshot = snapshot_for_reading(RunLocation.of(*where))
    living = snapshot.status["workers"]
    nobody = [f"The run {snapshot.name!r} has no living worker."]
    print_result(
        "\n".join(table(WORKER_COLUMNS, worker_rows(living)) if living else nobody), living, as_json=as_json
    )


@o.grouped
def runs(where: o.Where, as_json: o.Json = False) -> None:
    """List the store's runs."""
    location = RunLocation.of(*where)
    names = run_names(location.store) if where.run is None else [find_run(location.store, location.run).run]
    if location.redis:
        try:  # once, and not a timeout for each run
            with closing(Broker(location.redis, "any", "any", READ_TIMEOUT_S)) as broker:
                broker.command("PING")
        except Unavailable as error:
            say(f"{error} This is from the store alone.")
            location = replace(location, redis=None)
    listed = [_run_row(replace(location, run=name)) for name in names]
    rows = [
        [
            *(row[key] for key in ("run", "state", "algo", "version")),
            None if row["steps"] is None else f"{row['steps']:,}",
            number(row["return_mean"]),
            row["workers"],
            row["problem"] or row["env"],
        ]
        for row in listed
    ]
    columns = ("run", "state", "algo", ">version", ">steps", ">return", ">workers", "env")
    nothing = [f"The store {location.store.url} holds no run. Start one with `mqrl train` or `mqrl init`."]
    print_result("\n".join(table(columns, rows) if rows else nothing), listed, as_json=as_json)


def _run_row(location: RunLocation) -> dict[str, Any]:
    """Returns one run's line. A run that cannot be read gets a line too, so that it hides no other."""
    row = dict.fromkeys(
        ("run", "state", "algo", "env", "version", "steps", "return_mean", "workers", "problem")
    )
    try:
        snapshot = take_snapshot(location)
    except Unavailable as error:
        if not location.redis:
            raise
        say(f"{error} The run {location.run!r} is from the store alone.")  # an ACL names only one run
        return _run_row(replace(location, redis=None))
    except MqrlError as error:
        return row | {"run": location.run, "state": "unreadable", "problem": str(error)}
    if snapshot.broker:
        snapshot.broker.close()
    if snapshot.may_be_live:
        say(
            f"The run {snapshot.name!r} was running at its last checkpoint, and may be live on another Redis."
        )
    status, config = snapshot.status, snapshot.raw_record.config
    row |= {key: status[key] for key in ("run", "state", "version", "return_mean")}
    row |= {"algo": config["algo"]["name"], "env": config["env"]["target"]}
    return row | {"steps": status["steps"]["consumed"], "workers": len(status["workers"])}
