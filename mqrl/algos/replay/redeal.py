"""Deals a stored replay out to another number of ranks, an increment at a time.

Every rank works out the same deal from the same increments, and keeps its own part.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mqrl.algos.team import Team
from mqrl.wire.tensors import Tensors

_NOT_BY_ROW = ("changed", "next", "priority", "head")


class Redeal:
    def __init__(self, stored_rows: Sequence[int], team: Team, rows: int, start: int) -> None:
        """`rows` is the size of each new ring, and `start` its head."""
        self.shards, self.start = len(stored_rows), start
        self._team, self._rows = team, rows
        self._heads = np.full(team.size, start)
        # For each stored row, the position in this rank's ring to which its step went, or -1.
        self._went = [np.full(size, -1) for size in stored_rows]
        self._next = np.zeros(rows, np.int64)

    def pieces(self, shard: int, increment: Tensors) -> Iterator[Tensors]:
        """This rank's part of a stored shard's increment, as increments of its own ring."""
        if not increment:
            return
        went, changed, count = self._went[shard], increment["changed"], len(increment["valid"])
        first = int(increment["head"]) - count
        new = (first + np.arange(count)) % len(went)
        went[new] = -1
        after = (increment["next"][changed.searchsorted(new)] - first) % len(went)  # counted from `first`
        size = self._rows // 8
        if (self._heads == self.start).any():  # however little there is, no shard may stay empty
            size = min(size, max(count // (2 * self._team.size), 1))
        for low in range(0, count, size):
            block = np.arange(low, min(low + size, count))
            steps = block[increment["valid"][block]]
            if not len(steps):
                continue
            # With the observations that they led to, which are no steps here if they are another block's.
            taken = np.union1d(steps, after[steps])
            rank = int(self._heads.argmin())
            positions = self._heads[rank] + np.arange(len(taken))
            self._heads[rank] += len(taken)
            if rank == self._team.rank:
                rows, is_step = positions % self._rows, np.isin(taken, steps)
                went[new[steps]] = positions[is_step]
                self._next[rows] = rows
                self._next[rows[is_step]] = rows[taken.searchsorted(after[steps])]
                yield {**self._increment(increment, taken, rows, np.zeros(len(rows))), "valid": is_step}
        kept = went[changed] >= self._heads[self._team.rank] - self._rows
        yield self._increment(
            increment, new[:0], went[changed][kept] % self._rows, increment["priority"][kept]
        )

    def _increment(
        self, stored: Tensors, taken: np.ndarray, changed: np.ndarray, priority: np.ndarray
    ) -> Tensors:
        frames = [name.removesuffix("index") for name in stored if name.endswith(".index")]
        tensors = {n: a[taken] for n, a in stored.items() if not n.startswith((*frames, *_NOT_BY_ROW))}
        for name in frames:
            index, ends, data = (stored[name + part] for part in ("index", "ends", "data"))
            planes = index.reshape(len(stored["valid"]), -1)[taken].ravel() if len(taken) else index[:0]
            used, tensors[name + "index"] = np.unique(planes, return_inverse=True)
            packed = [data[ends[n - 1] if n else 0 : ends[n]] for n in used]
            tensors[name + "ends"] = np.cumsum([len(plane) for plane in packed], dtype=np.int64)
            tensors[name + "data"] = np.concatenate([data[:0], *packed])
        head = np.array(self._heads[self._team.rank])
        return {
            **tensors,
            "changed": changed,
            "next": self._next[changed],
            "priority": priority,
            "head": head,
        }
