"""Where a run's settings came from, so that a line deleted from its config file takes effect."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mqrl.config.tables import Table

Key = tuple[str, ...]  # not dotted, since a key of `env.kwargs` may hold a dot


@dataclass(frozen=True)
class Origins:
    from_file: frozenset[Key] = frozenset()  # the keys whose present value a config file gave
    typed: frozenset[Key] = frozenset()  # those whose present value an option or `--set` gave
    defaults: Table = field(default_factory=dict)  # the defaults and the preset, as the run was created

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Origins":
        from_file, typed = (frozenset(map(tuple, data.get(name, ()))) for name in ("from_file", "typed"))
        return cls(from_file, typed, data.get("defaults", {}))

    def to_json(self) -> dict[str, Any]:
        return {"from_file": sorted(self.from_file), "typed": sorted(self.typed), "defaults": self.defaults}

    def after(self, file: Table | None, typed: Table) -> "Origins":
        """The origins once a command has given these settings. `file` is None if it read none."""
        typed_now = set(_keys(typed))
        from_file = _without(self.from_file if file is None else frozenset(_keys(file)), typed_now)
        return Origins(from_file, _without(self.typed, {*from_file, *typed_now}) | typed_now, self.defaults)

    def gave(self, key: Key) -> bool:
        """Whether the user wrote that key, as opposed to mqrl filling it in."""
        return key in self.from_file or key in self.typed

    def reverted(self, stored: Table, file: Table) -> Table:
        """The stored settings, with each key that the file gave before and now lacks back at its default."""
        table = copy.deepcopy(stored)
        for key in sorted(self.from_file):
            if _at(file, key) is _ABSENT:
                *parents, last = unit = self._unit(key, file)
                if isinstance(owner := _at(table, tuple(parents)), dict):
                    owner.pop(last, None)
                    if (default := _at(self.defaults, unit)) is not _ABSENT:
                        owner[last] = copy.deepcopy(default)
        return table

    def _unit(self, key: Key, file: Table) -> Key:
        """What goes with a deleted key: all of a schedule, a policy or a table that the file has dropped."""
        if key[-1] == "kind" and "algo" in key[:-2]:
            return key[:-1]
        for parent in (key[:depth] for depth in range(2, len(key))):
            if _at(file, parent) is _ABSENT and not any(
                typed[: len(parent)] == parent for typed in self.typed
            ):
                return parent
        return key


_ABSENT = object()


def _at(table: Any, key: Key) -> Any:
    for name in key:
        table = table.get(name, _ABSENT) if isinstance(table, dict) else _ABSENT
    return table


def _keys(table: Table, parents: Key = ()) -> Iterator[Key]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _keys(value, (*parents, name))
        else:
            yield (*parents, name)


def _without(keys: frozenset[Key], newer: set[Key]) -> frozenset[Key]:
    """A newer key replaces an equal one, and also one that lies inside or around it."""
    return frozenset(key for key in keys if not any(key[: len(n)] == n[: len(key)] for n in newer))
