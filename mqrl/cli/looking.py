"""The commands that show a run."""

from typing import Any

from mqrl.cli import options as o
from mqrl.cli.terminal import answer, number, say
from mqrl.fleet.place import Place
from mqrl.run.catalog import Head, open_head
from mqrl.run.status import Status, read_status_and_summary

MAX_WORKERS_SHOWN = 40


def status(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """Show a run's progress, queue, ledger and workers."""
    place = Place.of(run, redis, store)
    objects, record = open_head(place.store, place.run)
    broker = place.live_broker(objects, record)
    found, summary = read_status_and_summary(objects, record, broker)
    if broker is None and summary["state"] == "running":
        say("This is the last checkpoint. If the run is live on a Redis of yours, name that with --redis.")
    answer(_status_text(found, record, summary["useful"]), found, as_json=as_json)


def _replay_text(replay: dict[str, Any]) -> str:
    waiting = {
        "collectors": "; collectors wait for the learner",
        "learner": "; the learner waits for collectors",
    }
    return (
        f"{replay['replay_steps']:,} steps held, {replay['gradient_steps']:,} gradient steps, "
        f"{replay['samples_per_step']:.3g} samples a step{waiting.get(replay['waiting'], '')}"
    )


def _status_text(status: Status, record: Head, useful: int | None) -> str:
    lag, queue, steps, refused = status["lag"], status["queue"], status["steps"], status["quarantine"]
    advice = {
        "learner": "the learner: more collectors would not help",
        "collectors": "the collectors: add more",
        "staleness": f"staleness: these settings keep about {useful} busy; "
        "raise staleness.max_lag or algo.batch_steps",
    }
    rows = {
        "run": f"{status['run']}: {status['state']}, "
        f"{record.config['algo']['name']} on {record.config['env']['target']}",
        "version": f"{status['version']}, after {status['updates']:,} updates",
        "return": f"{number(status['return_mean'])}, of {status['episodes']:,} episodes",
        "speed": status["bottleneck"]
        and f"{number(status['steps_per_s'])} steps/s, limited by {advice[status['bottleneck']]}",
        "replay": status["replay"] and _replay_text(status["replay"]),
        "lag": f"median {lag['p50']}, 95% {lag['p95']}, max {lag['max']}",
        "queue": f"{queue['segments']} segments, {queue['bytes'] / 1e6:.2f} MB",
        "steps": f"{steps['produced']:,} produced = "
        + " + ".join(f"{n:,} {fate}" for fate, n in steps.items() if fate != "produced"),
        "stale": status["stale_segments"]
        and f"{status['stale_segments']:,} segments made past a staleness limit",
        "refused": refused["entries"]
        and f"{refused['entries']:,} entries"
        + (
            f"; the last, from {refused['last']['sender']}: {refused['last']['reason']}"
            if refused["last"]
            else ""
        ),
    }
    lines = [f"{label:<8} {text}" for label, text in rows.items() if text]
    for worker in sorted(status["workers"], key=lambda worker: str(worker["role"]), reverse=True)[
        :MAX_WORKERS_SHOWN
    ]:
        notes = [
            worker["state"],
            worker["dropped"] and f"{worker['dropped']:,} steps dropped",
            worker["problem"],
        ]
        version = "-" if worker["version"] is None else worker["version"]
        where = f"{worker['id']}  {worker['host']}:{worker['pid']}  version {version}"
        lines.append(f"  {worker['role']!s:<10} {where}  {'; '.join(filter(None, notes))}")
    if (more := len(status["workers"]) - MAX_WORKERS_SHOWN) > 0:
        lines.append(f"  and {more} more; --json lists all")
    return "\n".join(" ".join(line.splitlines()) for line in lines)
