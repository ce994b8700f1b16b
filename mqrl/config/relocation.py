"""Finds a run's files after its project has been copied or moved.

A record holds absolute paths, and the path of the store that it was written to. A project takes its store
along, so the files are looked for at the same place relative to the store. Failing that they are where they
were, or else in the current folder.
"""

import copy
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mqrl.config.imports import entry_files, file_of, importable
from mqrl.config.tables import Table

Pair = tuple[Path, Path]  # a folder as it was recorded, and where that folder may be now


@dataclass(frozen=True)
class Move:
    """The folder `old` is now at `new`."""

    old: Path
    new: Path

    def of_path(self, path: str) -> str:
        """What lay outside the folder stays where it was, unless it has come along."""
        moved = _beside(Path(path), self.old, self.new)
        return str(moved) if Path(path).is_relative_to(self.old) or os.path.exists(moved) else path  # noqa: PTH110

    def of_config(self, table: Table) -> Table:
        table = copy.deepcopy(table)
        for owner, key in importable(table):
            if file := file_of(owner[key]):
                owner[key] = self.of_path(file) + owner[key].removeprefix(file)
        table["import_dirs"] = list(dict.fromkeys(map(self.of_path, table["import_dirs"])))
        return table


def store_location(path: Path) -> Path:
    """The last name is not resolved, since a project's `runs` is often a link to a larger disk."""
    return path.parent.resolve() / path.name


def move_with_store(
    table: Table, code: Iterable[str], recorded_store: str | None, store: Path | None
) -> Move | None:
    """Where a stored config's files and its `code` are now, or None if they are where they were."""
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
    """Where the files of a stored config are, for a command that names them and looks in `folders`."""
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
    for old, new in pairs:
        for file in files:
            if (moved := _beside(file, old, new)) != file and os.path.exists(moved):  # noqa: PTH110
                root = Path(os.path.commonpath([old, file]))
                return Move(root, _beside(root, old, new))
    return None


def _beside(path: Path, old: Path, new: Path) -> Path:
    """The path that lies relative to `new` as `path` does to `old`."""
    return Path(os.path.normpath(new / os.path.relpath(path, old)))
