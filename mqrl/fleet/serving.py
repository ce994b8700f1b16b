"""Serves one role of a run: finds the run or waits for it, checks that it takes the role, and joins it."""

import contextlib
import itertools
import logging
import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mqrl.broker.steering import MAX_COLLECTORS
from mqrl.config.objects import require_held
from mqrl.config.packages import require_for_role
from mqrl.errors import BadInput, Unavailable, nearest
from mqrl.fleet.claims import creation_lock
from mqrl.fleet.launch import LOOK_EVERY_S, Session, Watcher, is_finished, supervise, supervised
from mqrl.fleet.location import RunLocation, running_shared_url
from mqrl.fleet.prepare import prepare
from mqrl.fleet.supervisor import Supervisor
from mqrl.fleet.task import edited_files
from mqrl.run.catalog import NoSuchRun, run_names
from mqrl.run.configure import load_config, with_local_settings
from mqrl.run.record import Record, describe, open_run, read_record
from mqrl.run.stored.code import has_project, with_shipped_code
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

ROLES = ("learner", "collector", "evaluator", "autoscaler", "gateway")

DEFAULT_RUN = "default"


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
    with supervised(supervisor := Supervisor(), http) as session:
        objects, record = _open_for_role(supervisor, location, role, default_target)
        with_local_settings(record.config, overrides or {})
        # No learner would come to say that the run has finished.
        if role != "learner" and not _can_join(session, location, objects, record):
            log.info("%s", _finished_text(objects))
            return objects, record
        log.info(
            "%s", describe(objects, record) if role == "learner" else f"Serving the run {objects.run!r}."
        )
        supervise(session, location, objects, record, role, count, overrides or {}, watch)
    record = read_record(objects) or record  # it may have been revised meanwhile
    if not supervisor.stopping:
        log.info("%s", _finished_text(objects))
    return objects, record


def _can_join(session: Session, location: RunLocation, objects: RunStore, record: Record) -> bool:
    """Returns False if the run has finished. It first waits for a learner to serve a shared Redis."""
    if location.shared is None or not location.store.path:
        return not is_finished(objects, record)
    for second in itertools.count():
        if not second % LOOK_EVERY_S and is_finished(objects, read_record(objects) or record):
            break
        if running_shared_url(location.store.path / objects.run):
            with contextlib.suppress(Unavailable):  # that learner has just left
                session.home(location, objects, record, learns=False)
                return True
        if not second:
            log.info("Waiting for a learner to start the run's shared Redis.")
        session.supervisor.pause(1)
    return False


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
        if edited_files(record) and not is_finished(objects, record):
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
    return names[0] if len(names) == 1 and not is_finished(*open_run(location.store, names[0])) else None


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
