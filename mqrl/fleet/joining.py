"""The run that a lone role joins. It may not exist yet: then a learner records it, and the others wait."""

import contextlib
import logging
import os
import socket
from dataclasses import replace

from mqrl.errors import BadInput
from mqrl.fleet.creation_lock import creation_lock
from mqrl.fleet.place import Place
from mqrl.fleet.prepare import prepare
from mqrl.fleet.supervisor import Supervisor
from mqrl.fleet.task import edited_files
from mqrl.run.catalog import NoSuchRun, run_names
from mqrl.run.configure import load_config
from mqrl.run.record import Record, open_run
from mqrl.run.reports.status import read_status
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)

DEFAULT_RUN = "default"


def join(
    supervisor: Supervisor, place: Place, role: str, default_target: str | None
) -> tuple[RunStore, Record]:
    """Raises unless the run takes this role."""
    if default_target and place.run is None:
        place = replace(place, run=_unfinished_run(place) or DEFAULT_RUN)
    objects, record = _await_run(supervisor, place, role, default_target)
    if default_target and record.host == socket.gethostname() and edited_files(record):
        record = _with_edits(supervisor, replace(place, run=objects.run), objects)
    if role == "learner" and default_target and default_target == os.environ.get("MQRL_TARGET"):
        _warn_if_ignored(default_target, objects, record)
    if role == "collector" and record.config.offline:
        raise BadInput(f"The run {objects.run!r} trains from an archive, and takes no collectors.")
    if role not in ("learner", "gateway") and record.config.external:
        raise BadInput(
            f"The run {objects.run!r} has no Python environment, and takes no {role}. "
            "Its simulator plays through `mqrl gateway`."
        )
    return objects, record


def _with_edits(supervisor: Supervisor, place: Place, objects: RunStore) -> Record:
    """Under honcho no other command records the run, so the first role to start takes in an edit."""
    with creation_lock(objects, supervisor.pause):
        record = open_run(place.store, place.run)[1]
        if edited_files(record) and not is_finished(objects, record):
            return prepare(place, None, {}, supervisor, lambda: None, training=False)[1]
    return record


def _warn_if_ignored(target: str, objects: RunStore, record: Record) -> None:
    with contextlib.suppress(BadInput):
        if load_config(target, {}).env.target == record.config.env.target:
            return
    log.warning(
        "MQRL_TARGET=%s is ignored, since the run %r exists and trains on %s. Set MQRL_RUN to a new name.",
        target,
        objects.run,
        record.config.env.target,
    )


def _unfinished_run(place: Place) -> str | None:
    names = run_names(place.store)
    return names[0] if len(names) == 1 and not is_finished(*open_run(place.store, names[0])) else None


def is_finished(objects: RunStore, record: Record) -> bool:
    return bool(read_status(objects, record, None)["state"] == "finished")


def _holds_only_others(place: Place) -> bool:
    """The awaited run may have been recorded since it was looked for."""
    names = run_names(place.store)
    return bool(place.run and names) and place.run not in names


def _await_run(
    supervisor: Supervisor, place: Place, role: str, default_target: str | None
) -> tuple[RunStore, Record]:
    told = False
    while True:
        try:
            return open_run(place.store, place.run)
        except NoSuchRun as error:
            if default_target and role == "learner":
                return prepare(
                    place,
                    default_target,
                    {},
                    supervisor,
                    lambda: supervisor.spawn_early(role),
                    unless_recorded=True,
                )
            if not default_target and (role == "learner" or _holds_only_others(place)):
                raise  # most likely a misspelt name
            if not told and not default_target:
                log.info("%s Waiting for it.", error)
            told = True
        supervisor.pause(0.2)
