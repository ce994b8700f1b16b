"""The paths in a config's table. A role may start in any folder, so they are stored absolute."""

from pathlib import Path
from typing import Any

from mqrl.config.imports import anchor, expand_home
from mqrl.config.tables import Table


def anchor_paths(table: Table, folders: list[Path]) -> None:
    """A file is looked for in `folders`, and a store lies in the current one."""
    for owner, key in importable(table):
        owner[key] = anchor(owner[key].strip(), folders)
    for start in (owner.get("start") for owner in _with_policies(table)):
        if isinstance(start, dict) and isinstance(store := start.get("store"), str) and "://" not in store:
            start["store"] = str(Path.cwd() / expand_home(store))


def note_import_dirs(table: Table, folders: list[Path]) -> None:
    """Only where something is imported, so that other runs record nothing of this machine."""
    if imports_anything(table):
        known = [str(folders[0] / expand_home(folder)) for folder in table.get("import_dirs", [])]
        table["import_dirs"] = list(dict.fromkeys([*known, *map(str, folders)]))


def imports_anything(table: Table) -> bool:
    return any(":" in owner[key] for owner, key in importable(table))


def file_of(import_path: str) -> str | None:
    """The file in `path/to/file.py:name`, or None for any other kind of name."""
    source = import_path.rpartition(":")[0]
    return source if source.endswith(".py") else None


def without_folder(import_path: str) -> str:
    """`path/to/file.py:name` as `file.py:name`, which stays the same when a project is moved."""
    file = file_of(import_path)
    return Path(file).name + import_path.removeprefix(file) if file else import_path


def entry_files(table: Table) -> list[Path]:
    """The files that import paths name, and each place in `import_dirs` where a named module could be."""
    files = []
    for source in (owner[key].rpartition(":")[0] for owner, key in importable(table)):
        if source.endswith(".py"):
            files.append(Path(source))
        elif source:
            places = [Path(folder, *source.split(".")) for folder in table.get("import_dirs", [])]
            files += [file for place in places for file in (Path(f"{place}.py"), place / "__init__.py")]
    return files


def importable(table: Table) -> list[tuple[Any, Any]]:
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
