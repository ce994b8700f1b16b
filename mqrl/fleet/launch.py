"""Runs roles under a supervisor: all of them for `train`, or one for `serve`."""

import contextlib
import functools
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mqrl.broker.connection import Broker
from mqrl.broker.home import check_out
from mqrl.broker.steering import MAX_COLLECTORS
from mqrl.broker.view import has_finished, leading_edition
from mqrl.config.objects import names_in, require_held
from mqrl.config.packages import require_for_role
from mqrl.config.settings import Config
from mqrl.errors import BadInput, Unavailable, nearest
from mqrl.fleet.location import SHARED_ADDRESS, RunLocation, running_shared_url
from mqrl.fleet.membership import Home, RegistryUpdater, enter_home
from mqrl.fleet.pool import Pool
from mqrl.fleet.prepare import creation_lock, prepare
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.fleet.task import HeldSources, edited_files
from mqrl.fleet.trackers import Trackers
from mqrl.run.catalog import NoSuchRun, run_names
from mqrl.run.configure import load_config, with_local_settings
from mqrl.run.record import Record, describe, open_run, read_record
from mqrl.run.reports.status import Status, read_status, read_status_and_summary
from mqrl.run.stored.best import judged_mean
from mqrl.run.stored.code import has_project, with_shipped_code
from mqrl.store.layout import RunStore

if TYPE_CHECKING:
    from mqrl.fleet.endpoint import Endpoint

log = logging.getLogger(__name__)

ROLES = ("learner", "collector", "evaluator", "autoscaler", "gateway")

Watcher = Callable[[Record, Status, dict[str, Any]], None]

DEFAULT_RUN = "default"

LOOK_EVERY_S = 10  # at the store, for the end of a run whose shared Redis is away


@dataclass(frozen=True)
class TrainOutcome:
    """How `train` ended."""

    result: dict[str, Any]  # the status, plus `reached`, `seconds` and `train_seconds`
    signal: int | None  # the signal that stopped it, if any


def train(
    location: RunLocation,
    target: str | None,
    overrides: Mapping[str, Any],
    watch: Watcher | None,
    started_at: float,
    http: str | None = None,
    ship: str | None = None,
    *,
    supervisor: Supervisor,
    on_checked: Callable[[], object] = lambda: None,
    on_recorded: Callable[[RunStore, Record], object] = lambda *_: None,
    on_admitted: Callable[[], object] = lambda: None,
    as_recorded: bool = False,
) -> TrainOutcome:
    """Records or resumes a run, and runs all its roles until it finishes or a signal comes.

    With `as_recorded`, a stored run gets no new revision, so it keeps its clock and any order to stop.
    """
    require_for_role("learner")
    with _supervised(supervisor, http) as session:

        def start_importing() -> None:
            location.check("learner")
            supervisor.spawn_early("learner")
            on_checked()

        # A command that is refused must leave no revision behind, or the live run would restart with it.
        enter = functools.partial(session.home, location, learns=True)
        asked = location, target, overrides, supervisor, start_importing
        objects, record = prepare(*asked, unless_recorded=as_recorded, ship=ship, before_revising=enter)
        on_recorded(objects, record)
        log.info("%s", describe(objects, record))
        enter(objects, record)
        on_admitted()
        _supervise(session, location, objects, with_shipped_code(objects, record), None, None, {}, watch)
    record = read_record(objects) or record  # `init` may have given it other limits meanwhile
    return TrainOutcome(last_status(objects, record, started_at), supervisor.stopped_by)


def last_status(objects: RunStore, record: Record, started_at: float) -> dict[str, Any]:
    """Returns the status of a run that has ended, with `reached`, `seconds` and `train_seconds`."""
    status, summary = read_status_and_summary(objects, record, None)
    current = summary["revision"] == record.revision
    reached = None if record.config.stop.target_return is None else bool(current and summary["reached"])
    if record.config.judged and (mean := judged_mean(objects, record.task)) is not None:
        # The last version is scored after the learner has saved.
        goal = record.config.stop.target_return
        reached = None if goal is None else mean >= goal
    timing = {
        "seconds": time.monotonic() - started_at,
        "train_seconds": summary["train_seconds"] if current else 0.0,
    }
    return {**status, "reached": reached, **{key: round(value, 3) for key, value in timing.items()}}


def new_supervisor(*, debug: bool) -> Supervisor:
    if not debug:
        return Supervisor()
    from mqrl.fleet.debug import DebugSupervisor  # imports the roles

    return DebugSupervisor()


def serve(
    location: RunLocation,
    role: str,
    count: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    default_target: str | None = None,
    watch: Watcher | None = None,
    http: str | None = None,
) -> tuple[RunStore, Record]:
    """Runs one role until the run finishes or a signal comes. The run need not exist yet.

    Collectors with no `count` follow the run's count.
    """
    if role not in ROLES:
        raise BadInput(f"There is no role {role!r}. {nearest(role, ROLES)}")
    if count is not None and not (role == "collector" and 1 <= count <= MAX_COLLECTORS):
        raise BadInput(
            f"Only collectors have a count, from 1 to {MAX_COLLECTORS}. It cannot be {count} for a {role}."
        )
    require_for_role(role)
    location.check("learner" if role == "autoscaler" else role)  # both write the control keys
    with _supervised(supervisor := Supervisor(), http) as session:
        objects, record = _open_for_role(supervisor, location, role, default_target)
        with_local_settings(record.config, overrides or {})
        # No learner would come to say that the run has finished.
        if role != "learner" and not _can_join(session, location, objects, record):
            log.info("%s", _finished_text(objects))
            return objects, record
        log.info(
            "%s", describe(objects, record) if role == "learner" else f"Serving the run {objects.run!r}."
        )
        _supervise(session, location, objects, record, role, count, overrides or {}, watch)
    record = read_record(objects) or record  # it may have been revised meanwhile
    if not supervisor.stopping:
        log.info("%s", _finished_text(objects))
    return objects, record


@dataclass
class _Session:
    """A supervisor, with what it holds open for as long as the command runs."""

    supervisor: Supervisor
    resources: contextlib.ExitStack  # they outlast the supervisor, whose children need Redis to save
    endpoint: "Endpoint | None"
    _home: Home | None = None

    def home(self, location: RunLocation, objects: RunStore, record: Record, *, learns: bool) -> Home:
        """Joins the run's Redis on the first call, and returns the same connection from then on."""
        supervisor = self.supervisor
        self._home = self._home or enter_home(
            self.resources, location, objects, record, supervisor.pause, supervisor, learns=learns
        )
        return self._home


@contextlib.contextmanager
def _supervised(supervisor: Supervisor, http: str | None) -> Iterator[_Session]:
    """Opens a session, with an HTTP endpoint if one is asked for."""
    with contextlib.ExitStack() as resources, supervisor:
        endpoint = None
        if http := http or os.environ.get("MQRL_HTTP"):
            from mqrl.fleet.endpoint import Endpoint  # most commands serve nothing

            endpoint = resources.enter_context(Endpoint(str(http), supervisor))
        yield _Session(supervisor, resources, endpoint)


def _supervise(
    session: _Session,
    location: RunLocation,
    objects: RunStore,
    record: Record,
    role: str | None,
    count: int | None,
    overrides: Mapping[str, Any],
    watch: Watcher | None,
) -> None:
    """Keeps one role running, or all if `role` is None, until the run finishes or a signal comes."""
    supervisor, resources = session.supervisor, session.resources
    home = session.home(location, objects, record, learns=role in (None, "learner"))
    url, broker = home.ensure_server(), home.broker

    def status() -> tuple[Status, dict[str, Any]]:
        return read_status_and_summary(objects, record, broker)

    if session.endpoint:
        from mqrl.fleet.endpoint import Source

        session.endpoint.source = Source.of(objects, broker, status)

    pool = Pool(objects, lambda: record, broker, lambda: supervisor.working_pids("collector"), count)
    if role in (None, "collector") and not supervisor.in_process:
        pool.start(with_autoscaler=role is None)
        resources.callback(pool.close)
        supervisor.is_optional = lambda role: role == "collector" and pool.is_elastic

    trackers = Trackers(supervisor, objects, broker, record.config.track, learns=role in (None, "learner"))

    def follow() -> None:
        nonlocal record
        if leading_edition(broker) > record.edition:
            record = with_shipped_code(objects, read_record(objects) or record)
        if role == "collector" and not pool.count:
            supervisor.run_has_finished = has_finished(broker, record.revision)
        trackers.follow(record.config.track)
        if watch and not supervisor.in_process:
            watch(record, *status())

    updater = RegistryUpdater(broker, supervisor.living, follow)
    resources.callback(updater.close)
    supervisor.step_s = (record.spec.probed or {}).get("step_s", 0.0)
    supervisor.on_end = updater.ended
    request: dict[str, Any] = {
        "store": location.store.url,
        "run": objects.run,
        "redis": url,
        "overrides": dict(overrides),
        "objects": list(names_in(record.config.table())),
    }
    sources = HeldSources()
    request["sources"] = sources.texts

    seconds, folder = itertools.count(), objects.store.path and objects.store.path / objects.run
    follows_learner = role not in (None, "learner") and url.startswith("file:")

    def each_second() -> None:
        if follows_learner and folder and not next(seconds) % LOOK_EVERY_S:
            supervisor.run_has_finished |= _has_ended_unheard(folder, objects, record)
        request["redis"] = home.ensure_server()
        home.membership.check()
        sources.refresh(record.code or ())
        if watch and supervisor.in_process:  # from another thread, it would print over a debugger's prompt
            with contextlib.suppress(Unavailable):
                watch(record, *status())

    sources.refresh(record.code or ())
    with trackers:
        try:
            supervisor.run(lambda: _counts(role, record.config, pool.count), request, each_second)
        finally:
            failure = supervisor.stop_children()
        if failure:
            raise failure
        if location.shared is not None and not follows_learner:
            _await_other_members(supervisor, broker)


def _can_join(session: _Session, location: RunLocation, objects: RunStore, record: Record) -> bool:
    """Returns False if the run has finished. It first waits for a learner to serve a shared Redis."""
    if location.shared is None or not location.store.path:
        return not _is_finished(objects, record)
    for second in itertools.count():
        if not second % LOOK_EVERY_S and _is_finished(objects, read_record(objects) or record):
            break
        if running_shared_url(location.store.path / objects.run):
            with contextlib.suppress(Unavailable):  # that learner has just left
                session.home(location, objects, record, learns=False)
                return True
        if not second:
            log.info("Waiting for a learner to start the run's shared Redis.")
        session.supervisor.pause(1)
    return False


def _has_ended_unheard(folder: Path, objects: RunStore, record: Record) -> bool:
    """Whether the run has finished, and the shared Redis that would have said so has gone."""
    with contextlib.suppress(Unavailable):
        return not (folder / SHARED_ADDRESS).exists() and _is_finished(
            objects, read_record(objects) or record
        )
    return False


def _await_other_members(supervisor: Supervisor, broker: Broker) -> None:
    """Keeps a finished run's shared Redis up until the other roles have left, as the evaluator needs it."""
    with contextlib.suppress(Interrupted, Unavailable):
        supervisor.pause(0)
        while check_out(broker, "") > 1:  # that only counts them, as no member has this name
            supervisor.pause(0.2)


def _counts(role: str | None, config: Config, collectors: int) -> dict[str, int]:
    """Returns how many children each role should have: for one role, or with None, for all of `train`."""
    if role:
        return {role: collectors if role == "collector" else 1}
    if config.external:
        return {"learner": 1, "gateway": 1}
    return {"learner": 1, "collector": collectors, "evaluator": int(config.eval.enabled)}


def _open_for_role(
    supervisor: Supervisor, location: RunLocation, role: str, default_target: str | None
) -> tuple[RunStore, Record]:
    """Opens the run that a single role is to join, and raises unless the run takes that role."""
    if default_target and location.run is None:
        location = replace(location, run=_unfinished_run(location) or DEFAULT_RUN)
    objects, record = _await_run(supervisor, location, role, default_target)
    is_at_home = record.host == socket.gethostname() and (not record.shipped or has_project(record))
    if default_target and is_at_home and edited_files(record):
        record = _with_edits(supervisor, replace(location, run=objects.run), objects)
    if role == "learner" and default_target and default_target == os.environ.get("MQRL_TARGET"):
        _warn_if_ignored(default_target, objects, record)
    if role in ("collector", "evaluator"):
        require_held(record.config.env_table())
    if role == "collector" and record.config.offline and not record.config.start.controller:
        raise BadInput(f"The run {objects.run!r} trains from stored data, and takes no collectors.")
    if role not in ("learner", "gateway") and record.config.external:
        raise BadInput(
            f"The run {objects.run!r} has no Python environment, and takes no {role}. "
            "Its simulator plays through `mqrl gateway`."
        )
    return objects, with_shipped_code(objects, record)


def _finished_text(objects: RunStore) -> str:
    return f"The run {objects.run!r} has finished. To go on, give it new limits with `mqrl init`."


def _with_edits(supervisor: Supervisor, location: RunLocation, objects: RunStore) -> Record:
    """Records edits to the user's files. Under honcho no other command does, so the first role must."""
    with creation_lock(objects, supervisor.pause):
        record = open_run(location.store, location.run)[1]
        if edited_files(record) and not _is_finished(objects, record):
            return prepare(location, None, {}, supervisor, lambda: None, training=False)[1]
    return record


def _warn_if_ignored(target: str, objects: RunStore, record: Record) -> None:
    """Warns if MQRL_TARGET names another environment than the existing run trains on."""
    with contextlib.suppress(BadInput):
        if load_config(target, {}).env.target == record.config.env.target:
            return
    log.warning(
        "MQRL_TARGET=%s is ignored, since the run %r exists and trains on %s. Set MQRL_RUN to a new name.",
        target,
        objects.run,
        record.config.env.target,
    )


def _unfinished_run(location: RunLocation) -> str | None:
    """Returns the name of the store's only run, unless that has finished."""
    names = run_names(location.store)
    return names[0] if len(names) == 1 and not _is_finished(*open_run(location.store, names[0])) else None


def _is_finished(objects: RunStore, record: Record) -> bool:
    return bool(read_status(objects, record, None)["state"] == "finished")


def _holds_only_others(location: RunLocation) -> bool:
    """Whether the store has runs, but not the awaited one, which may have been recorded just now."""
    names = run_names(location.store)
    return bool(location.run and names) and location.run not in names


def _await_run(
    supervisor: Supervisor, location: RunLocation, role: str, default_target: str | None
) -> tuple[RunStore, Record]:
    """Opens the run. If there is none, a learner with a default target records it, and other roles wait."""
    told = False
    while True:
        try:
            return open_run(location.store, location.run)
        except NoSuchRun as error:
            if default_target and role == "learner":
                return prepare(
                    location,
                    default_target,
                    {},
                    supervisor,
                    lambda: supervisor.spawn_early(role),
                    unless_recorded=True,
                )
            if not default_target and (role == "learner" or _holds_only_others(location)):
                raise  # most likely a misspelt name
            if not told and not default_target:
                log.info("%s Waiting for it.", error)
            told = True
        supervisor.pause(0.2)
