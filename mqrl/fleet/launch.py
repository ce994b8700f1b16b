"""Runs roles under a supervisor: all of them for `train`, or the one that `serving.py` has admitted."""

import contextlib
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mqrl.broker.connection import Broker
from mqrl.broker.home import check_out
from mqrl.broker.view import has_finished, leading_edition
from mqrl.config.objects import names_in
from mqrl.config.packages import require_for_role
from mqrl.config.settings import Config
from mqrl.errors import Unavailable
from mqrl.fleet.location import SHARED_ADDRESS, RunLocation
from mqrl.fleet.membership import Home, RegistryUpdater, enter_home
from mqrl.fleet.pool import Pool
from mqrl.fleet.prepare import prepare
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.fleet.task import HeldSources
from mqrl.fleet.trackers import Trackers
from mqrl.run.record import Record, describe, read_record
from mqrl.run.reports.status import Status, read_status, read_status_and_summary
from mqrl.run.stored.best import judged_mean
from mqrl.run.stored.code import with_shipped_code
from mqrl.store.layout import RunStore

if TYPE_CHECKING:
    from mqrl.fleet.endpoint import Endpoint

log = logging.getLogger(__name__)


Watcher = Callable[[Record, Status, dict[str, Any]], None]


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
    with supervised(supervisor, http) as session:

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
        supervise(session, location, objects, with_shipped_code(objects, record), None, None, {}, watch)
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


@dataclass
class Session:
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
def supervised(supervisor: Supervisor, http: str | None) -> Iterator[Session]:
    """Opens a session, with an HTTP endpoint if one is asked for."""
    with contextlib.ExitStack() as resources, supervisor:
        endpoint = None
        if http := http or os.environ.get("MQRL_HTTP"):
            from mqrl.fleet.endpoint import Endpoint  # most commands serve nothing

            endpoint = resources.enter_context(Endpoint(str(http), supervisor))
        yield Session(supervisor, resources, endpoint)


def supervise(
    session: Session,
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


def is_finished(objects: RunStore, record: Record) -> bool:
    return bool(read_status(objects, record, None)["state"] == "finished")


def _has_ended_unheard(folder: Path, objects: RunStore, record: Record) -> bool:
    """Whether the run has finished, and the shared Redis that would have said so has gone."""
    with contextlib.suppress(Unavailable):
        return not (folder / SHARED_ADDRESS).exists() and is_finished(objects, read_record(objects) or record)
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
