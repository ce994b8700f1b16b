"""The commands that run one role each."""

import functools
from typing import Annotated

from typer import Exit, Option

from mqrl.cli import exits
from mqrl.cli import options as o
from mqrl.cli.logs import logging_as, reporting_failure
from mqrl.cli.terminal import answer
from mqrl.config.tables import parse_assignments
from mqrl.fleet import launch, torchrun
from mqrl.fleet.place import Place
from mqrl.gateway.endpoint import DEFAULT_ADDRESS, Endpoint
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status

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
        serve = _serve_as_rank if torchrun.seat() else functools.partial(_serve, "learner")
        serve(Place.of(run, redis, store), http, log_format, as_json)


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
        Endpoint.of(bind, keys, insecure=insecure).export()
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
    raise Exit(exits.after_role(role, objects, record))


def _serve_as_rank(place: Place, http: str | None, log_format: str | None, as_json: bool) -> None:
    from mqrl.fleet import rank  # torch

    seat = torchrun.seat()
    assert seat
    with logging_as(log_format, progress=seat.rank == 0) as watch:
        status = rank.serve(seat, place, watch, http)
    if as_json and seat.rank == 0:
        answer("", read_status(*open_run(place.store, place.run), None), as_json=True)
    raise Exit(status)
