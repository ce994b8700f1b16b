"""A plain ring of rows. Like a `Replay`, it is stored as increments: what has changed since the last one."""

from collections.abc import Mapping

import numpy as np

from mqrl.wire.schema import Layout
from mqrl.wire.tensors import Tensors


class Window:
    """A ring of the latest rows of any named columns, sampled uniformly."""

    def __init__(self, columns: Layout, rows: int) -> None:
        self.head = 0  # rows ever written
        self._columns = {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in columns.items()}
        self._rows, self._saved_head = rows, 0
        self._forgotten = 0  # the rows before this position
        self._held_from = 0  # the first position that increments brought back; the oldest may be damaged

    @property
    def tail(self) -> int:
        return max(self.head - self._rows, self._forgotten, self._held_from)

    @property
    def steps(self) -> int:
        return self.head - self.tail

    total_steps = steps  # it has no shards

    @property
    def ready(self) -> bool:
        return self.steps > 0

    def add(self, rows: Mapping[str, np.ndarray]) -> int:
        count = len(rows[next(iter(self._columns))])
        self.head += count
        self._write(rows, self.head, count)
        return count

    def sample(self, count: int, rng: np.random.Generator) -> Tensors:
        return self._at(rng.integers(self.tail, self.head, count))

    def forget(self) -> int:
        """Drops all its rows, and returns how many there were."""
        steps, self._forgotten = self.steps, self.head
        return steps

    def take_increment(self) -> Tensors | None:
        new, self._saved_head = np.arange(max(self._saved_head, self.tail), self.head), self.head
        return {**self._at(new), "head": np.array(self.head)} if len(new) else None

    def apply_increment(self, increment: Tensors) -> None:
        """Puts an increment back, after `restore`. They come oldest first; the oldest may be left out."""
        end, count = int(increment["head"]), len(increment[next(iter(self._columns))])
        self._write(increment, end, count)
        self._held_from = min(self._held_from, end - count)

    def save(self) -> Tensors:
        """Returns the little that is in no increment."""
        return {"head": np.array(self.head), "forgotten": np.array(self._forgotten)}

    def restore(self, saved: Tensors) -> None:
        self._forgotten = int(saved["forgotten"])
        if saved["head"] != self.head:  # the rows are missing until their increments are applied
            self.head = self._saved_head = self._held_from = int(saved["head"])

    def _write(self, rows: Mapping[str, np.ndarray], end: int, count: int) -> None:
        kept = min(count, self._rows)
        for name, column in self._columns.items():
            column[np.arange(end - kept, end) % self._rows] = rows[name][count - kept :]

    def _at(self, positions: np.ndarray) -> Tensors:
        rows = positions % self._rows
        return {name: column[rows] for name, column in self._columns.items()}
