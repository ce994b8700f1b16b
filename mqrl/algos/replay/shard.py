"""One rank's part of the replay. A learner on its own has the only shard.

Checkpoints and increments hold all the shards: the first under plain names, the others under `shard.N.`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mqrl.acting.plan import Plan
from mqrl.algos.replay.redeal import Redeal
from mqrl.algos.replay.ring import Replay, Sample
from mqrl.algos.team import ALONE, Team
from mqrl.config.replay import ReplaySettings
from mqrl.wire.tensors import Tensors, under


class Shard(Replay):
    """`extend`, `sample` and `apply_increment` are called on every rank at once."""

    def __init__(self, plan: Plan, settings: ReplaySettings) -> None:
        super().__init__(plan, settings)
        self._redeal: Redeal | None = None  # while a checkpoint of another number of ranks is restored
        self.join(ALONE)

    def join(self, team: Team) -> None:
        self._team, self._places = team, np.zeros((team.size, 2), np.int64)

    @property
    def places(self) -> np.ndarray:
        """[ranks, 2]: each shard's `head` and `steps`."""
        self._places[self._team.rank] = self.head, self.steps
        return self._places

    @property
    def ready(self) -> bool:
        """Whether every shard has steps to sample."""
        return bool(self.places[:, 1].all())

    def extend(self, segments: Sequence[Tensors]) -> int:
        """Returns how many steps all the shards were given."""
        self._redeal = None
        for segment in segments:
            self.add(segment)
        return self._survey(sum(int(np.count_nonzero(segment["valid"])) for segment in segments))

    def sample(self, count: int, rng: np.random.Generator, importance_exponent: float) -> Sample:
        """Each shard gives as many samples. The weights make up for that, as if there were one replay."""
        sample = super().sample(count, rng, importance_exponent)
        if (team := self._team).size == 1:
            return sample
        if self._settings.uses_priorities:
            own = np.array([self._tree.leaves[sample.row].min(), self._tree.total])
            least, mass = team.gather(own).T
        else:
            least, mass = np.ones(team.size), self.places[:, 1]
        scale = (least.min() / least[team.rank]) ** importance_exponent * mass[team.rank] / mass.mean()
        return replace(sample, weight=sample.weight * np.float32(scale))

    def save(self) -> Tensors:
        return self._named({**super().save(), "rows": np.array(self.rows)})

    def restore(self, saved: Tensors) -> None:
        team, parts = self._team, (part_of(saved, rank) for rank in itertools.count())
        stored = list(itertools.takewhile(bool, parts))
        if len(stored) == team.size:
            super().restore(stored[team.rank])
            self._places[:, 0] = [shard["head"] for shard in stored]
        else:
            # A whole ring past the old heads, so that the first new increment retires all the old ones.
            start = max(int(shard["head"]) for shard in stored) + self.rows
            top = np.max([shard["top_priority"] for shard in stored])
            super().restore({"streams": np.zeros((0, 3)), "top_priority": top, "head": np.array(start)})
            self._redeal = Redeal([int(shard["rows"]) for shard in stored], team, self.rows, start)
            self._places[:, 0] = start

    def take_increment(self) -> Tensors | None:
        increment = super().take_increment()
        return increment and self._named(increment)

    def apply_increment(self, increment: Tensors) -> None:
        if redeal := self._redeal:
            for shard in range(redeal.shards):
                for piece in redeal.pieces(shard, part_of(increment, shard)):
                    super().apply_increment(piece)
            self._saved_head = redeal.start
        elif own := part_of(increment, self._team.rank):
            super().apply_increment(own)
        self._survey()

    def needed_by(self, rank: int, increment: Tensors) -> Tensors:
        """What another rank's `apply_increment` reads."""
        wanted = "" if self._redeal else f"shard.{rank}."
        return {name: array for name, array in increment.items() if name.startswith(wanted)}

    def _named(self, tensors: Tensors) -> Tensors:
        prefix = f"shard.{self._team.rank}." if self._team.rank else ""
        return {prefix + name: array for name, array in tensors.items()}

    def _survey(self, added: int = 0) -> int:
        found = self._team.gather(np.array([self.head, self.steps, added]))
        self._places = found[:, :2]
        return int(found[:, 2].sum())


def part_of(tensors: Tensors, rank: int) -> Tensors:
    """One shard's, under plain names. It is empty if they have nothing for that shard."""
    if rank:
        return under(f"shard.{rank}.", tensors)
    return {name: array for name, array in tensors.items() if not name.startswith("shard.")}
