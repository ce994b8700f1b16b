"""`mqrl status`, `mqrl workers` and `mqrl runs`."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from mqrl.api.steering import RunSnapshot, take_snapshot
from mqrl.api.terminal import number, say
from mqrl.broker.connection import Broker
from mqrl.cli import options as o
from mqrl.cli.output import print_result, table
from mqrl.cli.status import WORKER_COLUMNS, show_status, snapshot_for_reading, worker_rows
from mqrl.config.paths import without_folder
from mqrl.config.tables import without_credentials
from mqrl.errors import MqrlError, Unavailable
from mqrl.fleet.location import READ_TIMEOUT_S, RunLocation
from mqrl.run.catalog import RawRecord, find_run, run_names
from mqrl.run.pacing import is_billed
from mqrl.run.reports.status import training_figures
from mqrl.run.stored.best import best_score
from mqrl.store import Store
from mqrl.sweeps.comparing import differing_settings, figure_of, settings_text
from mqrl.sweeps.stored import StoredSweep, sign_of

_FIELDS = "run state trial algo env seed metric score settings version steps return_mean workers problem"
_TRIAL = re.compile(r"(.+)-(0|[1-9][0-9]*)")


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
    """List the store's runs by score, with the settings in which they differ. --run may name a sweep."""
    location = RunLocation.of(*where)
    store, sweep = location.store, None
    if where.run is None:
        names = run_names(store)
    elif sweep := StoredSweep.open(store, str(location.run)):
        recorded = set(run_names(store))
        names = [sweep.run(n) for n in sweep.trials if n in sweep.results or sweep.run(n) in recorded]
    else:
        names = [find_run(store, location.run).run]
    if location.redis:
        try:  # once, and not a timeout for each run
            with closing(Broker(location.redis, "any", "any", READ_TIMEOUT_S)) as broker:
                broker.command("PING")
        except Unavailable as error:
            say(f"{error} This is from the store alone.")
            location = replace(location, redis=None)
    with ThreadPoolExecutor(8 if is_billed(store) else 1) as pool:
        found = list(pool.map(_run_row, [replace(location, run=name) for name in names]))
    settings = differing_settings({row["run"]: record for row, record in found if record})
    listed = [row for row, _ in found]
    for row in listed:
        row["settings"] = settings.get(row["run"], {})
    _add_trials(listed, store, sweep)
    listed.sort(key=lambda row: (row["score"] is None, -sign_of(row["metric"] or "") * (row["score"] or 0)))
    nothing = [f"The store {store.url} holds no run. Start one with `mqrl train` or `mqrl init`."]
    print_result("\n".join(_runs_table(listed) if listed else nothing), listed, as_json=as_json)


def _runs_table(listed: list[dict[str, Any]]) -> list[str]:
    def cells(row: dict[str, Any]) -> list[object]:
        metric = "" if row["metric"] in ("return", None) or row["score"] is None else f"{row['metric']} "
        cause = row["problem"] and row["problem"].splitlines()[-1]
        return [
            row["run"],
            row["trial"] or row["state"],
            row["algo"],
            row["seed"],
            metric.removeprefix("-") + number(row["score"]),
            number(row["return_mean"]),
            None if row["steps"] is None else f"{row['steps']:,}",
            row["version"],
            row["workers"],
            row["env"] and without_folder(row["env"]),
            " ".join(filter(None, [settings_text(row["settings"]), cause and f"({cause})"])),
        ]

    figures = (">seed", ">score", ">return", ">steps", ">version", ">workers")
    return table(("run", "state", "algo", *figures, "env", "settings"), map(cells, listed))


def _run_row(location: RunLocation) -> tuple[dict[str, Any], RawRecord | None]:
    """Returns one run's line and its record. An unreadable run gets a line too, and hides no other."""
    row = dict.fromkeys(_FIELDS.split()) | {"run": location.run}
    try:
        snapshot = take_snapshot(location)
    except Unavailable as error:
        if not location.redis:
            raise
        say(f"{error} The run {location.run!r} is from the store alone.")  # an ACL names only one run
        return _run_row(replace(location, redis=None))
    except MqrlError as error:
        return row | {"state": "unreadable", "problem": str(error)}, None
    snapshot.close()
    if snapshot.may_be_live:
        say(
            f"The run {snapshot.name!r} was running at its last checkpoint, and may be live on another Redis."
        )
    status, config = snapshot.status, snapshot.raw_record.config
    metric = config["eval"].get("metric", "return")
    row |= {key: status[key] for key in ("state", "version", "return_mean")}
    row |= {"algo": config["algo"]["name"], "env": config["env"]["target"], "seed": config["seed"]}
    row |= {"metric": metric, "score": _score(snapshot, metric)}
    return row | {
        "steps": status["steps"]["consumed"],
        "workers": len(status["workers"]),
    }, snapshot.raw_record


def _score(run: RunSnapshot, metric: str) -> float | None:
    """Returns the score of `best` or, in a run that has no evaluator, that of its last training episodes."""
    config, status = run.raw_record.config, run.status
    if status["best_mean"] is None and (
        not config["eval"]["enabled"] or config["env"]["target"] == "external"
    ):
        return training_figures(status).get(metric.removeprefix("-"))
    score = (
        {"mean": status["best_mean"]} if metric == "return" else best_score(run.objects, run.raw_record.task)
    )
    return figure_of(score, metric)


def _add_trials(listed: list[dict[str, Any]], store: Store, named: StoredSweep | None) -> None:
    """Adds what their sweeps know to the lines of trials: how they ended, and why."""
    sweeps, folders = {named.name: named} if named else {}, set(store.folders())
    for row, parts in ((row, _TRIAL.fullmatch(row["run"])) for row in listed):
        if parts and parts[1] in folders and parts[1] not in sweeps:
            folders.remove(parts[1])
            with suppress(MqrlError):
                sweeps |= {parts[1]: own} if (own := StoredSweep.open(store, parts[1])) else {}
        if not (parts and (sweep := sweeps.get(parts[1]))):
            continue
        if (trial := int(parts[2])) // sweep.plan.seeds in sweep.configs:
            swept = without_credentials(sweep.configs[trial // sweep.plan.seeds])
            row["settings"] = swept | row["settings"]
        if not (result := sweep.results.get(trial)):
            continue
        if result.state != "finished" and not result.steps and row["state"] == "unreadable":  # never recorded
            row |= {"state": result.state, "problem": None}
        # Unless somebody has trained the run further since.
        if result.state == "failed" and row["state"] != "finished":
            row |= {"trial": result.state, "problem": result.problem, "score": None}
        elif (row["steps"] or 0) == result.steps or (result.state, row["state"]) == ("pruned", "stopped"):
            row |= {"trial": result.state, "score": result.score}
