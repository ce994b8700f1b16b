"""The settings that a command gives a run: a new one, or one that it resumes or changes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mqrl.config.decays import chosen_lengths, stretched
from mqrl.config.origins import Origins
from mqrl.config.relocation import move_to_command
from mqrl.config.settings import Config
from mqrl.config.tables import merge, nest
from mqrl.run.configure import Given, build_config, default_table, read_given
from mqrl.run.record import Record


@dataclass(frozen=True)
class Revised:
    config: Config
    origins: Origins
    stored: Record | None  # with its files where this command finds them
    given: Given


def revise(
    target: str | None,
    overrides: Mapping[str, Any],
    stored: Record | None,
    *,
    training: bool = True,
    finished: bool = False,
) -> Revised:
    """With no `target`, the stored run's own is meant. `training` is False for `mqrl init`."""
    given = read_given(target, overrides)
    if stored is None:
        config = build_config(given)
        return Revised(
            config, Origins(defaults=default_table(config)).after(given.file, given.typed), None, given
        )
    if move := move_to_command(stored.config.table(), given.table, given.folders):
        stored = stored.moved(move)
    before, kept = Origins.from_json(stored.origins), stored.config.table()
    if not stored.origins:  # an older record, whose defaults of the day are not known
        before = Origins(
            typed=frozenset(chosen_lengths(stored.config)), defaults=default_table(stored.config)
        )
    if given.file is not None:
        kept = before.reverted(kept, given.file)
    if (training or finished) and (target is not None or "stop" in given.table):
        kept["stop"] = {}
    config, origins = build_config(given, stored.config, kept), before.after(given.file, given.typed)
    if longer := stretched(config, origins):
        config = build_config(replace(given, table=merge(given.table, nest(longer))), stored.config, kept)
    return Revised(config, origins, stored, given)
