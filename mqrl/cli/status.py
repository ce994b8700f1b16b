"""Reads a run for an admin command, and puts its status into words.

`mqrl status` needs no more than this module, so it imports no Typer, NumPy or pydantic.
"""

from collections.abc import Sequence
from typing import Any

from mqrl.api.steering import RunSnapshot, take_snapshot
from mqrl.api.terminal import listed_numbers, number, say, stage_text
from mqrl.cli.output import counted, labelled, print_result, size, table
from mqrl.fleet.location import RunLocation
from mqrl.run.reports.status import Status
from mqrl.run.stored.best import SHIP_SAMPLING
from mqrl.run.stored.orders import pending_orders

WORKER_COLUMNS = (
    "worker", "role", "host", ">pid", ">slot", ">version", ">steps/s", ">waits", ">dropped", "state"
)  # fmt: skip
_ROLES = ("learner", "evaluator", "autoscaler", "gateway", "collector")

MAX_LISTED = 6  # policies or champions on a line
MAX_WORKERS_SHOWN = 20


def snapshot_for_reading(location: RunLocation) -> RunSnapshot:
    """Reads a run, and says so if the last checkpoint is all that can be seen of it."""
    snapshot = take_snapshot(location)
    if snapshot.may_be_live:
        say(f"This is the last checkpoint.{snapshot.redis_hint}")
    return snapshot


def show_status(
    run: str | None = None, redis: str | None = None, store: str | None = None, as_json: bool = False
) -> None:
    """Prints what `mqrl status` shows."""
    snapshot = snapshot_for_reading(RunLocation.of(run, redis, store))
    if as_json:
        return print_result("", snapshot.status, as_json=True)
    lines = labelled({**status_rows(snapshot), "pending": _pending(snapshot)})
    if listed := worker_rows(snapshot.status["workers"]):
        lines += ["", *table(WORKER_COLUMNS, listed[:MAX_WORKERS_SHOWN])]
    if (more := len(listed) - MAX_WORKERS_SHOWN) > 0:
        lines.append(f"and {more:,} more, which `mqrl workers` lists")
    return print_result("\n".join(lines))


def status_rows(snapshot: RunSnapshot) -> dict[str, object]:
    """Returns the text of each row by its label. A row with nothing to say has a false value."""
    status, config = snapshot.status, snapshot.raw_record.config
    lag, queue, steps, quarantine = status["lag"], status["queue"], status["steps"], status["quarantine"]
    limit = {"learner": "the learner", "collectors": "the collectors"}.get(
        status["bottleneck"], status["bottleneck"]
    )
    last = (
        quarantine["last"]
        and f"; the last, from {quarantine['last']['sender']}: {quarantine['last']['reason']}"
    )
    return {
        "run": f"{status['run']}: {status['state']}, {config['algo']['name']} on {config['env']['target']}",
        "device": status["device"],
        "version": f"{status['version']}, after {counted(status['updates'], 'update')}",
        "stage": status["curriculum"] and stage_text(status["curriculum"]).removeprefix("stage "),
        "return": f"{number(status['return_mean'])}, of {counted(status['episodes'], 'episode')}",
        "info": listed_numbers(status["info"]),
        "best": status["best_greedy_mean"] is not None and best_text(status),
        "demos": status["demos"] and _demos_text(status["demos"]),
        "policies": status["policies"] and _policies_text(status["policies"]),
        "league": status["league"] and _league_text(status["league"]),
        "speed": limit and f"{number(status['steps_per_s'])} steps/s, limited by {limit}",
        "copies": status["copies"]
        and f"{status['copies']:,}, of which {status['busy_copies']:,.0f} are busy",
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
        "refused": quarantine["entries"] and f"{quarantine['entries']:,} entries{last or ''}",
        "blocked": ", ".join(status["blocked"]),
    }


def best_text(status: Status) -> str:
    """Returns what `best` scores, and how to ship it if that takes sampled actions."""
    metrics = f" ({listed_numbers(status['best_info'])})" if status["best_info"] else ""
    text = f"scores {number(status['best_mean'])}{metrics}"
    if (greedy := status["best_greedy_mean"]) is None:
        return f"{text}."
    return f"{text} with sampled actions, and {number(greedy)} with greedy ones. {SHIP_SAMPLING}"


def worker_rows(living: Sequence[dict[str, Any]]) -> list[list[object]]:
    """Returns a row for each worker, by role. Those with problems come first, as a long list is cut."""

    def sort_key(worker: dict[str, Any]) -> tuple[object, ...]:
        role = _ROLES.index(worker["role"]) if worker["role"] in _ROLES else len(_ROLES)
        healthy = not worker["problem"] and worker["state"] != "blocked"
        return role, healthy, -worker["dropped"], worker["slot"] or 0

    return [
        [
            *(worker[key] for key in ("id", "role", "host", "pid", "slot", "version")),
            number(worker["rate"]) if worker["rate"] else None,
            f"{min(worker['waiting'], 1):.0%}" if worker["role"] == "collector" else None,
            f"{worker['dropped']:,}" if worker["dropped"] or worker["role"] == "collector" else None,
            "; ".join(filter(None, (worker["state"], worker["problem"]))),
        ]
        for worker in sorted(living, key=sort_key)
    ]


def _next_step(status: Status) -> str | None:
    return {
        "paused": "`mqrl resume` goes on.",
        "waiting": "No learner leads the run. If none is starting, start one with `mqrl learner`.",
    }.get(status["state"])


def _demos_text(demos: dict[str, Any]) -> str:
    score = (
        "" if demos["return_mean"] is None else f"{number(demos['return_mean'])} is the return to beat, from "
    )
    stage = {"playing": "; the controller is playing", "cloning": "; they are being cloned"}.get(
        demos["state"], ""
    )
    return f"{score}{counted(demos['episodes'], 'episode')} in {counted(demos['steps'], 'step')}{stage}"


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


def _pending(snapshot: RunSnapshot) -> str | None:
    """Describes the purges and rollbacks that wait for a learner, if there is none."""
    if snapshot.view and snapshot.view.has_learner:
        return None
    words = [
        f"rollback to {order.details['version']}" if order.verb == "rollback" else order.verb
        for order in pending_orders(snapshot.objects)
        if order.verb in ("purge", "rollback")
    ]
    return f"{', '.join(words)}: the next learner does that first" if words else None
