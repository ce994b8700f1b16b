"""Divides a replay between the ranks of a learner, one shard each. A learner on its own has the only shard.

Checkpoints and increments hold all the shards: the first under plain names, the others under `shard.N.`.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.algo import ReplaySettings
from mqrl.training.process_group import ALONE, ProcessGroup
from mqrl.training.replay.buffer import Replay, Sample
from mqrl.wire.tensors import Tensors, under

_NOT_BY_ROW = ("changed", "next", "priority", "head")


class Resharder:
    """Divides a stored replay between another number of ranks, an increment at a time.

    Every rank works out the same division from the same increments, and keeps its own part. `rows` is the
    size of each new ring, and `start` its head.
    """

    def __init__(self, stored_rows: Sequence[int], ranks: ProcessGroup, rows: int, start: int) -> None:
        self.shards, self.start = len(stored_rows), start
        self._ranks, self._rows = ranks, rows
        self._heads = np.full(ranks.size, start)
        # For each stored row, the position in this rank's ring to which its step went, or -1.
        self._moved_to = [np.full(size, -1) for size in stored_rows]
        self._next = np.zeros(rows, np.int64)

    def pieces(self, shard: int, increment: Tensors) -> Iterator[Tensors]:
        """Yields this rank's part of a stored shard's increment, as increments of its own ring."""
        if not increment:
            return
        moved_to, changed, count = self._moved_to[shard], increment["changed"], len(increment["valid"])
        first = int(increment["head"]) - count
        new = (first + np.arange(count)) % len(moved_to)
        moved_to[new] = -1
        after = (increment["next"][changed.searchsorted(new)] - first) % len(moved_to)  # counted from `first`
        size = self._rows // 8
        if (self._heads == self.start).any():  # however little there is, no shard may stay empty
            size = min(size, max(count // (2 * self._ranks.size), 1))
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
            if rank == self._ranks.rank:
                rows, is_step = positions % self._rows, np.isin(taken, steps)
                moved_to[new[steps]] = positions[is_step]
                self._next[rows] = rows
                self._next[rows[is_step]] = rows[taken.searchsorted(after[steps])]
                yield {**self._increment(increment, taken, rows, np.zeros(len(rows))), "valid": is_step}
        kept = moved_to[changed] >= self._heads[self._ranks.rank] - self._rows
        yield self._increment(
            increment, new[:0], moved_to[changed][kept] % self._rows, increment["priority"][kept]
        )

    def _increment(
        self, stored: Tensors, taken: np.ndarray, changed: np.ndarray, priority: np.ndarray
    ) -> Tensors:
        """Returns an increment of the `taken` rows of a stored one, with new priorities for `changed`."""
        frames = [name.removesuffix("index") for name in stored if name.endswith(".index")]
        tensors = {n: a[taken] for n, a in stored.items() if not n.startswith((*frames, *_NOT_BY_ROW))}
        for name in frames:
            index, ends, data = (stored[name + part] for part in ("index", "ends", "data"))
            planes = index.reshape(len(stored["valid"]), -1)[taken].ravel() if len(taken) else index[:0]
            used, tensors[name + "index"] = np.unique(planes, return_inverse=True)
            packed = [data[ends[n - 1] if n else 0 : ends[n]] for n in used]
            tensors[name + "ends"] = np.cumsum([len(plane) for plane in packed], dtype=np.int64)
            tensors[name + "data"] = np.concatenate([data[:0], *packed])
        head = np.array(self._heads[self._ranks.rank])
        return tensors | {"changed": changed, "next": self._next[changed], "priority": priority, "head": head}


class Shard(Replay):
    """One rank's part of a replay. `extend`, `sample` and `apply_increment` run on every rank at once."""

    def __init__(self, net_spec: NetworkSpec, settings: ReplaySettings) -> None:
        super().__init__(net_spec, settings)
        self._resharder: Resharder | None = None  # while a checkpoint of another number of ranks is restored
        self.join(ALONE)

    def join(self, ranks: ProcessGroup) -> None:
        self._ranks, self._extents = ranks, np.zeros((ranks.size, 2), np.int64)

    @property
    def extents(self) -> np.ndarray:
        """Each shard's `head` and `steps`, as [ranks, 2]."""
        self._extents[self._ranks.rank] = self.head, self.steps
        return self._extents

    @property
    def total_steps(self) -> int:
        """The steps that all the shards hold."""
        return int(self.extents[:, 1].sum())

    @property
    def ready(self) -> bool:
        """Whether every shard has steps to sample."""
        return bool(self.extents[:, 1].all())

    def extend(self, segments: Sequence[Tensors]) -> int:
        """Adds this rank's segments. Returns how many steps all the shards were given."""
        self._resharder, before = None, self.goes_on
        for segment in segments:
            self.add(segment)
        if self._settings.hindsight:  # what any rank has newly seen holds for all
            self.goes_on = before != bool(self._ranks.gather(np.array([int(self.goes_on != before)])).any())
        return self._gather_extents(sum(int(np.count_nonzero(segment["valid"])) for segment in segments))

    def sample(
        self, count: int, rng: np.random.Generator, importance_exponent: float, newest_of: int = 1
    ) -> Sample:
        """Samples this shard. All shards give as many samples, and the weights make up for their sizes."""
        sample = super().sample(count, rng, importance_exponent, newest_of)
        if (ranks := self._ranks).size == 1:
            return sample
        if self._settings.uses_priorities:
            own = np.array([self._tree.leaves[sample.row].min(), self._tree.total])
            least, mass = ranks.gather(own).T
        else:
            least, mass = np.ones(ranks.size), self.extents[:, 1]
        scale = (least.min() / least[ranks.rank]) ** importance_exponent * mass[ranks.rank] / mass.mean()
        return replace(sample, weight=sample.weight * np.float32(scale))

    def save(self) -> Tensors:
        return self._named({**super().save(), "rows": np.array(self.rows)})

    def restore(self, saved: Tensors) -> None:
        ranks, parts = self._ranks, (part_of(saved, rank) for rank in itertools.count())
        stored = list(itertools.takewhile(bool, parts))
        if len(stored) == ranks.size:
            super().restore(stored[ranks.rank])
            self._extents[:, 0] = [shard["head"] for shard in stored]
        else:
            # A whole ring past the old heads, so that the first new increment retires all the old ones.
            start = max(int(shard["head"]) for shard in stored) + self.rows
            top = np.max([shard["top_priority"] for shard in stored])
            own = {"streams": np.zeros((0, 3)), "top_priority": top, "head": np.array(start)}
            super().restore(stored[0] | own)
            self._resharder = Resharder([int(shard["rows"]) for shard in stored], ranks, self.rows, start)
            self._extents[:, 0] = start

    def take_increment(self) -> Tensors | None:
        increment = super().take_increment()
        return increment and self._named(increment)

    def apply_increment(self, increment: Tensors) -> None:
        if resharder := self._resharder:
            for shard in range(resharder.shards):
                for piece in resharder.pieces(shard, part_of(increment, shard)):
                    super().apply_increment(piece)
            self._saved_head = resharder.start
        elif own := part_of(increment, self._ranks.rank):
            super().apply_increment(own)
        self._gather_extents()

    def needed_by(self, rank: int, increment: Tensors) -> Tensors:
        """Returns the part of an increment that another rank's `apply_increment` reads."""
        wanted = "" if self._resharder else f"shard.{rank}."
        return {name: array for name, array in increment.items() if name.startswith(wanted)}

    def _named(self, tensors: Tensors) -> Tensors:
        prefix = f"shard.{self._ranks.rank}." if self._ranks.rank else ""
        return {prefix + name: array for name, array in tensors.items()}

    def _gather_extents(self, added: int = 0) -> int:
        """Updates `extents` from all the ranks, and returns the sum of their `added`."""
        found = self._ranks.gather(np.array([self.head, self.steps, added]))
        self._extents = found[:, :2]
        return int(found[:, 2].sum())


def part_of(tensors: Tensors, rank: int) -> Tensors:
    """Returns one shard's arrays, under plain names. It is empty if there is no such shard."""
    if rank:
        return under(f"shard.{rank}.", tensors)
    return {name: array for name, array in tensors.items() if not name.startswith("shard.")}
