"""Works out the settings that a command gives a run: a new one, or one that it resumes or changes."""

import copy
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mqrl.config.paths import move_to_command
from mqrl.config.schedule import Schedule, default_decays
from mqrl.config.settings import Config
from mqrl.config.tables import Table, merge, nest
from mqrl.errors import BadInput
from mqrl.run.configure import NAME, Given, build_config, default_table, read_given
from mqrl.run.record import Record
from mqrl.run.stored.start import with_inherited_settings
from mqrl.store import Store

log = logging.getLogger(__name__)

Key = tuple[str, ...]  # not dotted, since a key of `env.kwargs` may hold a dot

_ABSENT = object()


@dataclass(frozen=True)
class Origins:
    """Where a run's settings came from, so that a line deleted from its config file takes effect."""

    from_file: frozenset[Key] = frozenset()  # the keys whose present value a config file gave
    typed: frozenset[Key] = frozenset()  # those whose present value an option or `--set` gave
    defaults: Table = field(default_factory=dict)  # the defaults and the preset, as the run was created
    chosen: dict[str, str] = field(default_factory=dict)  # by dotted key, why mqrl chose its first value

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Origins":
        from_file, typed = (frozenset(map(tuple, data.get(name, ()))) for name in ("from_file", "typed"))
        return cls(from_file, typed, data.get("defaults", {}), data.get("chosen", {}))

    def to_json(self) -> dict[str, Any]:
        keys = {"from_file": sorted(self.from_file), "typed": sorted(self.typed)}
        return {**keys, "defaults": self.defaults, "chosen": self.chosen}

    def after(self, file: Table | None, typed: Table) -> "Origins":
        """Returns the origins once a command has given these settings. `file` is None if it read none."""
        typed_now = set(_keys(typed))
        from_file = _without(self.from_file if file is None else frozenset(_keys(file)), typed_now)
        return replace(
            self, from_file=from_file, typed=_without(self.typed, {*from_file, *typed_now}) | typed_now
        )

    def gave(self, key: Key) -> bool:
        """Whether the user wrote that key, as opposed to mqrl filling it in."""
        return key in self.from_file or key in self.typed

    def reverted(self, stored: Table, file: Table, decays: Collection[str]) -> Table:
        """Returns the stored settings, with each key that the file has since lost back at its default.

        `decays` names the algorithm's default decays, whose `end` a whole schedule in the file does not take.
        """
        written = set(_keys(file))
        whole = [name for name in decays if {("algo", name, "kind"), ("algo", name, "start")} <= written]
        table = copy.deepcopy(stored)
        for key in sorted(self.from_file):
            if _at(file, key) is _ABSENT:
                *parents, last = unit = self._unit(key, file)
                if isinstance(owner := _at(table, tuple(parents)), dict):
                    owner.pop(last, None)
                    default = _at(self.defaults, unit)
                    if default is not _ABSENT and unit not in [("algo", name, "end") for name in whole]:
                        owner[last] = copy.deepcopy(default)
        return table

    def _unit(self, key: Key, file: Table) -> Key:
        """Returns what goes with a deleted key: any whole schedule, policy or table that is gone."""
        if key[-1] == "kind" and "algo" in key[:-2]:
            return key[:-1]
        for parent in (key[:depth] for depth in range(2, len(key))):
            if _at(file, parent) is _ABSENT and not any(
                typed[: len(parent)] == parent for typed in self.typed
            ):
                return parent
        return key


@dataclass(frozen=True)
class Revised:
    """The settings that a command leads to, and what they were made from."""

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
    store: Store | None = None,
) -> Revised:
    """Lays a command's settings over those of the stored run, or over the defaults for a new one.

    With no `target`, the stored run's own is meant. `training` is False for `mqrl init`. In `store`, a new
    run finds the run that it starts from.
    """
    given = read_given(target, overrides)
    if stored is None:
        return new_run(with_inherited_settings(store, given) if store else given)
    if move := move_to_command(stored.config.table(), given.table, given.folders):
        stored = stored.moved(move)
    before, kept = Origins.from_json(stored.origins), stored.config.table()
    if not stored.origins:  # an older record, whose defaults of the day are not known
        before = Origins(
            typed=frozenset(chosen_lengths(stored.config)), defaults=default_table(stored.config)
        )
    if given.file is not None:
        kept = before.reverted(kept, given.file, default_decays(type(stored.config.algo)))
    if (training or finished) and (target is not None or "stop" in given.table):
        kept["stop"] = {}
    config, origins = build_config(given, stored.config, kept), before.after(given.file, given.typed)
    if longer := stretched(config, origins):
        config = build_config(replace(given, table=merge(given.table, nest(longer))), stored.config, kept)
    return Revised(config, origins, stored, given)


def revise_only(overrides: Mapping[str, Any], stored: Record) -> Revised:
    """Lays some settings over those of a stored run. No other changes, but the length of a decay to 0."""
    revised = revise(None, overrides, stored, training=False)
    assert revised.stored
    before, given = revised.stored.config, revised.given
    config = build_config(given, before, before.table())
    zeros = {f"{key}.steps" for key in zero_points(config)} if "stop" in given.table else set()
    if longer := {key: steps for key, steps in stretched(config, revised.origins).items() if key in zeros}:
        config = build_config(replace(given, table=merge(given.table, nest(longer))), before, before.table())
    return replace(revised, config=config)


def new_run(given: Given) -> Revised:
    """Returns a new run's settings. Its origins note each choice of mqrl's that has taken effect."""
    config = build_config(given)
    usual, defaults = default_table(config), default_table(config, given)

    def took_effect(key: Key) -> bool:
        # A policy's setting is compared with the run's, which its last two names spell.
        return _at(given.table, key) is _ABSENT and _at(usual, key[-2:]) != _at(defaults, key)

    chosen = {
        key: own.why
        for key, own in given.choices.items()
        if key == NAME or took_effect(tuple(key.split(".")))
    }
    return Revised(
        config, Origins(defaults=defaults, chosen=chosen).after(given.file, given.typed), None, given
    )


def implied_lengths(revised: Revised) -> list[str]:
    """Returns the settings of a new run's `[algo]` whose decays would be as long if they named no length."""
    config = revised.config
    return [
        name
        for name, default in default_decays(type(config.algo)).items()
        if not revised.stored
        and (schedule := getattr(config.algo, name)).end
        and schedule.steps == (config.stop.steps or default.steps)
        and not revised.origins.gave(("algo", name, "steps"))
    ]


def check_rates(config: Config, steps: int) -> None:
    """Refuses to go on from `steps` with a learning rate decayed to 0, and warns if one will get there."""
    for key, zero_at in zero_points(config).items():
        if (config.stop.steps or math.inf) <= max(zero_at, steps):
            continue
        fix = f"Give it a longer decay, an end above 0, or a plain number, as in --set {key}=1e-4."
        if steps >= zero_at:
            raise BadInput(
                f"{key} has been 0 since {zero_at:,} steps, and the run is at {steps:,}, so it would learn "
                f"nothing. {fix}"
            )
        log.warning("%s falls to 0 at %s steps, and the run has no limit there. %s", key, f"{zero_at:,}", fix)


def _at(table: Any, key: Key) -> Any:
    """Returns the value at a key of nested tables, or `_ABSENT`."""
    for name in key:
        table = table.get(name, _ABSENT) if isinstance(table, dict) else _ABSENT
    return table


def _keys(table: Table, parents: Key = ()) -> Iterator[Key]:
    """Yields the key of each value in nested tables."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _keys(value, (*parents, name))
        else:
            yield (*parents, name)


def _without(keys: frozenset[Key], newer: set[Key]) -> frozenset[Key]:
    """Returns `keys` without those that equal a newer key, or that lie inside or around one."""
    return frozenset(key for key in keys if not any(key[: len(n)] == n[: len(key)] for n in newer))


def zero_points(config: Config) -> dict[str, int]:
    """Returns, by setting, the step from which a learning rate that was above 0 stays at 0."""
    points = {}
    for key, rate in _rates(config):
        if rate.kind == "piecewise" and not rate.points[-1][1]:
            if above := [n for n, (_, value) in enumerate(rate.points) if value]:
                points[".".join(key)] = int(rate.points[above[-1] + 1][0])
        elif rate.steps and rate.start and not rate.end:
            points[".".join(key)] = rate.steps
    return points


def stretched(config: Config, origins: Origins) -> dict[str, int]:
    """Returns a new length for each decay that took its length from `--steps`, where that has grown.

    That is for a rate that falls to 0, and for a default decay. Any other stays as long as it was.
    """
    limit = config.stop.steps or 0
    wanted = [(key, rate, limit) for key, rate in _rates(config) if not rate.end]
    wanted += [(key, own, limit or default.steps or 0) for key, own, default in _default_falls(config)]
    return {
        ".".join((*key, "steps")): length
        for key, decay, length in wanted
        if decay.steps and decay.steps < length and not origins.gave((*key, "steps"))
    }


def chosen_lengths(config: Config) -> set[Key]:
    """Returns the keys of the decays whose length is to count as the user's choice.

    It is for an older record, which does not say who gave what, and which had no default that fell.
    """
    keys = [key for key, rate in _rates(config) if rate.steps not in (None, config.stop.steps)]
    return {(*key, "steps") for key in (*keys, *(key for key, _, _ in _default_falls(config)))}


def _default_falls(config: Config) -> Iterator[tuple[Key, Schedule, Schedule]]:
    """Yields each schedule that falls to its default's end in the same way: its key, itself and that."""
    for name, default in default_decays(type(config.algo)).items():
        own = getattr(config.algo, name)
        if (own.kind, own.end) == (default.kind, default.end) and own.end < own.start:
            yield ("algo", name), own, default


def _rates(config: Config) -> Iterator[tuple[Key, Schedule]]:
    """Yields each learning rate that has a schedule, with its key.

    It reads the config's table, since a stored config does not import a user's own algorithm.
    """
    table = config.table()
    tables: dict[Key, Table] = {("algo",): table["algo"]}
    tables |= {("policies", name, "algo"): own["algo"] for name, own in table["policies"].items()}
    for parents, algo in tables.items():
        for name, value in algo.items():
            if name in ("lr", "critic_lr") and isinstance(value, dict):
                yield (*parents, name), Schedule.model_validate(value)
