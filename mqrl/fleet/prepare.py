"""Records a new run, or a new revision of an existing one."""

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mqrl.config.loading import load_config, of_any_policy
from mqrl.config.settings import Config
from mqrl.config.tables import differences
from mqrl.errors import BadInput, indented
from mqrl.fleet.creation_lock import creation_lock
from mqrl.fleet.place import Place
from mqrl.fleet.probing import with_environment
from mqrl.fleet.supervisor import Supervisor
from mqrl.roles.cores import usable_cores
from mqrl.run.record import Record, read_record, require_same_spaces, write_record
from mqrl.run.stored.archive import starting_archive
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.start import starting_weights
from mqrl.store import Store
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.spaces import EnvSpec

log = logging.getLogger(__name__)


def prepare(
    place: Place,
    target: str,
    overrides: Mapping[str, Any],
    supervisor: Supervisor,
    on_config: Callable[[], object],
    *,
    unless_recorded: bool = False,
) -> tuple[RunStore, Record]:
    """Nothing is written until all is checked. `on_config` is called once the settings prove valid.

    With `unless_recorded`, a record that another command has written is taken as it is.
    """
    stored = read_record(RunStore(place.store, place.run)) if place.run else None
    if stored and unless_recorded:
        return RunStore(place.store, str(place.run)), stored
    config = load_config(target, overrides, stored.config if stored else None)
    on_config()
    config, spec, weights, _ = with_environment(config, stored, supervisor)
    record = (
        replace(stored, revision=stored.revision + 1, config=config)
        if stored
        else Record.first(config, spec, weights)
    )
    record.check_sizes()
    if config.replay:
        from mqrl.fleet.replay_size import check_replay_size  # other runs start sooner without it

        check_replay_size(place, record)

    if stored:
        _check_resume(RunStore(place.store, str(place.run)), stored, config, spec)
    if config.start.archive and not stored:
        starting_archive(place.store, record)
    start = starting_weights(place.store, record) if config.starts_from_weights and not stored else None
    supervisor.pause(0)  # the last moment at which a signal leaves nothing recorded
    while not place.run:  # on S3, another command may take the name first
        objects = RunStore(place.store, _free_name(place.store, _namesake(config, target)))
        if _create(objects, record, start, supervisor) is record:
            return objects, record
    objects = RunStore(place.store, place.run)
    if stored:
        write_record(objects, record)
        return objects, record
    record = _create(objects, record, start, supervisor)
    if not unless_recorded and differences(record.config.table(), config.table()):
        raise BadInput(
            f"Another command has just recorded the run {objects.run!r} with other settings. "
            "Repeat this one to change them, or pick another --run."
        )
    return objects, record


def collector_count(config: Config) -> int:
    if config.offline or config.external:
        return 0
    return config.collector.count or min(max(usable_cores() - 1, 1), useful_collectors(config))


def useful_collectors(config: Config) -> int:
    """More than this would only wait for credit."""
    return max((config.run_ahead + 1) * config.batch_size // config.segment_size, 1)


def _create(
    objects: RunStore, record: Record, start: tuple[Bundle, dict[str, bytes]] | None, supervisor: Supervisor
) -> Record:
    """Returns the record that counts, which is another's if that came first. Its id names the Redis keys."""
    with creation_lock(objects, supervisor.pause):
        if existing := read_record(objects):
            return existing
        objects.remove(objects.bundles("start"))  # of a command that was killed before its record
        if start:
            objects.write(*start)
        write_record(objects, record)
    return record


def _check_resume(objects: RunStore, stored: Record, config: Config, spec: EnvSpec) -> None:
    require_same_spaces(stored, spec)
    changes = differences(stored.config.table(), config.table())
    # Before the first checkpoint they may change: the learner may have refused the replay's size.
    built_in = [
        k for k in changes if config.replay and of_any_policy(k) in ("algo.replay_steps", "algo.clip_rewards")
    ]
    if built_in and newest_state(objects):
        listed = indented([f"{key}: {changes[key]}" for key in built_in])
        raise BadInput(
            f"These cannot change once a run has a replay:{listed}\nUndo them, or pick another --run."
        )
    if changes:
        log.info(
            "Settings changed for this run:%s", indented([f"{key}: {text}" for key, text in changes.items()])
        )


def _namesake(config: Config, target: str) -> str:
    return Path(target.strip()).stem if config.external else config.env.target


def _free_name(store: Store, target: str) -> str:
    source, _, name = target.rpartition(":")
    if source.endswith(".py"):
        name = Path(source).stem
    elif name in ("env", "parallel_env", "raw_env"):  # as all of PettingZoo's are called
        name = re.sub(r"_v\d+$", "", source.rpartition(".")[2])
    name = name.rpartition("/")[2]
    stem = re.sub(r"[^a-z0-9]+", "-", re.sub(r"-v\d+$", "", name).lower())[:40].strip("-") or "run"
    taken = set(store.folders())
    for candidate in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))):
        if candidate not in taken and _reserve(store, candidate):
            break
    return candidate


def _reserve(store: Store, name: str) -> bool:
    """On a directory, two commands that start together get different names."""
    try:
        if store.path:
            (store.path / name).mkdir(parents=True)
    except FileExistsError:
        return False
    return True
