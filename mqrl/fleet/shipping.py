"""Decides whether a command ships the project's code, and prepares the archive and its entry in the record.

The probe plays the unpacked archive and not the project. So a file that was left out is missed at once, and
not on the first host that lacks it.
"""

import logging
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mqrl.config.imports import read_source, source_hash
from mqrl.config.objects import label_of, names_in
from mqrl.config.paths import Move, entry_files, expand_home, imports_anything
from mqrl.config.settings import Config
from mqrl.config.shipped import Shipped
from mqrl.errors import BadInput, indented
from mqrl.fleet.packing import Project
from mqrl.run.configure import read_given
from mqrl.run.record import Record
from mqrl.run.stored.code import has_project, unpack, with_shipped_code
from mqrl.store import Store
from mqrl.store.layout import RunStore, sha256

log = logging.getLogger(__name__)

_INSTALLED = re.compile(r"/(?:site|dist)-packages/(\w+)")


@dataclass(frozen=True)
class Archive:
    """A packed project that is not yet in the store."""

    shipped: Shipped
    data: bytes


def folder_to_ship(
    ship: str | None,
    objects: RunStore | None,
    stored: Record | None,
    target: str | None,
    overrides: Mapping[str, Any],
    *,
    takes_edits: bool,
) -> tuple[Path | None, Record | None]:
    """Returns the folder that a command ships, if any, and the stored record with the files that it means.

    Without `--ship`, only the very folder that was named before is shipped again. A guess at where a project
    has moved could put a home folder in the store. A command that ships nothing means the shipped code.
    """
    if ship is not None and ship.strip().lower() == "none":
        return None, stored and replace(stored, shipped=None)
    if ship is not None:
        if not (ship.strip() and os.path.isdir(folder := expand_home(ship))):  # noqa: PTH112
            raise BadInput(f"There is no folder {ship!r:.200} to ship. Name the project's, as in: --ship .")
        return folder.resolve(), stored and _found_in(folder.resolve(), stored)
    if not (objects and stored and (shipped := stored.shipped)):
        return None, stored
    names_code, is_here = imports_anything(read_given(target, overrides).table), has_project(stored)
    if is_here and shipped.root == shipped.named and (takes_edits or names_code):
        return Path(shipped.root), stored
    kept = with_shipped_code(objects, stored)
    if names_code or (takes_edits and is_here and _is_edited(stored)):
        raise BadInput(
            f"The run {objects.run!r} runs the code that was shipped from {shipped.named}, and this command "
            "has other files. Give --ship DIR to replace that code with them. To keep it, give no TARGET, "
            "and start outside the project."
        )
    return None, kept


def pack(folder: Path, config: Config, store: Store, stored: Record | None, *, named: bool) -> Archive:
    """Packs a folder, lists it, and unpacks it for the probe. `named` says that --ship was given."""
    if held := next(names_in(config.table()), None):
        raise BadInput(
            f"Only files can be shipped, and {label_of(held)} is a Python object that only this process has. "
            'Define it in a file of the folder, and name that, as in "my_env.py:make".'
        )
    project, before = Project(folder, store.path), stored and stored.shipped
    data, number = project.archive(), stored.revision + 1 if stored else 1
    shipped = Shipped(number, sha256(data), str(folder), str(folder), ".", [], {})
    if before and before.sha256 == shipped.sha256:
        shipped = replace(shipped, number=before.number, packages=before.packages)
    if named or shipped.number == number:
        log.info("%s", project.summary())
    if not shipped.folder.is_dir():
        unpack(shipped, data)
    for file in entry_files(config.table()):
        if file.is_file() and not _is_shipped(shipped, file):
            why = "is left out" if file.is_relative_to(folder) else f"is outside {folder}"
            raise BadInput(f"The run needs {file}, which {why}. Ship a folder that has it.")

    def shipped_among(paths: Iterable[str | Path]) -> list[str]:
        folders = ((folder / path).resolve() for path in paths)
        return list(dict.fromkeys(os.path.relpath(f, folder) for f in folders if _is_shipped(shipped, f)))

    earlier, paths = ([before.cwd], before.paths) if before and before.root == str(folder) else ([], [])
    cwd = shipped_among([*([Path.cwd()] if named else []), *earlier, folder])[0]
    paths = shipped_among([*paths, *(Path(path).absolute() for path in sys.path), folder])
    return Archive(replace(shipped, cwd=cwd, paths=paths), data)


def as_shipped(record: Record, imported: list[str] | None) -> Record:
    """Completes the record of a new archive from the files that the probe has `imported`, if it has run.

    The hashes become those of the archive's files, since the project may have been edited meanwhile.
    """
    shipped, code = record.shipped, []
    assert shipped
    for file in record.code or ():
        data = read_source(shipped.unpacked(file.path))
        code.append(file if data is None else replace(file, sha256=source_hash(data)))
    if imported is not None:
        shipped = replace(shipped, packages=_packages(imported))
        found = {os.path.realpath(file) for file in imported if not _INSTALLED.search(file)}
        if outside := [file.path for file in record.task_code if file.path in found]:
            log.warning(
                "The environment imports files from outside the shipped code. Each host needs its own:%s",
                indented(outside),
            )
    return replace(record, code=tuple(code), shipped=shipped)


def _is_shipped(shipped: Shipped, path: Path) -> bool:
    unpacked = Path(shipped.unpacked(str(path)))
    return unpacked != path and unpacked.exists()


def _found_in(folder: Path, stored: Record) -> Record:
    """Returns the record with its files in `folder`, if that is the shipped project in another place."""
    if not stored.shipped or Path(stored.shipped.root).is_relative_to(folder):
        return stored
    moved = stored.moved(Move(Path(stored.shipped.root), folder))
    return moved if has_project(moved) else stored


def _is_edited(stored: Record) -> bool:
    """Whether this host has one of the record's files in another version than the archive has."""
    shipped, own = stored.shipped, ((file, read_source(file.path)) for file in stored.code or ())
    assert shipped
    return any(
        data is not None and source_hash(data) != file.sha256 and _is_shipped(shipped, Path(file.path))
        for file, data in own
    )


def _packages(imported: Iterable[str]) -> dict[str, str]:
    """Returns NAME==VERSION for each installed module among these files."""
    from importlib import metadata  # only shipping needs it

    modules = {found[1] for file in imported if (found := _INSTALLED.search(file))}
    return {
        module: " ".join(f"{name}=={metadata.version(name)}" for name in dict.fromkeys(names))
        for module, names in sorted(metadata.packages_distributions().items())
        if module in modules and all(names)
    }
