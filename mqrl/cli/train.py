"""`mqrl train` and `mqrl init`.

The commands that run one role each.

`mqrl keys`.
"""

import functools
import shlex
from typing import Annotated, Any

import typer
from typer import Argument, Exit, Option

from mqrl.api import training
from mqrl.api.logs import logging_as, reporting_failure
from mqrl.api.terminal import duration, number
from mqrl.cli import STARTED_AT
from mqrl.cli import options as o
from mqrl.cli.output import print_result, user_path
from mqrl.config.tables import parse_assignments
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet import launch, torchrun
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted
from mqrl.gateway.endpoint import DEFAULT_ADDRESS, Endpoint
from mqrl.run.catalog import chosen_run
from mqrl.run.record import describe, open_run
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
        overrides = training.run_overrides(
            parse_assignments(settings or []), algo, collectors, seed, steps, minutes, target_return
        )
        try:
            with logging_as(log_format, progress=True) as watch:
                ending = launch.train(
                    RunLocation.of(run, redis, store), target, overrides, watch, STARTED_AT, http
                )
        except Interrupted:
            raise MqrlError("Stopped before training had started. Nothing was recorded.") from None
    print_result(_ending_text(ending.result), ending.result, as_json=as_json)
    raise typer.Exit(training.after_train(ending))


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
    overrides = training.run_overrides(
        parse_assignments(settings or []), algo, collectors, seed, steps, minutes, target_return
    )
    try:
        objects, record = launch.init(RunLocation.of(run, redis, store), target, overrides)
    except (Interrupted, KeyboardInterrupt):
        raise MqrlError("Stopped. Nothing was recorded.") from None
    source = "gateway" if record.config.external else "collector"
    text = f"{describe(objects, record)}\nStart it with `mqrl learner` and `mqrl {source}`."
    print_result(text, read_status(objects, record, None), as_json=as_json)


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


Count = Annotated[
    str,
    Option("--count", metavar="N|auto", help="Processes; auto takes this host's share of the run's count."),
]
Bind = Annotated[
    str | None,
    Option("--bind", metavar="tcp://HOST:PORT", help=f"By default, {DEFAULT_ADDRESS}. Or MQRL_GATEWAY."),
]
Keys = Annotated[
    str | None,
    Option("--keys", metavar="FOLDER", help="Encrypt, and admit only its clients. Or MQRL_GATEWAY_KEYS."),
]
Insecure = Annotated[
    bool, Option("--insecure", help="Listen beyond loopback without keys. Or MQRL_GATEWAY_INSECURE=true.")
]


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
        serve = _serve_as_rank if torchrun.rank_info() else functools.partial(_serve, "learner")
        serve(RunLocation.of(run, redis, store), http, log_format, as_json)


def collector(
    count: Count = "1",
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
        _serve("collector", RunLocation.of(run, redis, store), http, log_format, as_json, fixed, settings)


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
        _serve("evaluator", RunLocation.of(run, redis, store), http, log_format, as_json)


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
        Endpoint.of(bind, keys, insecure=insecure).export()
        _serve("gateway", RunLocation.of(run, redis, store), http, log_format, as_json)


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
        _serve("autoscaler", RunLocation.of(run, redis, store), http, log_format, as_json)


def _serve(
    role: str,
    place: RunLocation,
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
        print_result("", read_status(objects, record, None), as_json=True)
    raise Exit(training.after_role(role, objects, record))


def _serve_as_rank(place: RunLocation, http: str | None, log_format: str | None, as_json: bool) -> None:
    from mqrl.fleet import rank  # torch

    rank_info = torchrun.rank_info()
    assert rank_info
    with logging_as(log_format, progress=rank_info.rank == 0) as watch:
        status = rank.serve(rank_info, place, watch, http)
    if as_json and rank_info.rank == 0:
        print_result("", read_status(*open_run(place.store, place.run), None), as_json=True)
    raise Exit(status)


def keys(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where the keys are kept.", show_default=False)],
    clients: Annotated[
        list[str] | None,
        Argument(metavar="[CLIENT]...", help="Names to make keys for; by default, `client`."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Make CURVE keys for a gateway and its clients, or add clients to a folder of them."""
    from mqrl.gateway.keys import make_keys  # few commands need ZeroMQ

    place = user_path(folder)
    files = [str(file) for file in make_keys(place, clients or ["client"])]
    text = f"Start gateways with --keys {place}, and give each client its own file:"
    print_result("\n  ".join([text, *files]), {"folder": str(place), "clients": files}, as_json=as_json)
