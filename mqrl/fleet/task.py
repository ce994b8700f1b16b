"""A task's identity: the environment's settings, and the user's own files that it imports."""

import contextlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mqrl.config.imports import entry_files, file_of, importable, without_folder
from mqrl.config.settings import Config
from mqrl.config.sources import SourceFile, read_source, source_hash
from mqrl.config.tables import differences
from mqrl.run.record import Record

_PACKAGE = Path(__file__).parents[1]
_NOT_THE_USERS = {"site-packages", "dist-packages", "sitecustomize.py", "usercustomize.py"}


def imports_code(config: Config) -> bool:
    """Whether the environment or one of its wrappers is named by an import path."""
    return any(":" in name for name in (config.env.target, *(w.name for w in config.env.wrappers)))


def environment_code(config: Config, imported: Iterable[str]) -> list[SourceFile]:
    """The user's own among the files that the probe imported: no library, and no part of Python or mqrl."""
    if not imports_code(config):
        return []
    libraries = (Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("platstdlib")), _PACKAGE)
    libraries_as_text = tuple(f"{folder}/" for path in libraries for folder in (path, path.resolve()))
    own = {
        Path(file).resolve()
        for file in imported
        if file.startswith("/")
        and not file.startswith(libraries_as_text)
        and _NOT_THE_USERS.isdisjoint(file.split("/"))
    }
    return _hashed(config, sorted(own), of_task=True)


def training_code(config: Config, known: Iterable[SourceFile]) -> list[SourceFile]:
    """The files of the user's algorithm and encoders. They are no part of the task."""
    table, paths = {**config.table(), "env": {}}, {file.path for file in known}
    return _hashed(config, [f for f in entry_files(table) if str(f) not in paths], of_task=False)


def edited_files(record: Record) -> list[SourceFile]:
    """The files of the task that this host lacks, or has in another version."""
    return [
        file
        for file in record.task_code
        if (data := read_source(file.path)) is None or source_hash(data) != file.sha256
    ]


def imports_another_copy(record: Record) -> bool:
    """Whether Python would now find one of the task's modules elsewhere, as after a change of PYTHONPATH."""
    for file in record.task_code:
        with contextlib.suppress(ValueError):  # a module that this process has made by hand
            spec = importlib.util.find_spec(file.module.partition(".")[0]) if file.module else None
            places = (spec.submodule_search_locations or [spec.origin or "/"]) if spec else ["/"]
            if not any(Path(file.path).is_relative_to(Path(place).resolve()) for place in places):
                return True
    return False


def task_changes(before: Record, after: Record) -> list[str]:
    """Each difference between two tasks, in words. A record that has no hashes yet adopts the new ones."""
    changes = [f"{key}: {text}" for key, text in differences(_settings(before), _settings(after)).items()]
    if before.code is None or after.code is None:
        return changes
    old, new = ({(file.name, file.sha256) for file in record.task_code} for record in (before, after))
    edits = {name for name, _ in old - new} & {name for name, _ in new - old}
    changes += [f"{name} was edited" for name in sorted(edits)]
    # Which files an environment imports can vary by chance, so only one that no longer exists is a change.
    still = {name for name, _ in new}
    gone = [file.name for file in before.task_code if file.name not in still and not Path(file.path).exists()]
    return changes + [f"{name} is gone" for name in gone]


def _settings(record: Record) -> dict[str, Any]:
    env = record.config.env
    wrappers = [{**wrapper.model_dump(), "name": without_folder(wrapper.name)} for wrapper in env.wrappers]
    return {"env": {"target": without_folder(env.target), "kwargs": env.kwargs, "wrappers": wrappers}}


def _hashed(config: Config, files: Iterable[Path], *, of_task: bool) -> list[SourceFile]:
    named = {file for owner, key in importable(config.table()) if (file := file_of(owner[key]))}
    folders = (*config.import_dirs, *(Path(file).parent for file in named), *sys.path)
    roots = {Path(folder).resolve() for folder in folders if isinstance(folder, str | Path)}
    return [
        SourceFile(
            str(file), None if str(file) in named else _module(file, roots), source_hash(data), of_task
        )
        for file in files
        if (data := read_source(file)) is not None
    ]


def _module(file: Path, roots: set[Path]) -> str:
    """The name that a file is imported by: its path from the nearest import folder that is no package."""
    outside = [folder for folder in file.parents if not (folder / "__init__.py").exists()]
    root = next((folder for folder in outside if folder in roots), outside[0])
    if root not in roots and file.parent in roots:
        root = file.parent
    *packages, name = file.relative_to(root).parts
    return ".".join(packages if name == "__init__.py" else [*packages, name.partition(".")[0]])
