"""The paths in a config's table. A role may start in any folder, so they are stored absolute."""

from pathlib import Path
from typing import Any

from mqrl.config.imports import anchor, expand_home
from mqrl.config.tables import Table


def anchor_paths(table: Table, folders: list[Path]) -> None:
    """A file is looked for in `folders`, and a store lies in the current one."""
    for owner, key in _importable(table):
        owner[key] = anchor(owner[key].strip(), folders)
    for start in (owner.get("start") for owner in _with_policies(table)):
        if isinstance(start, dict) and isinstance(store := start.get("store"), str) and "://" not in store:
            start["store"] = str(Path.cwd() / expand_home(store))


def note_import_dirs(table: Table, folders: list[Path]) -> None:
    """Only where something is imported, so that other runs record nothing of this machine."""
    if any(":" in owner[key] for owner, key in _importable(table)):
        known = [str(folders[0] / expand_home(folder)) for folder in table.get("import_dirs", [])]
        table["import_dirs"] = list(dict.fromkeys([*known, *map(str, folders)]))


def _importable(table: Table) -> list[tuple[Any, Any]]:
    """(container, key) of each value that may be an import path."""
    env = table.get("env", {})
    places: list[tuple[Any, Any]] = [(env, "target"), (table.get("algo", {}), "name")]
    networks = (owner.get("network") for owner in _with_policies(table))
    places += [(network, "encoder") for network in networks if isinstance(network, dict)]
    if isinstance(env.get("wrappers"), list):
        wrappers = env["wrappers"] = [{"name": w} if isinstance(w, str) else w for w in env["wrappers"]]
        places += [(wrapper, "name") for wrapper in wrappers if isinstance(wrapper, dict)]
    return [(owner, key) for owner, key in places if isinstance(owner.get(key), str)]


def _with_policies(table: Table) -> list[Table]:
    policies = table["policies"].values() if isinstance(table.get("policies"), dict) else ()
    return [table, *(own for own in policies if isinstance(own, dict))]
