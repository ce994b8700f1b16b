"""The commands that show a run or a config."""

from typing import Any

import tomli_w

from mqrl.cli import options as o
from mqrl.cli.terminal import CONTROL, answer, number, say
from mqrl.config.algorithms import BUILT_IN
from mqrl.config.loading import load_config
from mqrl.config.tables import parse_assignments
from mqrl.errors import BadInput
from mqrl.fleet.place import Place
from mqrl.fleet.prepare import useful_collectors
from mqrl.run.record import Record, open_run, read_record
from mqrl.run.status import Status, read_status_and_summary
from mqrl.store.layout import RunStore

MAX_WORKERS_SHOWN = 40


def status(run: o.Run = None, redis: o.Redis = None, store: o.Store = None, as_json: o.Json = False) -> None:
    """Show a run's progress, queue, ledger and workers."""
    place = Place.of(run, redis, store)
    objects, record = open_run(place.store, place.run)
    broker = place.live_broker(objects, record)
    found, summary = read_status_and_summary(objects, record, broker)
    if broker is None and summary["state"] == "running":
        say("This is the last checkpoint. If the run is live on a Redis of yours, name that with --redis.")
    answer(_status_text(found, record), found, as_json=as_json)


def config(
    target: o.OptionalTarget = None,
    algo: o.Algo = None,
    collectors: o.Collectors = None,
    seed: o.Seed = None,
    settings: o.Set = None,
    steps: o.Steps = None,
    minutes: o.Minutes = None,
    target_return: o.TargetReturn = None,
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Print the config that `train` would use, or a run's own, as TOML that `train` accepts."""
    place = Place.of(run, redis, store)
    overrides = o.run_overrides(
        parse_assignments(settings or []), algo, collectors, seed, steps, minutes, target_return
    )
    if target is not None:
        stored = read_record(RunStore(place.store, place.run)) if place.run else None
        effective = load_config(target, overrides, stored.config if stored else None)
        if ":" not in effective.env.target:
            from mqrl.envs.ids import look_up

            look_up(effective.env.target, ())
    elif overrides:
        raise BadInput(
            "Settings need a TARGET to apply to, as in: mqrl config CartPole-v1 --set algo.lr=1e-3"
        )
    else:
        effective = open_run(place.store, place.run)[1].config
    table = effective.table()
    # Control codes can only be inside strings there, where TOML has an escape of its own for them.
    toml = CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", tomli_w.dumps(_without_nulls(table)))
    answer(toml.rstrip(), table, as_json=as_json)


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """TOML has no null. A word stands for it, except where a word would be taken for a name."""
    own_algorithm = table["algo"]["name"] not in BUILT_IN

    def spelt(section: str, key: str, value: Any) -> Any:
        if value is not None or section == "start" or (section == "algo" and own_algorithm):
            return _dropping_nulls(value)
        return "auto" if key in ("count", "threads", "max_mb", "every_s") else "none"

    return _dropping_nulls(
        {
            name: {key: spelt(name, key, value) for key, value in section.items()}
            if isinstance(section, dict)
            else section
            for name, section in table.items()
        }
    )


def _dropping_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dropping_nulls(item) for key, item in value.items() if item is not None}
    return [_dropping_nulls(item) for item in value] if isinstance(value, list) else value


def _replay_text(replay: dict[str, Any]) -> str:
    waiting = {
        "collectors": "; collectors wait for the learner",
        "learner": "; the learner waits for collectors",
    }
    return (
        f"{replay['replay_steps']:,} steps held, {replay['gradient_steps']:,} gradient steps, "
        f"{replay['samples_per_step']:.3g} samples a step{waiting.get(replay['waiting'], '')}"
    )


def _status_text(status: Status, record: Record) -> str:
    lag, queue, steps, refused = status["lag"], status["queue"], status["steps"], status["quarantine"]
    advice = {
        "learner": "the learner: more collectors would not help",
        "collectors": "the collectors: add more",
        "staleness": f"staleness: these settings keep about {useful_collectors(record.config)} busy; "
        "raise staleness.max_lag or algo.batch_steps",
    }
    rows = {
        "run": f"{status['run']}: {status['state']}, {record.config.algo.name} on {record.config.env.target}",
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
