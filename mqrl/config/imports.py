"""Imports the user's code that `package.module:name` or `path/to/file.py:name` names.

A worker imports the user's files as the run recorded them, whatever has been edited since. The record has
only hashes. The bytes come from this host's disk, or from the worker's own supervisor, which read them from
that disk before the edit. For a run with shipped code, those files are the unpacked archive's.
"""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from mqrl.config.objects import held_object, is_object
from mqrl.config.paths import find_file
from mqrl.errors import BadInput, nearest

_importing = threading.RLock()  # an import swaps `sys.argv` and `sys.stdout`, which all threads share


def load_object(path: str, folders: Sequence[str] = ()) -> Any:
    """Returns the object that an import path names. `folders` are searched after the installed packages."""
    if is_object(path):
        return held_object(path)
    source, _, name = path.rpartition(":")
    found: Any = load_module(source, folders)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
            raise BadInput(f"{source} has no {name!r}. {nearest(part, public)}")
        found = getattr(found, part)
    return found


def load_module(source: str, folders: Sequence[str] = ()) -> ModuleType:
    """Imports a module by its name, or a `.py` file by its path."""
    with _importing, contextlib.redirect_stdout(sys.stderr):  # what a file prints must not spoil --json
        arguments, sys.argv = sys.argv, sys.argv[:1]  # it may parse them, and they are not for it
        try:
            return _import(source, folders)
        finally:
            sys.argv = arguments


def forget_files() -> None:
    """Has each `.py` file that was imported by its path read anew, as it may have been edited since."""
    for name in [name for name in sys.modules if name.startswith("mqrl_user_")]:
        del sys.modules[name]


def _import(source: str, folders: Sequence[str]) -> ModuleType:
    searched = list(dict.fromkeys([*folders, str(Path.cwd())]))
    sys.path.extend(folder for folder in searched if folder not in sys.path)
    if source.endswith(".py"):
        # Another host keeps its copy elsewhere; the folder that it starts in is the second place to look.
        return _load_file(source, [Path(source), Path.cwd() / Path(source).name])
    if not all(part.isidentifier() for part in source.split(".")):
        raise BadInput(f"{source!r} is neither a module's name nor a .py file.")
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # the module was found, and one of its own imports failed
        raise BadInput(
            f"There is no module {source!r}. Looked in {', '.join(searched)} and the installed packages."
        ) from None


def _load_file(source: str, candidates: Sequence[Path]) -> ModuleType:
    """Imports the first of `candidates` that exists, in the recorded version if that is pinned."""
    file = next((candidate for candidate in candidates if candidate.is_file()), candidates[0]).resolve()
    # A name of its own, so that a file called `random.py` neither hides nor is hidden by a real module.
    name = f"mqrl_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = pinned_loader(source, file, name)
        spec = importlib.util.spec_from_file_location(
            name, file if loader else find_file(candidates), loader=loader
        )
        assert spec is not None
        assert spec.loader is not None
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@dataclass(frozen=True)
class SourceFile:
    """One of the user's files, as a run's record holds it."""

    path: str
    module: str | None  # the name that it is imported by, or None if a setting names the file itself
    sha256: str
    of_task: bool = True  # False for the file of an algorithm or an encoder

    @property
    def name(self) -> str:
        """The end of its path, which is the same wherever the project lies."""
        depth = (self.module or "").count(".") + 1 + (Path(self.path).name == "__init__.py")
        return "/".join(Path(self.path).parts[-depth:])


def source_hash(data: bytes) -> str:
    """Hashes a file's bytes. Line ends do not count, since a Windows checkout holds the same code."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()


def read_source(path: str | Path) -> bytes | None:
    """Returns a file's bytes, or None if it cannot be read."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return None


def pin_sources(files: Sequence[SourceFile], held: Mapping[str, str], run: str, *, strict: bool) -> None:
    """Makes this process import `files` in their recorded versions.

    `held` has the supervisor's texts by their hash. If `strict`, an environment's file that is to be had only
    in another version is refused.
    """
    others = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    sys.meta_path[:] = [_Finder(files, held, run, strict=strict), *others] if files else others


def pinned_loader(recorded: str, found: Path, name: str) -> SourceFileLoader | None:
    """Returns a loader for the recorded version of the file that a setting calls `recorded`, or None.

    `found` is where this host has that file, if it has it at all.
    """
    for finder in sys.meta_path:
        if isinstance(finder, _Finder) and (file := finder.by_path.get(recorded)):
            return finder.loader(file, found, name)
    return None


class _Loader(SourceFileLoader):
    """Runs the given bytes, and ignores both the file on disk and its cached byte code."""

    def __init__(self, name: str, path: Path, data: bytes) -> None:
        super().__init__(name, str(path))
        self._data = data

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._data, self.path, "exec", dont_inherit=True)


class _Finder:
    """An import hook that serves the recorded versions of the user's files."""

    def __init__(
        self, files: Sequence[SourceFile], held: Mapping[str, str], run: str, *, strict: bool
    ) -> None:
        files = [file for file in files if file.path.endswith(".py")]
        self.by_path = {file.path: file for file in files}
        self._by_module = {file.module or Path(file.path).stem: file for file in files}
        held_modules = [file.module.split(".") for file in files if file.module and file.sha256 in held]
        self._packages = {".".join(parts[:n]) for parts in held_modules for n in range(1, len(parts))}
        self._held, self._run, self._strict = held, run, strict

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        file = self._by_module.get(name)
        if not (file or name in self._packages):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if not file:  # a folder with no `__init__.py`, which may have been deleted along with its files
            return spec or ModuleSpec(name, None, is_package=True)
        found = Path(spec.origin) if spec and spec.origin else None
        if file.module is None and not (found and str(found.resolve()) == file.path):
            return None  # a library that has the same name as the user's file
        if not (loader := self.loader(file, found or Path(file.path), name)):
            return None
        return importlib.util.spec_from_file_location(name, loader.path, loader=loader)

    def loader(self, file: SourceFile, found: Path, name: str) -> _Loader | None:
        """Returns a loader for the recorded version, or None if neither disk nor supervisor has it."""
        data = read_source(found)
        if data is not None and source_hash(data) == file.sha256:
            return _Loader(name, found, data)
        # A file at another path is no edit of this one, but another copy of the project.
        if file.sha256 in self._held and (data is None or found.resolve() == Path(file.path).resolve()):
            return _Loader(name, found, self._held[file.sha256].encode("latin-1"))
        if data is not None and self._strict and file.of_task:
            raise BadInput(
                f"{found} differs from the {file.name} that the run {self._run!r} trains on. Put the run's "
                "version of that file on this host. Or, to train on the changed code from now on, run "
                "`mqrl init` with this run's --run and --store where that code is."
            )
        return None
