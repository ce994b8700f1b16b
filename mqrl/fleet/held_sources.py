"""The user's files as a supervisor has seen them, so that an edit reaches no worker that it restarts."""

from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from mqrl.config.sources import SourceFile, read_source, source_hash

KEPT_EDITS = 8  # of each file, since `mqrl init` may record one of them some time before the roles restart


class HeldSources:
    def __init__(self) -> None:
        self.texts: dict[str, str] = {}  # by hash, with a character for each byte
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._edits = defaultdict[str, deque[str]](lambda: deque(maxlen=KEPT_EDITS))

    def refresh(self, files: Sequence[SourceFile]) -> None:
        """Reads those that have changed on disk. A version that `files` names is never let go."""
        for file in files:
            is_news = file.path.endswith(".py") and self._has_changed(file.path)
            if is_news and (data := read_source(file.path)) is not None:
                self._edits[file.path].append(digest := source_hash(data))
                self.texts[digest] = data.decode("latin-1")
        wanted = {file.sha256 for file in files}.union(*self._edits.values())
        for digest in self.texts.keys() - wanted:
            del self.texts[digest]

    def _has_changed(self, path: str) -> bool:
        try:
            status = Path(path).stat()
        except OSError:
            return False
        before, self._stamps[path] = (
            self._stamps.get(path),
            (status.st_ctime_ns, status.st_size, status.st_ino),
        )
        return before != self._stamps[path]
