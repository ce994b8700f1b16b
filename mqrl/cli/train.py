"""The commands that record and run a run: `train`, `init`, and one for each role."""

import contextlib
import shlex
import sys
from bdb import BdbQuit
from typing import Annotated, Any

from typer import Exit, Option

from mqrl.api import training
from mqrl.api.logs import reporting_failure
from mqrl.api.terminal import duration, number, stage_text
from mqrl.cli import STARTED_AT
from mqrl.cli import options as o
from mqrl.cli.output import print_result
from mqrl.cli.status import best_text
from mqrl.config.tables import parse_assignments
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet import torchrun
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted
from mqrl.gateway.endpoint import DEFAULT_ADDRESS, Endpoint
from mqrl.run.catalog import chosen_run
from mqrl.run.record import describe
from mqrl.run.reports.status import Status, read_status

Count = Annotated[
    str,
    Option("--count", metavar="N|auto", help="Processes; auto takes this host's share of the run's count."),
]
Ship = Annotated[
    str | None,
    Option("--ship", metavar="DIR", help="Store this folder's code with the run, for hosts that lack it."),
]
Bind = Annotated[
    str | None,
    Option("--bind", metavar="tcp://HOST:PORT", help=f"By default, {DEFAULT_ADDRESS}. Or MQRL_GATEWAY."),
]
Keys = Annotated[
    str | None,
    Option("--keys", metavar="FOLDER", help="Encrypt, and admit only its clients. Or MQRL_GATEWAY_KEYS."),
]
Debug = Annotated[
    bool, Option("--debug", help="Run one copy and the learner in this process, where a debugger works.")
]
Insecure = Annotated[
    bool, Option("--insecure", help="Listen beyond loopback without keys. Or MQRL_GATEWAY_INSECURE=true.")
]


@o.grouped
def train(
    target: o.Target = None,
    *,
    given: o.Given,
    ship: Ship = None,
    where: o.Where,
    operating: o.Operating,
    debug: Debug = False,
    as_json: o.Json = False,
) -> None:
    """Train, with every role on this machine. To resume a run, name it with --run; it needs no TARGET."""
    with reporting_failure(operating.log_format):
        torchrun.refuse_ranks()
        if target is None and chosen_run(where.run) is None:
            raise BadInput("Give a TARGET, such as CartPole-v1, or --run NAME to resume a run.")
        try:
            # Under --debug, what the user's code prints must not spoil --json.
            with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
                ending = training.train_run(
                    RunLocation.of(*where),
                    target,
                    given.overrides(),
                    STARTED_AT,
                    *operating,
                    ship=ship,
                    debug=debug,
                )
        except Interrupted:
            raise MqrlError("Stopped before training had started. Nothing was recorded.") from None
        except BdbQuit:
            raise MqrlError("Stopped from the debugger.") from None
    print_result(_ending_text(ending.result), ending.result, as_json=as_json)
    raise Exit(training.TARGET_MISSED if ending.result["reached"] is False else 0)


@o.grouped
def init(
    target: o.Target = None, *, given: o.Given, ship: Ship = None, where: o.Where, as_json: o.Json = False
) -> None:
    """Record a run, or new settings for one, and start nothing. An existing run needs no TARGET."""
    try:
        objects, record = training.init_run(RunLocation.of(*where), target, given.overrides(), ship)
    except (Interrupted, KeyboardInterrupt):
        raise MqrlError("Stopped. Nothing was recorded.") from None
    source = "gateway" if record.config.external else "collector"
    text = f"{describe(objects, record)}\nStart it with `mqrl learner` and `mqrl {source}`."
    print_result(text, read_status(objects, record, None), as_json=as_json)


@o.grouped
def learner(where: o.Where, operating: o.Operating, as_json: o.Json = False) -> None:
    """Run the learner. A second one waits as a standby. Under torchrun, its ranks train together."""
    with reporting_failure(operating.log_format):
        if rank := torchrun.rank_info():
            raise Exit(
                training.serve_rank(
                    RunLocation.of(*where), rank, *operating, _print_json if as_json else None
                )
            )
        _serve("learner", where, operating, as_json)


@o.grouped
def collector(
    count: Count = "1",
    settings: o.Set = None,
    *,
    where: o.Where,
    operating: o.Operating,
    as_json: o.Json = False,
) -> None:
    """Run collectors. They may come and go at any time."""
    with reporting_failure(operating.log_format):
        fixed = o.count_or_auto(count, "--count")
        _serve(
            "collector", where, operating, as_json, count=fixed, overrides=parse_assignments(settings or [])
        )


@o.grouped
def evaluator(where: o.Where, operating: o.Operating, as_json: o.Json = False) -> None:
    """Run the evaluator, which scores versions and keeps the best."""
    with reporting_failure(operating.log_format):
        _serve("evaluator", where, operating, as_json)


@o.grouped
def gateway(
    bind: Bind = None,
    keys: Keys = None,
    insecure: Insecure = False,
    *,
    where: o.Where,
    operating: o.Operating,
    as_json: o.Json = False,
) -> None:
    """Run a gateway, through which outside simulators play."""
    with reporting_failure(operating.log_format):
        Endpoint.of(bind, keys, insecure=insecure).export()
        _serve("gateway", where, operating, as_json)


@o.grouped
def autoscaler(where: o.Where, operating: o.Operating, as_json: o.Json = False) -> None:
    """Run the autoscaler, which says how many collectors the learner can use. A second one stands by."""
    with reporting_failure(operating.log_format):
        _serve("autoscaler", where, operating, as_json)


def _ending_text(result: dict[str, Any]) -> str:
    """Puts the result of `train` into sentences."""
    verdicts = {True: "reached its target", False: "did not reach its target", None: result["state"]}
    work = f"return {number(result['return_mean'])} after {result['steps']['consumed']:,} steps"
    if result["replay"]:  # whose training episodes explore, if it has any
        work = (
            f"{result['steps']['consumed']:,} steps and {result['replay']['gradient_steps']:,} gradient steps"
        )
    text = f"Run {result['run']!r} {verdicts[result['reached']]}: {work}, in {duration(result['seconds'])}."
    if (curriculum := result["curriculum"]) and curriculum["stage"] < curriculum["stages"]:
        text += f" It got only as far as {stage_text(curriculum)}."
    if result["best_mean"] is not None:
        text += f" Its best version {best_text(result)}"
    if result["version"]:
        text += f" Its latest version is {result['version']}."
    if result["state"] != "finished":
        text += f"\nTo resume it, train again with --run {shlex.quote(result['run'])}."
    return text


def _serve(role: str, where: o.Where, operating: o.Operating, as_json: bool, **more: Any) -> None:
    """Runs one role, and exits with its status."""
    on_end = _print_json if as_json else None
    raise Exit(training.serve_role(RunLocation.of(*where), role, *operating, on_end=on_end, **more))


def _print_json(status: Status) -> None:
    print_result("", status, as_json=True)
