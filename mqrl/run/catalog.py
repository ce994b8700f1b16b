"""Finds a store's runs. It imports neither NumPy nor pydantic, so that admin commands start quickly."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mqrl.errors import BadInput, Corrupt, nearest
from mqrl.store import Store, open_store
from mqrl.store.layout import RunStore

if TYPE_CHECKING:
    from mqrl.config.paths import Move

_NAME = re.compile(r"\w([\w .+=,-]{0,62}[\w+=-])?")


Edition = tuple[int, int]  # of a record: its revision, and the live changes made to that


class NoSuchRun(BadInput):
    """The store does not hold that run, or not yet."""


@dataclass(frozen=True)
class RawRecord:
    """A run's record as it is stored, before its tables are turned into settings and spaces."""

    id: str
    revision: int
    config: dict[str, Any]
    spaces: dict[str, Any]
    weights: int = 0
    task: str = ""
    code: list[dict[str, Any]] | None = None
    origins: dict[str, Any] = field(default_factory=dict)
    clock_from: int = 0
    host: str | None = None
    shipped: dict[str, Any] | None = None
    changes: int = 0

    @property
    def algo_name(self) -> str:
        return str(self.config["algo"]["name"])

    def moved(self, move: "Move") -> "RawRecord":
        """Returns the same record, with its files where they are now. A shipped folder moves as a whole."""
        if not self.shipped:
            return self.with_paths(move.of_path)
        move = move.of_folder(Path(self.shipped["root"]))
        return replace(self.with_paths(move.of_path), shipped=self.shipped | {"root": str(move.new)})

    def with_paths(self, of_path: Callable[[str], str]) -> "RawRecord":
        """Returns the same record, with the paths of its code translated."""
        from mqrl.config.paths import with_paths

        code = self.code and [{**file, "path": of_path(file["path"])} for file in self.code]
        return replace(self, config=with_paths(self.config, of_path), code=code)


def chosen_store(url: str | os.PathLike[str] | None) -> Store:
    """Opens the store that is given, or else MQRL_STORE, or else `./runs`."""
    return open_store((os.environ.get("MQRL_STORE") or "runs") if url is None else url)


def chosen_run(name: str | None) -> str | None:
    """Returns the name that is given, or else MQRL_RUN. None stands for the store's only run."""
    name = (os.environ.get("MQRL_RUN") or None) if name is None else name
    if not isinstance(name, str | None):
        raise BadInput(f"A run goes by its name, such as result.run, and not by a {type(name).__name__}.")
    return None if name is None else checked_name(name.strip())


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name) or len(name.encode()) > 200:
        raise BadInput(
            f"{name[:80]!r} cannot name a run. Use up to 64 letters, digits, spaces and . _ - + = , "
            "starting and ending with a letter or digit."
        )
    return name


def run_names(store: Store) -> list[str]:
    return [
        name for name in store.folders() if _NAME.fullmatch(name) and RunStore(store, name).bundles("config")
    ]


def plan_key(name: str) -> str:
    """Returns the key of the object that a sweep of that name begins with."""
    return f"{name}/sweep/plan.json"


def is_sweep(store: Store, name: str) -> bool:
    return plan_key(name) in store.keys(f"{name}/sweep/")


def find_run(store: Store, name: str | None) -> RunStore:
    """Returns the objects of the named run, or with no name those of the store's only run."""
    if name is not None and RunStore(store, checked_name(name)).bundles("config"):
        return RunStore(store, name)
    if name is not None and is_sweep(store, name):
        raise NoSuchRun(f"{name!r} is a sweep. Name one of its trials, such as {name + '-0'!r}.")
    known = run_names(store)
    if not known:
        raise NoSuchRun(f"The store {store.url} holds no run. Start one with `mqrl train` or `mqrl init`.")
    if name is not None:
        hint = nearest(name, known)
        listed = ", ".join(known[:30]) + (", and more that `mqrl runs` lists" if len(known) > 30 else "")
        hint = hint if hint.startswith("Choose") else f"{hint} It holds: {listed}.".lstrip()
        raise NoSuchRun(f"The store {store.url} holds no run {name!r}. {hint}")
    if len(known) > 1:
        raise BadInput(f"The store {store.url} holds several runs: {', '.join(known)}. Name one with --run.")
    return RunStore(store, known[0])


def latest_revision(objects: RunStore) -> int:
    return latest_edition(objects)[0]


def latest_edition(objects: RunStore) -> Edition:
    return max(((bundle.number, bundle.epoch) for bundle in objects.bundles("config")), default=(0, 0))


def read_raw_record(objects: RunStore, edition: Edition | None = None) -> RawRecord | None:
    """Returns that record or the newest, with its paths adjusted if the store has moved; or None."""
    bundles = {(bundle.number, bundle.epoch): bundle for bundle in objects.bundles("config")}
    if (edition := edition or max(bundles, default=(0, 0))) not in bundles:
        return None
    try:
        data = objects.read_json(bundles[edition], "record")
    except Corrupt as error:
        raise Corrupt(
            f"The run's record is damaged: {error}. Restore it, or delete it to use the one before."
        ) from None
    optional = ("task", "code", "origins", "clock_from", "host", "shipped")
    later = {key: data[key] for key in optional if key in data}
    later["changes"] = edition[1]
    raw = RawRecord(data["id"], edition[0], data["config"], data["spaces"], data["weights"], **later)
    if not raw.config.get("import_dirs"):
        return raw
    from mqrl.config.paths import move_with_store  # most runs import nothing of the user's

    code = [file["path"] for file in raw.code or ()]
    move = move_with_store(raw.config, code, data.get("store"), objects.store.path)
    return raw.moved(move) if move else raw


def open_raw_run(store: Store, name: str | None) -> tuple[RunStore, RawRecord]:
    """Finds a run, and returns its objects and its record as stored."""
    objects = find_run(store, name)
    if not (raw := read_raw_record(objects)):
        raise NoSuchRun(f"The run {objects.run!r} has just been removed from {store.url}.")
    return objects, raw
