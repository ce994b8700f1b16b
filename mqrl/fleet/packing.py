"""Picks the files of a project that are to be shipped, and packs them as a ZIP archive."""

import io
import os
import subprocess
import tempfile
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from mqrl.config.shipped import MAX_FILES, MAX_MB, cache_folder
from mqrl.errors import BadInput, indented

LISTED = 50  # lines in a list of files

_GENERATED = ("__pycache__", "*.pyc", "slurm-*.out")
# A folder is known by what it holds, since it may have any name.
_MARKS = {
    "pyvenv.cfg": "virtual environments",
    "conda-meta": "virtual environments",
    "config/*-0.record.*.json": "stores",
}


class Project:
    """The files under `root` that are to be shipped. Raises BadInput as soon as they exceed a limit."""

    def __init__(self, root: Path, store: Path | None) -> None:
        self.root, self._stores = root, (store and store.resolve(), cache_folder())
        self._members: dict[Path, Path] = {}  # each file or folder from the root, and where it is read from
        self._sizes: dict[Path, int] = {}  # of the files
        self._bytes = 0
        self._links: list[Path] = []
        self._left_out = defaultdict[str, list[str]](list)  # by reason
        try:
            self._walk(root, *_seen_by_git(root))
            self._follow_links()
        except OSError as error:
            raise _unreadable(error) from None

    def archive(self) -> bytes:
        """Returns the archive. It has no times or owners, so the same files give the same bytes."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, source in sorted(self._members.items()):
                is_file = name in self._sizes
                member = zipfile.ZipInfo(f"{name}" if is_file else f"{name}/")
                try:
                    mode = 0o100755 if source.stat().st_mode & 0o100 else 0o100644
                    member.external_attr = (mode if is_file else 0o40755) << 16
                    archive.writestr(member, source.read_bytes() if is_file else b"", zipfile.ZIP_DEFLATED)
                except OSError as error:
                    raise _unreadable(error) from None
                except UnicodeError:
                    raise BadInput(
                        f"Cannot ship {str(source)!r}: its name is not UTF-8. Rename it."
                    ) from None
        return packed.getvalue()

    def summary(self) -> str:
        """Lists what is taken, file by file or else by top folder, and what is left out."""
        taken = [_shown(name) for name in sorted(self._sizes)]
        if len(taken) > LISTED:
            counts = Counter(name.parts[0] for name in sorted(self._sizes))
            taken = [
                _shown(top) if Path(top) in self._sizes else f"{_shown(top)}/ ({count:,})"
                for top, count in counts.items()
            ]
        files = f"{len(self._sizes):,} file{'s' * (len(self._sizes) != 1)}"
        text = f"Shipping {files} ({_size(self._bytes)}) from {self.root}:{indented(_few(taken, LISTED))}"
        left_out = [f"{why}: {', '.join(_few(names, 10))}" for why, names in self._left_out.items()]
        return f"{text}\nLeft out:{indented(left_out)}" if left_out else text

    def _walk(self, folder: Path, listed: set[Path], parents: set[Path]) -> None:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(self.root)
            if any(fnmatchcase(path.name, pattern) for pattern in _GENERATED):
                continue
            if why := self._why_not(path, is_listed=path in listed or path in parents):
                self._left_out[why].append(_shown(name))
            elif path.is_symlink():
                self._links.append(path)
            elif path.is_dir():
                self._add(name, path)
                # git lists a submodule or another repository as a whole, and that has rules of its own.
                self._walk(path, *(_seen_by_git(path) if path in listed else (listed, parents)))
            else:
                self._add(name, path)

    def _why_not(self, path: Path, *, is_listed: bool) -> str | None:
        """Returns the heading under which a file or folder is left out, or None if it is taken."""
        if path.name.startswith("."):
            return "hidden"
        if path in self._stores:
            return "stores"
        if path.is_dir() and not path.is_symlink():
            if why := next((why for mark, why in _MARKS.items() if any(path.glob(mark))), None):
                return why
            if not is_listed and not any(path.iterdir()):
                return None  # git knows no empty folder, but an environment may write to it
        return None if is_listed else "ignored by git"

    def _follow_links(self) -> None:
        """Takes a copy of what each link leads to, if that is shipped anyway. Any other could be a secret."""
        names = {source: name for name, source in self._members.items()}
        for link in self._links:
            name, target = link.relative_to(self.root), Path(os.path.realpath(link))
            if target not in names:
                self._left_out["links to what is not shipped"].append(_shown(name))
                continue
            for source in [target] if target.is_file() else [s for s in names if s.is_relative_to(target)]:
                self._add(name / source.relative_to(target), source)

    def _add(self, name: Path, source: Path) -> None:
        self._members[name] = source
        if not source.is_dir():
            self._sizes[name] = source.stat().st_size
            self._bytes += self._sizes[name]
        if self._bytes > MAX_MB * 1e6 or len(self._members) > MAX_FILES:
            by_size, totals = self._bytes > MAX_MB * 1e6, Counter[str]()
            for member in self._members:
                totals[member.parts[0]] += self._sizes.get(member, 0) if by_size else 1
            most = [f"{_shown(top)}: {_size(n) if by_size else f'{n:,}'}" for top, n in totals.most_common(3)]
            limit = f"{MAX_MB} MB" if by_size else f"{MAX_FILES:,} files and folders"
            raise BadInput(
                f"{self.root} has more than the {limit} that can be shipped. The most so far is in:"
                f"{indented(most)}\nName a smaller folder, or list what hosts do not need in .gitignore."
            )


def _seen_by_git(folder: Path) -> tuple[set[Path], set[Path]]:
    """Returns the files under a folder that git does not ignore, and the folders that they are in."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if _git(folder, "check-ignore", "--quiet", ".", check=False).returncode == 1:
        names = _git(folder, *listing).stdout  # status 1 says that git will read the folder's repository
    else:
        # It has none, or another user's, or one that ignores it. An empty one reads the same rules.
        around = [folder, *folder.parents]
        depth = next((n for n, each in enumerate(around) if (each / ".git").exists()), 0)
        rules = [around[depth] / ".git/info/exclude"], [each / ".gitignore" for each in around[depth:0:-1]]
        private, outer = ([f"--exclude-from={file}" for file in own if file.is_file()] for own in rules)
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--quiet", "--bare", empty)
            listing = [f"--git-dir={empty}", *listing, *private]
            names = _git(folder, f"--work-tree={around[depth]}", *listing).stdout
            names = names or _git(folder, "--work-tree=.", *listing, *outer).stdout
    files = {folder / os.fsdecode(name) for name in names.split(b"\0") if name} - {folder}
    return files, {parent for own in {file.parent for file in files} for parent in (own, *own.parents)}


def _git(folder: Path, *words: str, check: bool = True) -> "subprocess.CompletedProcess[bytes]":
    try:
        return subprocess.run(["git", "-C", folder, *words], capture_output=True, check=check)
    except FileNotFoundError:
        raise BadInput(
            "Shipping needs git on this host, to tell which files it ignores. Install it."
        ) from None
    except subprocess.CalledProcessError as error:
        raise BadInput(f"git cannot list {folder}: {os.fsdecode(error.stderr).strip()[-500:]}") from None


def _unreadable(error: OSError) -> BadInput:
    return BadInput(
        f"Cannot ship {error.filename}: {error.strerror}. Make it readable, or list it in .gitignore."
    )


def _few(names: Iterable[str], most: int) -> list[str]:
    lines = list(names)
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more"]


def _shown(name: Path | str) -> str:
    """Quotes a name that could otherwise pass for several lines."""
    return str(name) if str(name).isprintable() else repr(str(name))


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
