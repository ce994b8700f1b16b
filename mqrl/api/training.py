"""Trains a run or serves one of its roles, for Python's functions and the commands alike."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from mqrl.api.background import Callback, Training
from mqrl.api.handle import Result, Run, result_of
from mqrl.api.logs import Reported, logging_as, reporting_failure
from mqrl.api.objects import named
from mqrl.api.terminal import say
from mqrl.config.tables import run_overrides
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet import launch
from mqrl.fleet.launch import TrainOutcome
from mqrl.fleet.location import RunLocation
from mqrl.fleet.prepare import prepare
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.fleet.torchrun import RankInfo
from mqrl.run.record import Record, open_run
from mqrl.run.reports.status import Status, read_status, read_status_and_summary
from mqrl.store.layout import RunStore

Path = str | os.PathLike[str]

TARGET_MISSED = 3  # the exit status of a run that ended without reaching its target return


def train(
    target: Path | Callable[..., Any],
    *,
    algo: str | type | None = None,
    run: str | None = None,
    collectors: int | str | None = None,
    seed: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    target_return: float | None = None,
    settings: Mapping[str, Any] | None = None,
    redis: str | None = None,
    store: Path | None = None,
    ship: Path | None = None,
    quiet: bool = False,
    callback: Callback | None = None,
    debug: bool = False,
) -> Result:
    """Trains until a limit is met. `settings` has the dotted keys of `--set`.

    `ship` is a folder whose code is stored with the run, for hosts that lack it.
    The target, `algo`, an encoder and a wrapper may each be a name or a callable. `callback` gets the status
    about once a second, and ends the run by returning False. With `debug`, all runs on this thread.

    Raises BadInput for a mistake and MqrlError for a failure. After a signal it saves, and then raises
    KeyboardInterrupt for Ctrl-C, or SystemExit(128 + signal) for SIGTERM, SIGHUP and SIGUSR1.
    """
    given = run_overrides(settings or {}, algo, collectors, seed, steps, minutes, target_return)
    location = RunLocation.of(run, redis, store)
    training = Training(location, *named(target, given), callback, ship, quiet=quiet, debug=debug)
    training.run_to_its_end()
    return result_of(training.result())


def start(
    target: Path | Callable[..., Any],
    *,
    algo: str | type | None = None,
    run: str | None = None,
    collectors: int | str | None = None,
    seed: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    target_return: float | None = None,
    settings: Mapping[str, Any] | None = None,
    redis: str | None = None,
    store: Path | None = None,
    ship: Path | None = None,
    quiet: bool = False,
    callback: Callback | None = None,
    debug: bool = False,
) -> Run:
    """Starts what `train` does in the background, and returns the run's handle once its settings are checked.

    `callback` is called on a thread of its own. The run saves and stops if this process exits.
    """
    if debug:
        raise BadInput("debug=True runs in the calling thread, so it cannot return at once. Use mqrl.train.")
    given = run_overrides(settings or {}, algo, collectors, seed, steps, minutes, target_return)
    location = RunLocation.of(run, redis, store)
    training = Training(location, *named(target, given), callback, ship, quiet=quiet, debug=False)
    training.start()
    return Run(location, training)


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
        with reporting_failure(None):
            location = RunLocation.of(run, redis, store)
            return serve_role(location, role, count=count, default_target=default_target)
    except Interrupted:
        return 0
    except Reported as reported:
        return int(reported.code or 0)
    except MqrlError as error:
        say(f"error: {error}")
        return error.exit_status


def init_run(
    location: RunLocation, target: str | None, overrides: Mapping[str, Any], ship: str | None = None
) -> tuple[RunStore, Record]:
    """Records a new run, or new settings for an existing one, and starts no role."""
    location.store.check()
    with Supervisor() as supervisor:
        return prepare(location, target, overrides, supervisor, lambda: None, training=False, ship=ship)


def train_run(
    location: RunLocation,
    target: str | None,
    overrides: Mapping[str, Any],
    started_at: float,
    http: str | None = None,
    log_format: str | None = None,
    *,
    ship: str | None = None,
    debug: bool = False,
) -> TrainOutcome:
    """Trains with every role on this machine, and shows logs and progress meanwhile."""
    with logging_as(log_format, progress=True, redraw=not debug) as watch:
        supervisor = launch.new_supervisor(debug=debug)
        return launch.train(location, target, overrides, watch, started_at, http, ship, supervisor=supervisor)


def serve_role(
    location: RunLocation,
    role: str,
    http: str | None = None,
    log_format: str | None = None,
    *,
    count: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    default_target: str | None = None,
    on_end: Callable[[Status], None] | None = None,
) -> int:
    """Runs one role under a supervisor, gives `on_end` the run's last status, and returns an exit status."""
    from mqrl.fleet import serving  # which `train` does without

    with logging_as(log_format, progress=role == "learner") as watch:
        objects, record = serving.serve(location, role, count, overrides, default_target, watch, http)
    if on_end:
        on_end(read_status(objects, record, None))
    if role != "learner":
        return 0
    # A learner that is only stopped has missed nothing, since another may go on.
    status, summary = read_status_and_summary(objects, record, None)
    return TARGET_MISSED if status["state"] == "finished" and summary["reached"] is False else 0


def serve_rank(
    location: RunLocation,
    own: RankInfo,
    http: str | None,
    log_format: str | None,
    on_end: Callable[[Status], None] | None,
) -> int:
    """Runs one rank of a learner under torchrun, and returns an exit status. Only rank 0 calls `on_end`."""
    from mqrl.fleet import rank  # imports torch

    with logging_as(log_format, progress=own.rank == 0) as watch:
        exit_status = rank.serve(own, location, watch, http)
    if on_end and own.rank == 0:
        on_end(read_status(*open_run(location.store, location.run), None))
    return exit_status
