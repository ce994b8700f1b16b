"""What a record says of the code that was shipped with its run, and where that code lies once unpacked.

A record keeps the paths that the project has at home. A host unpacks the archive into a mirror: a folder of
its cache under which the project has that same path again. So a path is translated by adding a prefix, and
imports and relative paths work as they do at home.
"""

import hashlib
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mqrl.config.packages import expect_packages
from mqrl.config.paths import expand_home, with_paths
from mqrl.config.tables import Table

MAX_MB = 100
MAX_FILES = 10_000

_HOLDS_MQRL = Path(__file__).parents[2]


def cache_folder() -> Path:
    """Returns the folder that holds this user's mirrors."""
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache").resolve() / "mqrl" / "code"


@dataclass(frozen=True)
class Shipped:
    """Names a run's archive, and says how its code was run at home."""

    number: int  # of its bundle
    sha256: str
    root: str  # the project's folder, which moves along with the record's other paths
    named: str  # the same folder as `--ship` named it
    cwd: str  # the folder that the code runs in, from `root`
    paths: list[str]  # the folders of the project that Python imports from, from `root`
    packages: dict[str, str]  # by top-level module, the installed NAME==VERSION that the environment used

    @cached_property
    def mirror(self) -> Path:
        return cache_folder() / hashlib.sha256(os.fsencode(self.sha256 + self.root)).hexdigest()[:16]

    @property
    def folder(self) -> Path:
        """The unpacked project. It is inside the mirror, whatever the record says."""
        return self.mirror / os.path.normpath(f"/{self.root}").lstrip("/")

    @property
    def import_dirs(self) -> list[str]:
        return [os.path.normpath(self.folder / path) for path in self.paths]

    def unpacked(self, path: str) -> str:
        """Translates a path in or above the project into the mirror. Any other stays as it is."""
        own, root = Path(path), Path(self.root)
        if own.is_relative_to(self.mirror) or not (own.is_relative_to(root) or own in root.parents):
            return path
        return str(self.mirror / path.lstrip("/"))

    def original(self, path: str) -> str:
        """Undoes `unpacked`."""
        own = Path(path)
        return str("/" / own.relative_to(self.mirror)) if own.is_relative_to(self.mirror) else path

    def unpacked_config(self, table: Table) -> Table:
        """Returns a copy of a config's table that imports from the mirror."""
        table = with_paths(table, self.unpacked)
        return table | {"import_dirs": list(dict.fromkeys([*table["import_dirs"], *self.import_dirs]))}

    def enter(self) -> None:
        """Makes this process work in the mirror, and import from there what it would from the project."""
        cache, folders = cache_folder(), []
        for folder in map(str, sys.path):
            path = Path(folder).resolve()
            if not path.is_relative_to(cache):  # the mirror of an earlier archive
                unpacked = self.unpacked(str(path))
                folders.append(unpacked if path != _HOLDS_MQRL and Path(unpacked).is_dir() else folder)
        sys.path[:] = dict.fromkeys([*folders, *self.import_dirs])
        os.chdir(self.folder / self.cwd)
        expect_packages(self.packages)
