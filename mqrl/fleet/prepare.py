"""Records a new run, or a new revision of an existing one."""

import logging
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mqrl.config.algo import ActorCriticSettings
from mqrl.config.objects import require_held
from mqrl.config.packages import require_tracker
from mqrl.config.paths import entry_files
from mqrl.config.settings import Config
from mqrl.config.tables import differences
from mqrl.errors import BadInput, indented
from mqrl.fleet.choosing import choice_lines, probe_and_choose
from mqrl.fleet.claims import creation_lock, free_name
from mqrl.fleet.copies import CHOSEN
from mqrl.fleet.demos import check_demonstrations
from mqrl.fleet.location import RunLocation
from mqrl.fleet.revising import Origins, Revised, check_rates, revise, revise_only
from mqrl.fleet.shipping import Archive, as_shipped, folder_to_ship, pack
from mqrl.fleet.supervisor import Supervisor
from mqrl.fleet.task import (
    check_variants,
    edited_files,
    environment_code,
    imports_another_copy,
    imports_code,
    task_changes,
    training_code,
    with_environment,
)
from mqrl.run.catalog import NoSuchRun, find_run, is_sweep, latest_edition
from mqrl.run.configure import of_any_policy
from mqrl.run.record import Record, read_record, require_same_spaces, write_record
from mqrl.run.stored.best import retire_best
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.code import remove_code_before, write_code
from mqrl.run.stored.demos import copy_data_set
from mqrl.run.stored.increments import starting_archive
from mqrl.run.stored.start import starting_weights, with_inherited_scales
from mqrl.store.layout import Bundle, RunStore
from mqrl.training.host import require_room

log = logging.getLogger(__name__)

_UNTRAINED: dict[str, Any] = {"state": "created", "revision": 0, "trained_steps": 0}


Only = Literal["revision", "change"]  # what `mqrl set` stores its settings as


class Overtaken(BadInput):
    def __init__(self, run: str) -> None:
        super().__init__(f"Another command has just changed the run {run!r}. Repeat this one.")


def prepare(
    location: RunLocation,
    target: str | None,
    overrides: Mapping[str, Any],
    supervisor: Supervisor,
    on_config: Callable[[], object],
    *,
    unless_recorded: bool = False,
    training: bool = True,
    ship: str | None = None,
    only: Only | None = None,
    before_revising: Callable[[RunStore, Record], object] = lambda *_: None,
) -> tuple[RunStore, Record]:
    """Checks a command's settings, probes the environment, and records the run or its new revision.

    Nothing is written until all is checked. `on_config` is called once the settings prove valid.

    With no `target`, the run must exist. With `unless_recorded`, a record that another command has written is
    taken as it is. `training` is False for `mqrl init`. `before_revising` may refuse to go on with a run.
    `ship` names a folder whose code is stored with the run. With `only`, no other setting changes.
    """
    if target is None:
        location = replace(location, run=_run_to_resume(location))
    existing = RunStore(location.store, location.run) if location.run else None
    stored = read_record(existing) if existing else None
    if existing and stored and unless_recorded:
        return existing, stored
    if existing and not stored:
        _refuse_if_trained(existing)
        if is_sweep(location.store, existing.run):
            raise BadInput(f"{existing.run!r} is the name of a sweep. Pick another --run.")
    state = newest_state(existing) if existing and stored else None
    summary = state["summary"] if state else _UNTRAINED
    finished = bool(stored and summary["state"] == "finished" and summary["revision"] >= stored.revision)
    # Whoever only changes a setting does not mean to bring in an edit as well.
    takes_edits = training or target is not None or not overrides or ship is not None
    folder, stored = folder_to_ship(ship, existing, stored, target, overrides, takes_edits=takes_edits)
    if only and stored:
        revised = revise_only(overrides, stored)
    else:
        revised = revise(
            target, overrides, stored, training=training, finished=finished, store=location.store
        )
    if training:
        has_played = (summary.get("demos") or {}).get("state") in ("cloning", "learned")
        require_held(revised.config.table() | ({"start": {}} if has_played else {}))
        for tracker in revised.config.track.names:
            require_tracker(tracker)
    on_config()
    archive = pack(folder, revised.config, location.store, stored, named=bool(ship)) if folder else None
    takes_edits = takes_edits or bool(archive)
    record = _with_code(revised, supervisor, archive, training=training, takes_edits=takes_edits)
    record.check_sizes()
    check_rates(record.config, summary["trained_steps"])
    if record.config.replay:
        _check_replay_size(location, record)

    if not (existing and (stored := revised.stored)):
        return _record_new(
            location, str(target), record, archive, supervisor, unless_recorded=unless_recorded
        )
    same_minutes = (
        record.config.stop.minutes == stored.config.stop.minutes and "stop.minutes" not in overrides
    )
    keeps_clock = only or (same_minutes and not (training or finished))
    record = replace(
        record,
        revision=max(stored.revision, summary["revision"]) + 1,  # a newer record may have been deleted
        changes=0,
        clock_from=(stored.clock_from or stored.revision) if keeps_clock else 0,
    )
    if only == "change":
        record = replace(
            record, revision=stored.revision, changes=stored.changes + 1, clock_from=stored.clock_from
        )
    _check_resume(stored, record, has_checkpoint=state is not None)
    before_revising(existing, stored)
    supervisor.pause(0)  # the last moment at which a signal leaves nothing recorded
    if (newest := latest_edition(existing))[0] == stored.revision and newest != stored.edition:
        raise Overtaken(existing.run)  # or its live change would be undone
    if archive:
        write_code(existing, archive.shipped, archive.data)
    record = _record_revision(existing, stored, record, quietly=bool(only))
    if archive and stored.shipped and stored.shipped.number != archive.shipped.number:
        remove_code_before(existing, stored.shipped)  # which stays for the roles that are just starting
    return existing, record


def _record_new(
    location: RunLocation,
    target: str,
    record: Record,
    archive: Archive | None,
    supervisor: Supervisor,
    *,
    unless_recorded: bool,
) -> tuple[RunStore, Record]:
    """Records a new run, under the given name or under a free one that comes from its target."""
    record = with_inherited_scales(location.store, record) if record.config.starts_from_weights else record
    config = record.config
    if config.start.archive:
        starting_archive(location.store, record)
    if config.start.demos:
        found = check_demonstrations(record, supervisor, learns_here=_learns_here(location))
        log.info("Demonstrations: %s.", found)
    start = starting_weights(location.store, record) if config.starts_from_weights else None
    supervisor.pause(0)  # the last moment at which a signal leaves nothing recorded
    while not location.run:  # on S3, another command may take the name first
        objects = RunStore(location.store, free_name(location.store, _name_source(config, target)))
        if _create(objects, record, start, archive, supervisor) is record:
            return objects, record
    objects = RunStore(location.store, location.run)
    record = _create(objects, record, start, archive, supervisor)
    if not unless_recorded and differences(record.config.table(), config.table()):
        raise BadInput(
            f"Another command has just recorded the run {objects.run!r} with other settings. "
            "Repeat this one to change them, or pick another --run."
        )
    return objects, record


def _create(
    objects: RunStore,
    record: Record,
    start: tuple[Bundle, dict[str, bytes]] | None,
    archive: Archive | None,
    supervisor: Supervisor,
) -> Record:
    """Writes the record unless another command came first, and returns the one that counts.

    All must agree on it, since its id names the Redis keys.
    """
    with creation_lock(objects, supervisor.pause):
        if existing := read_record(objects):
            return existing
        # These are of a command that was killed before its record.
        objects.remove([*objects.bundles("start"), *objects.bundles("code")])
        objects.remove(objects.bundles("demos", half_written=True))
        if record.config.start.demos and not record.config.start.controller:
            copy_data_set(objects, record, lambda: supervisor.pause(0))
        if start:
            objects.write(*start)
        if archive:
            write_code(objects, archive.shipped, archive.data)
        write_record(objects, record)
    return record


def _record_revision(objects: RunStore, stored: Record, record: Record, *, quietly: bool) -> Record:
    """Writes a new revision and logs what changed. A changed task gets a new id, and `best` starts afresh."""
    if (changes := differences(stored.config.table(), record.config.table())) and not quietly:
        log.info(
            "Settings changed for this run:%s", indented([f"{key}: {text}" for key, text in changes.items()])
        )
    if not (of_the_task := task_changes(stored, record)):
        write_record(objects, record)
        return record
    write_record(objects, record := replace(record, task=secrets.token_hex(4)))
    pinned = "".join(
        f" The best so far, version {n}, is now pinned." for n in retire_best(objects, record.task)
    )
    if not quietly:
        told = indented(of_the_task)
        log.info("The task has changed:%s\nRecent returns and `best` start afresh.%s", told, pinned)
    return record


def _with_code(
    revised: Revised, supervisor: Supervisor, archive: Archive | None, *, training: bool, takes_edits: bool
) -> Record:
    """Returns the record, with what the probe finds out and with the hashes of the user's files."""
    before = revised.stored.shipped if revised.stored else None
    supervisor.shipped = shipped = archive.shipped if archive else before
    revised, found = (revised, None) if revised.stored else probe_and_choose(revised, supervisor)
    config, stored, probe_again = revised.config, revised.stored, False
    if stored and takes_edits and imports_code(config):
        # `mqrl init` may change a setting from a host that has none of the code.
        files = [*entry_files(config.table()), *(Path(file.path) for file in stored.task_code)]
        files_here = training or any(file.is_file() for file in files)
        untried = (stored.spec.probed or {}).get("debug") and not supervisor.in_process  # it had one copy
        probe_again = files_here and bool(
            untried or stored.code is None or edited_files(stored) or imports_another_copy(stored)
        )
    given = [key for key in CHOSEN if revised.origins.gave(("collector", key))]
    config, spec, weights, imported = with_environment(
        config, stored, supervisor, code_changed=probe_again or shipped != before, found=found, given=given
    )
    if not (stored and imported is None and stored.config.eval.kwargs == config.eval.kwargs):
        check_variants(config, spec, supervisor)
    for line in () if stored else choice_lines(revised):
        log.info("%s", line)
    if not stored and config.selfplay.enabled and spec.continuous_size:
        config = _with_usual_entropy(config, revised.origins)
    record = replace(
        stored or Record.first(config, spec, weights), config=config, origins=revised.origins.to_json()
    )
    record = replace(record, shipped=shipped)
    if stored:
        require_same_spaces(stored, spec)
        record = replace(record, spec=replace(stored.spec, probed=spec.probed))
    if imported is not None or not imports_code(config):
        own = map(archive.shipped.original, imported or ()) if archive else imported or ()
        code = environment_code(config, own)
        record = replace(record, code=tuple(code), host=socket.gethostname() if code else None)
    if record.code is not None and (takes_edits or imported is not None):
        record = replace(record, code=(*record.task_code, *training_code(config, record.task_code)))
    return as_shipped(record, imported) if archive else record


def _with_usual_entropy(config: Config, origins: Origins) -> Config:
    """Undoes self-play's large entropy bonus, which would widen the noise of Box actions without end."""
    given = any(key[:2] == ("algo", "entropy") for key in origins.from_file | origins.typed)
    if given or not isinstance(config.algo, ActorCriticSettings):
        return config
    usual = type(config.algo).model_fields["entropy"].default
    return config.model_copy(update={"algo": config.algo.model_copy(update={"entropy": usual})})


def _check_resume(stored: Record, record: Record, *, has_checkpoint: bool) -> None:
    """Refuses changes to the settings that a stored replay was built with."""
    changes = differences(stored.config.table(), record.config.table())
    # Before the first checkpoint they may change: the learner may have refused the replay's size.
    built_in = [k for k in changes if of_any_policy(k) in ("algo.replay_steps", "algo.clip_rewards")]
    if built_in and record.config.replay and has_checkpoint:
        listed = indented([f"{key}: {changes[key]}" for key in built_in])
        raise BadInput(
            f"These cannot change once a run has a replay:{listed}\nUndo them, or pick another --run."
        )


def _run_to_resume(location: RunLocation) -> str:
    """Returns the name of the existing run that a command with no target means."""
    try:
        return find_run(location.store, location.run).run
    except NoSuchRun as error:
        if location.run:
            _refuse_if_trained(RunStore(location.store, location.run))
        raise BadInput(f"{error} A new run needs a TARGET, as in: mqrl train CartPole-v1") from None


def _refuse_if_trained(objects: RunStore) -> None:
    """Refuses the folder of a run that has lost its record, as a new run would overwrite its weights."""
    kinds = ("checkpoints", "versions", "best", "pins", "champions")
    found = [kind for kind in kinds if objects.bundles(kind)]
    if found and not objects.bundles("config"):  # or another command has recorded it and trained meanwhile
        raise BadInput(
            f"The run {objects.run!r} in {objects.store.url} has {', '.join(found)}, but its record in "
            "config/ is gone. Restore that folder; or record the same settings under another name with "
            "`mqrl init`, and copy that run's config/ here. For a new run, pick another --run."
        )


def _name_source(config: Config, target: str) -> str:
    """Returns the text from which a run with no name gets one."""
    return Path(target.strip()).stem if config.external else config.env.target


def _check_replay_size(location: RunLocation, record: Record) -> None:
    """Refuses a replay that would not fit in memory. It only warns where the learner may be elsewhere."""
    assert record.config.replay
    try:
        require_room(
            record.algorithm.replay_bytes(record.policies, record.schema), record.config.replay.replay_steps
        )
    except BadInput as error:
        if _learns_here(location):
            raise
        log.warning("A learner on this host would refuse the run. %s", error)


def _learns_here(location: RunLocation) -> bool:
    return bool(location.store.path and not location.redis and location.shared is None)
