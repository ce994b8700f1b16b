"""`mqrl train` and `mqrl init`."""

import shlex
from typing import Any

import typer

from mqrl.cli import STARTED_AT, exits
from mqrl.cli import options as o
from mqrl.cli.logs import logging_as, reporting_failure
from mqrl.cli.terminal import answer, duration, number
from mqrl.config.tables import parse_assignments
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet import launch, torchrun
from mqrl.fleet.place import Place
from mqrl.fleet.supervisor import Interrupted
from mqrl.run.catalog import chosen_run
from mqrl.run.record import describe
from mqrl.run.reports.status import read_status


def train(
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
    http: o.Http = None,
    log_format: o.LogFormat = None,
    as_json: o.Json = False,
) -> None:
    """Train, with every role on this machine. To resume a run, name it with --run; it needs no TARGET."""
    with reporting_failure(log_format):
        torchrun.refuse_ranks()
        if target is None and chosen_run(run) is None:
            raise BadInput("Give a TARGET, such as CartPole-v1, or --run NAME to resume a run.")
        overrides = o.run_overrides(
            parse_assignments(settings or []), algo, collectors, seed, steps, minutes, target_return
        )
        try:
            with logging_as(log_format, progress=True) as watch:
                ending = launch.train(Place.of(run, redis, store), target, overrides, watch, STARTED_AT, http)
        except Interrupted:
            raise MqrlError("Stopped before training had started. Nothing was recorded.") from None
    answer(_ending_text(ending.result), ending.result, as_json=as_json)
    raise typer.Exit(exits.after_train(ending))


def init(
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
    """Record a run, or new settings for one, and start nothing. An existing run needs no TARGET."""
    overrides = o.run_overrides(
        parse_assignments(settings or []), algo, collectors, seed, steps, minutes, target_return
    )
    try:
        objects, record = launch.init(Place.of(run, redis, store), target, overrides)
    except (Interrupted, KeyboardInterrupt):
        raise MqrlError("Stopped. Nothing was recorded.") from None
    source = "gateway" if record.config.external else "collector"
    text = f"{describe(objects, record)}\nStart it with `mqrl learner` and `mqrl {source}`."
    answer(text, read_status(objects, record, None), as_json=as_json)


def _ending_text(result: dict[str, Any]) -> str:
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
        text += f"\nTo resume it, train again with --run {shlex.quote(result['run'])}."
    return text
