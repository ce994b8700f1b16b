"""The commands that show a run, its workers, and the store's runs."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from mqrl.broker.connection import Broker
from mqrl.cli import options as o
from mqrl.cli.finding import Found, find, to_look
from mqrl.cli.terminal import answer, counted, labelled, number, say, size, table
from mqrl.errors import MqrlError, Unavailable
from mqrl.fleet.place import LOOK_TIMEOUT_S, Place
from mqrl.run.catalog import find_run, run_names
from mqrl.run.reports.status import Status
from mqrl.run.stored.orders import pending_orders

MAX_WORKERS_SHOWN = 20

WORKER_COLUMNS = (
    "worker",
    "role",
    "host",
    ">pid",
    ">slot",
    ">version",
    ">steps/s",
    ">waits",
    ">dropped",
    "state",
)
_ROLES = ("learner", "evaluator", "autoscaler", "gateway", "collector")

MAX_LISTED = 6  # policies or champions on a line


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


def runs(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """List the store's runs."""
    place = Place.of(run, redis, store)
    names = run_names(place.store) if run is None else [find_run(place.store, place.run).run]
    if place.redis:
        try:  # once, and not a timeout for each run
            with closing(Broker(place.redis, "any", "any", LOOK_TIMEOUT_S)) as broker:
                broker.command("PING")
        except Unavailable as error:
            say(f"{error} This is from the store alone.")
            place = replace(place, redis=None)
    listed = [_run_row(replace(place, run=name)) for name in names]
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
    nothing = [f"The store {place.store.url} holds no run. Start one with `mqrl train` or `mqrl init`."]
    answer("\n".join(table(columns, rows) if rows else nothing), listed, as_json=as_json)


def status_rows(found: Found) -> dict[str, object]:
    """A row with nothing to say is false."""
    status, config = found.status, found.head.config
    lag, queue, steps, refused = status["lag"], status["queue"], status["steps"], status["quarantine"]
    limit = {"learner": "the learner", "collectors": "the collectors"}.get(
        status["bottleneck"], status["bottleneck"]
    )
    last = refused["last"] and f"; the last, from {refused['last']['sender']}: {refused['last']['reason']}"
    return {
        "run": f"{status['run']}: {status['state']}, {config['algo']['name']} on {config['env']['target']}",
        "version": f"{status['version']}, after {counted(status['updates'], 'update')}",
        "return": f"{number(status['return_mean'])}, of {counted(status['episodes'], 'episode')}",
        "policies": status["policies"] and _policies_text(status["policies"]),
        "league": status["league"] and _league_text(status["league"]),
        "speed": limit and f"{number(status['steps_per_s'])} steps/s, limited by {limit}",
        "advice": status["advice"] or _next_step(status),
        "scale": (scale := status["scale"])
        and f"{counted(scale['collectors'], 'collector')}. {scale['reason']}",
        "replay": status["replay"] and _replay_text(status["replay"]),
        "lag": f"median {lag['p50']}, 95% {lag['p95']}, max {lag['max']}",
        "queue": f"{counted(queue['segments'], 'segment')}, {size(queue['bytes'])}",
        "steps": f"{steps['produced']:,} produced = "
        + " + ".join(f"{n:,} {fate}" for fate, n in steps.items() if fate != "produced"),
        "stale": status["stale_segments"]
        and f"{status['stale_segments']:,} segments made past a staleness limit",
        "refused": refused["entries"] and f"{refused['entries']:,} entries{last or ''}",
        "blocked": ", ".join(status["blocked"]),
    }


def worker_rows(living: Sequence[dict[str, Any]]) -> list[list[object]]:
    """By role. Those in trouble come first, since a long list is cut."""

    def place(worker: dict[str, Any]) -> tuple[object, ...]:
        role = _ROLES.index(worker["role"]) if worker["role"] in _ROLES else len(_ROLES)
        well = not worker["problem"] and worker["state"] != "blocked"
        return role, well, -worker["dropped"], worker["slot"] or 0

    return [
        [
            *(worker[key] for key in ("id", "role", "host", "pid", "slot", "version")),
            number(worker["rate"]) if worker["rate"] else None,
            f"{min(worker['waiting'], 1):.0%}" if worker["role"] == "collector" else None,
            f"{worker['dropped']:,}" if worker["dropped"] or worker["role"] == "collector" else None,
            "; ".join(filter(None, (worker["state"], worker["problem"]))),
        ]
        for worker in sorted(living, key=place)
    ]


def _next_step(status: Status) -> str | None:
    return {
        "paused": "`mqrl resume` goes on.",
        "waiting": "No learner leads the run. If none is starting, start one with `mqrl learner`.",
    }.get(status["state"])


def _pending(found: Found) -> str | None:
    if found.view and found.view.has_learner:
        return None
    words = [
        f"rollback to {order.details['version']}" if order.verb == "rollback" else order.verb
        for order in pending_orders(found.objects)
        if order.verb in ("purge", "rollback")
    ]
    return f"{', '.join(words)}: the next learner does that first" if words else None


def _policies_text(policies: dict[str, Any]) -> str:
    shown = [f"{name} {number(own['return_mean'])}" for name, own in list(policies.items())[:MAX_LISTED]]
    return ", ".join(shown) + (
        f", and {len(policies) - len(shown):,} more" if len(policies) > len(shown) else ""
    )


def _league_text(league: dict[str, Any]) -> str:
    if league["champion"] is None:
        return "no champion yet; the evaluator names one"
    ratings = ", ".join(f"{e['version']}: {e['rating']:.0f}" for e in reversed(league["pool"][-MAX_LISTED:]))
    return (
        f"version {league['champion']} is champion number {league['champions']:,}; Elo by version {ratings}"
    )


def _replay_text(replay: dict[str, Any]) -> str:
    waiting = {
        "collectors": "; collectors wait for the learner",
        "learner": "; the learner waits for collectors",
    }
    return (
        f"{replay['replay_steps']:,} steps held, {replay['gradient_steps']:,} gradient steps, "
        f"{replay['samples_per_step']:.3g} samples a step{waiting.get(replay['waiting'], '')}"
    )


def _run_row(place: Place) -> dict[str, Any]:
    """One run that cannot be read must not hide the others."""
    row = dict.fromkeys(
        ("run", "state", "algo", "env", "version", "steps", "return_mean", "workers", "problem")
    )
    try:
        found = find(place)
    except Unavailable as error:
        if not place.redis:
            raise
        say(f"{error} The run {place.run!r} is from the store alone.")  # an ACL names only one run
        return _run_row(replace(place, redis=None))
    except MqrlError as error:
        return row | {"run": place.run, "state": "unreadable", "problem": str(error)}
    if found.broker:
        found.broker.close()
    if found.out_of_sight:
        say(f"The run {found.name!r} was running at its last checkpoint, and may be live on another Redis.")
    status, config = found.status, found.head.config
    row |= {key: status[key] for key in ("run", "state", "version", "return_mean")}
    row |= {"algo": config["algo"]["name"], "env": config["env"]["target"]}
    return row | {"steps": status["steps"]["consumed"], "workers": len(status["workers"])}
