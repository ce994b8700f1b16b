"""The paths in a config: making them absolute, and finding their files after a project has moved.

A role may start in any folder, so a record holds absolute paths, and the path of the store that it was
written to. A project that is copied or moved takes its store along, so its files are looked for at the same
place relative to the store. Failing that they are where they were, or else in the current folder.
"""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mqrl.config.tables import Table
from mqrl.errors import BadInput

Pair = tuple[Path, Path]  # a folder as it was recorded, and where that folder may be now


def importable(table: Table) -> list[tuple[Any, Any]]:
    """Returns the (container, key) of each value in a config's table that may be an import path."""
    env = table.get("env", {})
    candidates: list[tuple[Any, Any]] = [(env, "target"), (table.get("algo", {}), "name")]
    networks = (owner.get("network") for owner in _with_policies(table))
    candidates += [(network, "encoder") for network in networks if isinstance(network, dict)]
    if isinstance(env.get("wrappers"), list):
        wrappers = env["wrappers"] = [{"name": w} if isinstance(w, str) else w for w in env["wrappers"]]
        candidates += [(wrapper, "name") for wrapper in wrappers if isinstance(wrapper, dict)]
    if isinstance(start := table.get("start"), dict) and kind_of_demos(start.get("demos")) == "controller":
        candidates.append((start, "demos"))
    return [(owner, key) for owner, key in candidates if isinstance(owner.get(key), str)]


def kind_of_demos(source: object) -> str | None:
    """Returns what a value of `start.demos` names: "minari", "npz" or "controller"; or None if nothing."""
    text = source.strip().lower() if isinstance(source, str) else ""
    if text.endswith(".npz"):
        return "npz"
    return "minari" if text.startswith("minari:") else "controller" if ":" in text else None


def _with_policies(table: Table) -> list[Table]:
    """Returns the table itself, and the table of each of its policies."""
    policies = table["policies"].values() if isinstance(table.get("policies"), dict) else ()
    return [table, *(own for own in policies if isinstance(own, dict))]


def imports_anything(table: Table) -> bool:
    return any(":" in owner[key] for owner, key in importable(table))


def file_of(import_path: str) -> str | None:
    """Returns the file in `path/to/file.py:name`, or None for any other kind of name."""
    source = import_path.rpartition(":")[0]
    return source if source.endswith(".py") else None


def without_folder(import_path: str) -> str:
    """Shortens `path/to/file.py:name` to `file.py:name`, which stays the same when a project is moved."""
    file = file_of(import_path)
    return Path(file).name + import_path.removeprefix(file) if file else import_path


def entry_files(table: Table) -> list[Path]:
    """Returns the files that import paths name, and each file in `import_dirs` that a named module may be."""
    files = []
    for source in (owner[key].rpartition(":")[0] for owner, key in importable(table)):
        if source.endswith(".py"):
            files.append(Path(source))
        elif source:
            candidates = [Path(folder, *source.split(".")) for folder in table.get("import_dirs", [])]
            files += [
                file
                for candidate in candidates
                for file in (Path(f"{candidate}.py"), candidate / "__init__.py")
            ]
    return files


def expand_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # `~name` with no such user is an ordinary name, as it is in a shell
        return Path(path)


def find_file(candidates: Sequence[Path]) -> Path:
    """Returns the first of `candidates` that exists, or raises an error that lists them."""
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    looked = " and ".join(dict.fromkeys(str(candidate.absolute()) for candidate in candidates))
    raise BadInput(f"There is no file {candidates[0].name!r}. Looked for {looked}.")


def anchor(path: str, folders: Sequence[Path]) -> str:
    """Makes a file's import path absolute, so that it works from any folder. Other names pass through."""
    source, _, name = path.rpartition(":")
    if not source.endswith(".py"):
        if path.endswith(".py"):
            raise BadInput(f"{path!r} names a file but nothing in it. Write {path}:NAME.")
        return path
    return f"{find_file([folder / expand_home(source) for folder in folders])}:{name}"


def anchor_paths(table: Table, folders: list[Path]) -> None:
    """Makes a table's paths absolute: files from `folders`, and stores from the current folder."""
    for owner, key in importable(table):
        owner[key] = owner[key] if key == "demos" else anchor(owner[key].strip(), folders)
    if isinstance(start := table.get("start"), dict) and kind_of_demos(start.get("demos")):
        start["demos"] = _anchor_demos(start["demos"].strip(), folders)
    for start in (owner.get("start") for owner in _with_policies(table)):
        if isinstance(start, dict) and isinstance(store := start.get("store"), str) and "://" not in store:
            start["store"] = str(Path.cwd() / expand_home(store))


def _anchor_demos(source: str, folders: Sequence[Path]) -> str:
    """Makes the file of `start.demos` absolute. It need not exist, as a resumed run has its own copy."""
    if not (file := source if kind_of_demos(source) == "npz" else file_of(source)):
        return source
    candidates = [folder / expand_home(file) for folder in folders]
    return f"{next(filter(os.path.isfile, candidates), candidates[0]).resolve()}{source.removeprefix(file)}"


def note_import_dirs(table: Table, folders: list[Path]) -> None:
    """Adds `folders` to `import_dirs` if anything is imported. Other runs record nothing of this machine."""
    if imports_anything(table):
        known = [str(folders[0] / expand_home(folder)) for folder in table.get("import_dirs", [])]
        table["import_dirs"] = list(dict.fromkeys([*known, *map(str, folders)]))


@dataclass(frozen=True)
class Move:
    """The fact that the folder `old` is now at `new`."""

    old: Path
    new: Path

    def of_path(self, path: str) -> str:
        """Returns where a path is now. One outside the folder stays, unless its file has come along."""
        moved = _beside(Path(path), self.old, self.new)
        return str(moved) if Path(path).is_relative_to(self.old) or os.path.exists(moved) else path  # noqa: PTH110

    def of_folder(self, folder: Path) -> "Move":
        """Returns the move of another folder that has kept its place beside this one."""
        return Move(folder, _beside(folder, self.old, self.new))


def with_paths(table: Table, of_path: Callable[[str], str]) -> Table:
    """Returns a copy of a config's table, with the paths of its code translated."""
    table = copy.deepcopy(table)
    for owner, key in importable(table):
        if file := file_of(owner[key]):
            owner[key] = of_path(file) + owner[key].removeprefix(file)
    table["import_dirs"] = list(dict.fromkeys(map(of_path, table["import_dirs"])))
    return table


def store_location(path: Path) -> Path:
    """Resolves a store's path but for its last name, since `runs` is often a link to a larger disk."""
    return path.parent.resolve() / path.name


def move_with_store(
    table: Table, code: Iterable[str], recorded_store: str | None, store: Path | None
) -> Move | None:
    """Returns how a stored config's files and its `code` have moved with the store, if they have."""
    files, folders = entry_files(table), [Path(folder) for folder in reversed(table["import_dirs"])]
    if store:
        store = store_location(store)
        # An older record does not name its store, which most likely lay in one of its import folders.
        earlier = [Path(recorded_store)] if recorded_store else [folder / store.name for folder in folders]
        pairs = [(old, store) for old in earlier]
        if store not in earlier and (move := _first_move([*files, *map(Path, code)], pairs)):
            return move
    if any(map(os.path.exists, files)):
        return None
    return _first_move(files, [(folder, Path.cwd()) for folder in folders])


def move_to_command(table: Table, given: Table, folders: list[Path]) -> Move | None:
    """Returns how a stored config's files have moved, going by a command that names them in `folders`."""
    named = [Path(file) for owner, key in importable(given) if (file := file_of(owner[key]))]
    files, recorded = entry_files(table), [Path(folder) for folder in reversed(table["import_dirs"])]
    pairs = [(old, new) for old in recorded for new in folders]
    if named:
        if not (elsewhere := [file for file in named if file not in files]):
            return None
        for old, new in ((old, new) for old in files for new in elsewhere if old.name == new.name):
            fitting = [pair for pair in pairs if _beside(old, *pair) == new]
            return _first_move([old], [*fitting, (old.parent, new.parent)])
        return None
    names_a_module = any(":" in owner[key] for owner, key in importable(given))
    return _first_move(files, pairs) if names_a_module and not set(folders) & set(recorded) else None


def _first_move(files: list[Path], pairs: Iterable[Pair]) -> Move | None:
    """Returns the first of the possible moves under which one of `files` exists."""
    for old, new in pairs:
        for file in files:
            if (moved := _beside(file, old, new)) != file and os.path.exists(moved):  # noqa: PTH110
                root = Path(os.path.commonpath([old, file]))
                return Move(root, _beside(root, old, new))
    return None


def _beside(path: Path, old: Path, new: Path) -> Path:
    """Returns the path that lies relative to `new` as `path` does to `old`."""
    return Path(os.path.normpath(new / os.path.relpath(path, old)))
