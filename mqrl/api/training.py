"""`mqrl.train` and `mqrl.serve`: the commands of the same names, as functions.

The exit status of a command that did not fail. A failure's is its error's `exit_status`.
"""

import os
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from typer import Exit

from mqrl.api.logs import logging_as, reporting_failure
from mqrl.api.terminal import say
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet import launch
from mqrl.fleet.launch import Ending
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted
from mqrl.run.record import Record
from mqrl.run.reports.status import read_status_and_summary
from mqrl.store.layout import RunStore

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """How a call to `train` ended. `status` is all that `mqrl train --json` prints."""

    run: str
    version: int
    steps: int  # consumed
    return_mean: float | None
    reached: bool | None  # None with no target return
    seconds: float
    status: dict[str, Any]


def train(
    target: Path,
    *,
    algo: str | None = None,
    run: str | None = None,
    collectors: int | str | None = None,
    seed: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    target_return: float | None = None,
    settings: Mapping[str, Any] | None = None,
    redis: str | None = None,
    store: Path | None = None,
    quiet: bool = False,
) -> Result:
    """Trains until a limit is met. `settings` has the dotted keys of `--set`.

    Raises BadInput for a mistake and MqrlError for a failure. After a signal it saves, and then raises
    KeyboardInterrupt for Ctrl-C, or SystemExit(128 + signal) for SIGTERM and SIGHUP.
    """
    started_at = time.monotonic()
    if not isinstance(target, str | os.PathLike):
        raise BadInput(
            f"The target is a {type(target).__name__}, but collectors make their environments from a name. "
            'Give a Gymnasium id, "package.module:factory", "file.py:factory" or a TOML file.'
        )
    overrides = run_overrides(settings or {}, algo, collectors, seed, steps, minutes, target_return)
    place = RunLocation.of(run, redis, store)
    try:
        with logging_as(None, progress=True, quiet=quiet) as watch:
            ending = launch.train(place, os.fspath(target), overrides, watch, started_at)
    except Interrupted as early:
        raise _passed_on(early.signal) from None
    if ending.signal:
        raise _passed_on(ending.signal)
    status = ending.result
    numbers = (status["steps"]["consumed"], status["return_mean"], status["reached"], status["seconds"])
    return Result(status["run"], status["version"], *numbers, status)


def serve(
    role: str,
    *,
    count: int | None = None,
    default_target: str | None = None,
    run: str | None = None,
    redis: str | None = None,
    store: Path | None = None,
) -> int:
    """Runs a role under a supervisor, and returns an exit status.

    The roles are "learner", "collector", "evaluator", "gateway" and "autoscaler". Collectors with no `count`
    are this host's share of the run's. MQRL_HTTP and MQRL_LOG_FORMAT apply as they do to the commands.

    With `default_target`, a learner records the run if there is none yet, and other roles wait for that.
    If no run is named, it is the store's only run, unless that has finished, and otherwise "default".
    """
    try:
        with reporting_failure(None), logging_as(None, progress=role == "learner") as watch:
            objects, record = launch.serve(
                RunLocation.of(run, redis, store), role, count, None, default_target, watch
            )
        return after_role(role, objects, record)
    except Interrupted:
        return 0
    except Exit as reported:
        return reported.exit_code
    except MqrlError as error:
        say(f"error: {error}")
        return error.exit_status


def _passed_on(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def run_overrides(
    settings: Mapping[str, Any],
    algo: Any,
    collectors: Any,
    seed: Any,
    steps: Any,
    minutes: Any,
    target_return: Any,
) -> dict[str, Any]:
    """Each of these options is a setting, under a shorter name."""
    named = {"algo.name": algo, "collector.count": collectors, "seed": seed}
    named |= {"stop.steps": steps, "stop.minutes": minutes, "stop.target_return": target_return}
    return {**settings, **{key: value for key, value in named.items() if value is not None}}


TARGET_MISSED = 3


def after_train(ending: Ending) -> int:
    """However it ended: `train` was asked for the target."""
    return TARGET_MISSED if ending.result["reached"] is False else 0


def after_role(role: str, objects: RunStore, record: Record) -> int:
    """A learner that is only stopped has missed nothing, since another may go on."""
    if role != "learner":
        return 0
    status, summary = read_status_and_summary(objects, record, None)
    return TARGET_MISSED if status["state"] == "finished" and summary["reached"] is False else 0
