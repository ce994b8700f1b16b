"""Records a change of some of a run's settings, for `mqrl set`. It leaves all the others as they are."""

import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mqrl.broker.connection import Broker
from mqrl.config.objects import names_in, require_held
from mqrl.config.tables import changed_values
from mqrl.errors import BadInput
from mqrl.fleet.claims import creation_lock
from mqrl.fleet.location import RunLocation
from mqrl.fleet.prepare import Only, Overtaken, prepare
from mqrl.fleet.revising import check_rates, revise_only
from mqrl.fleet.shipping import folder_to_ship
from mqrl.fleet.supervisor import Supervisor
from mqrl.fleet.task import check_variants, edited_files, task_changes
from mqrl.run.catalog import latest_edition
from mqrl.run.changes import is_live
from mqrl.run.record import Record, open_run, write_record
from mqrl.run.stored.best import retire_best
from mqrl.run.stored.orders import read_orders
from mqrl.run.worker import temporary_slot
from mqrl.store.layout import RunStore

_TRIED = ("env.", "curriculum.", "eval.kwargs", "collector.envs", "collector.vector")  # on the environment


@dataclass(frozen=True)
class Change:
    """A change that the store has."""

    before: Record
    after: Record
    restarting: list[str]  # the keys for whose sake the roles restart

    @property
    def settings(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that differs."""
        return changed_values(self.before.config.table(), self.after.config.table())


def record_change(
    location: RunLocation,
    overrides: Mapping[str, Any],
    supervisor: Supervisor,
    summary: dict[str, Any],
    broker: Broker | None,
) -> Change:
    """Checks the settings, and stores them. `summary` is the learner's latest."""
    objects, stored = open_run(location.store, location.run)
    stored = folder_to_ship(None, objects, stored, None, overrides, takes_edits=False)[1] or stored
    revised = revise_only(overrides, stored)
    stored = revised.stored or stored
    record = replace(stored, config=revised.config, origins=revised.origins.to_json())
    if not (keys := list(Change(stored, record, []).settings)):
        return Change(stored, stored, [])
    if new := set(names_in(record.config.table())) - set(names_in(stored.config.table())):
        raise BadInput(
            f"A run that exists can be given no new Python object, such as {min(new)}, but by mqrl.train. "
            "Give numbers, strings, lists, tables or arrays of up to 1,000 numbers."
        )
    if any(key.startswith(_TRIED) for key in keys) and (edited := edited_files(stored)):
        raise BadInput(
            f"This change is tried on the run's code, but this host lacks {edited[0].name} or has it edited. "
            f"To bring in an edit along with it: mqrl init --run {shlex.quote(objects.run)} --set KEY=VALUE"
        )
    restarting = [key for key in keys if not is_live(record, key)]
    has_finished = summary["state"] == "finished" and summary["revision"] >= stored.revision
    has_ended = has_finished or read_orders(objects).stop(stored.revision)
    # A new revision lets a run that has ended go on, and only new limits are a reason for that.
    goes_on = has_ended and any(key.startswith("stop.") for key in keys)
    if restarting or goes_on:
        location = replace(location, run=objects.run)
        only: Only = "change" if has_ended and not goes_on else "revision"
        _, record = prepare(location, None, overrides, supervisor, lambda: None, training=False, only=only)
        return Change(stored, record, [] if has_ended else restarting)

    check_rates(record.config, summary["trained_steps"])
    if task_changes(stored, record):
        require_held(record.config.env_table())
        supervisor.shipped = record.shipped
        with temporary_slot(broker, record.config, "check") as slot:
            check_variants(record.config, record.spec, supervisor, slot, the_task_too=True)
        record = replace(record, task=secrets.token_hex(4))
    record = replace(record, changes=stored.changes + 1)
    _write(objects, stored, record, supervisor)
    if record.task != stored.task:
        retire_best(objects, record.task)
    return Change(stored, record, [])


def _write(objects: RunStore, stored: Record, record: Record, supervisor: Supervisor) -> None:
    """Stores the changed record, unless another command has changed the run since it was read."""
    with creation_lock(objects, supervisor.pause):
        supervisor.pause(0)  # the last moment at which a signal leaves nothing recorded
        if latest_edition(objects) == stored.edition:
            write_record(objects, record)
            if latest_edition(objects) == record.edition:
                return
    raise Overtaken(objects.run)
