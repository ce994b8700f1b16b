"""Data that is too large to save whole in each checkpoint: the replay, and the archive.

Each checkpoint adds one bundle to a chain, and names the newest. A bundle's `link` names the one before it.
What a killed or deposed learner wrote after its last checkpoint is in no chain, so nothing counts twice.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mqrl.store.layout import Bundle, RunStore, to_json
from mqrl.wire.tensors import Tensors, dump_tensors


class Chain:
    """The training thread appends, and the saver's thread writes."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._newest: Bundle | None = None
        self._ends: deque[tuple[int, int]] = deque()  # (number, end) of each that is still needed
        self._unwritten: deque[tuple[Bundle, dict[str, bytes]]] = deque()

    def append(self, tensors: Tensors, epoch: int, end: int = 0) -> None:
        """`end` is the position that the data reaches, for `retire`."""
        link = {"before": self._newest and asdict(self._newest), "end": end}
        parts = {"tensors": dump_tensors(tensors), "link": to_json(link)}
        self._newest = Bundle.of(self.kind, self._newest.number + 1 if self._newest else 0, epoch, parts)
        self._unwritten.append((self._newest, parts))
        if end:
            self._ends.append((self._newest.number, end))

    def retire(self, position: int) -> None:
        """Those that end at or before `position` are no longer needed."""
        while self._ends and self._ends[0][1] <= position:
            self._ends.popleft()

    def write(self, objects: RunStore) -> None:
        while self._unwritten:
            objects.write(*self._unwritten[0])
            self._unwritten.popleft()

    def save(self) -> dict[str, Any]:
        return {
            "newest": self._newest and asdict(self._newest),
            "oldest": self._ends[0][0] if self._ends else 0,
        }

    def restore(self, state: dict[str, Any], ends: list[tuple[Bundle, int]] | None = None) -> None:
        self._newest = state["newest"] and Bundle(**state["newest"])
        self._ends = deque((bundle.number, end) for bundle, end in ends or [])


def newest_first(objects: RunStore, state: dict[str, Any]) -> Iterator[tuple[Bundle, int]]:
    """The bundles of a saved chain, each with its `end`. Raises Missing or Corrupt at a broken link."""
    named = state["newest"]
    while named and named["number"] >= state["oldest"]:
        link = objects.read_json(bundle := Bundle(**named), "link")
        yield bundle, link["end"]
        named = link["before"]
