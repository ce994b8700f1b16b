"""Finds what `package.module:name` or `path/to/file.py:name` names.

The paths in a config's table. A role may start in any folder, so they are stored absolute.
"""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from mqrl.config.sources import pinned_loader
from mqrl.config.tables import Table
from mqrl.errors import BadInput, nearest


def expand_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # `~name` with no such user is an ordinary name, as it is in a shell
        return Path(path)


def anchor(path: str, folders: Sequence[Path]) -> str:
    """Makes a file's import path absolute, so that it works from any folder. Other names pass through."""
    source, _, name = path.rpartition(":")
    if not source.endswith(".py"):
        if path.endswith(".py"):
            raise BadInput(f"{path!r} names a file but nothing in it. Write {path}:NAME.")
        return path
    return f"{_find_file([folder / expand_home(source) for folder in folders])}:{name}"


def load_object(path: str, folders: Sequence[str] = ()) -> Any:
    source, _, name = path.rpartition(":")
    found: Any = load_module(source, folders)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
            raise BadInput(f"{source} has no {name!r}. {nearest(part, public)}")
        found = getattr(found, part)
    return found


def load_module(source: str, folders: Sequence[str] = ()) -> ModuleType:
    with contextlib.redirect_stdout(sys.stderr):  # what a user's file prints must not spoil --json
        arguments, sys.argv = sys.argv, sys.argv[:1]  # it may parse them, and they are not for it
        try:
            return _import(source, folders)
        finally:
            sys.argv = arguments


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


def _find_file(candidates: Sequence[Path]) -> Path:
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    looked = " and ".join(dict.fromkeys(str(candidate.absolute()) for candidate in candidates))
    raise BadInput(f"There is no file {candidates[0].name!r}. Looked for {looked}.")


def _load_file(source: str, places: Sequence[Path]) -> ModuleType:
    file = next((place for place in places if place.is_file()), places[0]).resolve()
    # A name of its own, so that a file called `random.py` neither hides nor is hidden by a real module.
    name = f"mqrl_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = pinned_loader(source, file, name)
        spec = importlib.util.spec_from_file_location(
            name, file if loader else _find_file(places), loader=loader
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
