"""The commands that record or run something."""

import functools
import shlex
from typing import Any

import typer

from mqrl.cli import STARTED_AT, exits
from mqrl.cli import options as o
from mqrl.cli.commands.keys import Bind, Insecure, Keys
from mqrl.cli.logs import logging_as, reporting_failure
from mqrl.cli.terminal import answer, duration, number
from mqrl.config.tables import parse_assignments
from mqrl.errors import MqrlError
from mqrl.fleet import launch, torchrun
from mqrl.fleet.place import Place
from mqrl.fleet.supervisor import Interrupted
from mqrl.gateway.door import Door
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status


def train(
    target: o.Target,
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
    http: o.Http = None,
    log_format: o.LogFormat = None,
    as_json: o.Json = False,
) -> None:
    """Train, with every role on this machine. With the name of an existing run, resume it."""
    with reporting_failure(log_format):
        torchrun.refuse_ranks()
        overrides = o.run_overrides(
            parse_assignments(settings or []), algo, collectors, seed, steps, minutes, target_return
        )
        try:
            with logging_as(log_format, progress=True) as watch:
                ending = launch.train(Place.of(run, redis, store), target, overrides, watch, STARTED_AT, http)
        except Interrupted:
            raise MqrlError("Stopped before training had started. Nothing was recorded.") from None
    answer(_ending_text(ending.result, target), ending.result, as_json=as_json)
    raise typer.Exit(exits.after_train(ending))


def init(
    target: o.Target,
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
    """Record a run, or new settings for one, and start nothing."""
    overrides = o.run_overrides(
        parse_assignments(settings or []), algo, collectors, seed, steps, minutes, target_return
    )
    try:
        objects, record = launch.init(Place.of(run, redis, store), target, overrides)
    except (Interrupted, KeyboardInterrupt):
        raise MqrlError("Stopped. Nothing was recorded.") from None
    source = "gateway" if record.config.external else "collector"
    text = f"{launch.describe(objects, record)}\nStart it with `mqrl learner` and `mqrl {source}`."
    answer(text, read_status(objects, record, None), as_json=as_json)


def learner(
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    http: o.Http = None,
    log_format: o.LogFormat = None,
    as_json: o.Json = False,
) -> None:
    """Run the learner. A second one waits as a standby. Under torchrun, its ranks train together."""
    with reporting_failure(log_format):
        serve = _serve_as_rank if torchrun.seat() else functools.partial(_serve, "learner")
        serve(Place.of(run, redis, store), http, log_format, as_json)


def collector(
    count: str = typer.Option(
        "1", "--count", metavar="N|auto", help="Processes; auto takes this host's share of the run's count."
    ),
    settings: o.Set = None,
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    http: o.Http = None,
    log_format: o.LogFormat = None,
    as_json: o.Json = False,
) -> None:
    """Run collectors. They may come and go at any time."""
    with reporting_failure(log_format):
        fixed = o.count_or_auto(count, "--count")
        _serve("collector", Place.of(run, redis, store), http, log_format, as_json, fixed, settings)


def evaluator(
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    http: o.Http = None,
    log_format: o.LogFormat = None,
    as_json: o.Json = False,
) -> None:
    """Run the evaluator, which scores versions and keeps the best."""
    with reporting_failure(log_format):
        _serve("evaluator", Place.of(run, redis, store), http, log_format, as_json)


def gateway(
    bind: Bind = None,
    keys: Keys = None,
    insecure: Insecure = False,
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    http: o.Http = None,
    log_format: o.LogFormat = None,
    as_json: o.Json = False,
) -> None:
    """Run a gateway, through which outside simulators play."""
    with reporting_failure(log_format):
        Door.of(bind, keys, insecure=insecure).hand_down()
        _serve("gateway", Place.of(run, redis, store), http, log_format, as_json)


def autoscaler(
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    http: o.Http = None,
    log_format: o.LogFormat = None,
    as_json: o.Json = False,
) -> None:
    """Run the autoscaler, which says how many collectors the learner can use. A second one stands by."""
    with reporting_failure(log_format):
        _serve("autoscaler", Place.of(run, redis, store), http, log_format, as_json)


def _ending_text(result: dict[str, Any], target: str) -> str:
    verdicts = {True: "reached its target", False: "did not reach its target", None: result["state"]}
    work = f"return {number(result['return_mean'])} after {result['steps']['consumed']:,} steps"
    if result["replay"]:  # whose training episodes explore, if it has any
        work = (
            f"{result['steps']['consumed']:,} steps and {result['replay']['gradient_steps']:,} gradient steps"
        )
    text = f"Run {result['run']!r} {verdicts[result['reached']]}: {work}, in {duration(result['seconds'])}."
    if result["best_mean"] is not None:
        text += f" Its best version scores {number(result['best_mean'])}."
    if result["version"]:
        text += f" Its latest version is {result['version']}."
    if result["state"] != "finished":
        text += f"\nTo resume it, train {shlex.quote(target)} again with --run {shlex.quote(result['run'])}."
    return text


def _serve(
    role: str,
    place: Place,
    http: str | None,
    log_format: str | None,
    as_json: bool,
    count: int | None = None,
    settings: list[str] | None = None,
) -> None:
    with logging_as(log_format, progress=role == "learner") as watch:
        objects, record = launch.serve(
            place, role, count, parse_assignments(settings or []), None, watch, http
        )
    if as_json:
        answer("", read_status(objects, record, None), as_json=True)
    raise typer.Exit(exits.after_role(role, objects, record))


def _serve_as_rank(place: Place, http: str | None, log_format: str | None, as_json: bool) -> None:
    from mqrl.fleet import rank  # torch

    seat = torchrun.seat()
    assert seat
    with logging_as(log_format, progress=seat.rank == 0) as watch:
        status = rank.serve(seat, place, watch, http)
    if as_json and seat.rank == 0:
        answer("", read_status(*open_run(place.store, place.run), None), as_json=True)
    raise typer.Exit(status)
