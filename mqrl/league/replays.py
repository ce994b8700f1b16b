"""The replays of several policies, saved as one chain of increments."""

from collections import deque

from mqrl.acting.roster import PolicyEntry
from mqrl.algos.allocator import require_room
from mqrl.algos.replay.ring import estimated_bytes
from mqrl.algos.replay.shard import Shard
from mqrl.config.replay import ReplaySettings
from mqrl.wire.tensors import Tensors, under


class Replays:
    """They stay in the learner's memory, wherever the rest of a policy is."""

    def __init__(self, entries: list[PolicyEntry]) -> None:
        own = {e.prefix: (e.plan, s) for e in entries if isinstance(s := e.config.algo, ReplaySettings)}
        needed = sum(estimated_bytes(*pair) for pair in own.values())
        require_room(needed, max(settings.replay_steps for _, settings in own.values()))
        self.by_prefix = {prefix: Shard(*pair) for prefix, pair in own.items()}
        self._marks: deque[list[int]] = deque()  # every head, at each increment that is still needed
        self._tail = 0

    @property
    def head(self) -> int:
        return sum(replay.head for replay in self.by_prefix.values())

    @property
    def steps(self) -> int:
        return sum(replay.steps for replay in self.by_prefix.values())

    @property
    def tail(self) -> int:
        """The head at the last increment of which no replay needs anything."""
        tails = [replay.tail for replay in self.by_prefix.values()]
        while self._marks and all(head <= tail for head, tail in zip(self._marks[0], tails, strict=True)):
            self._tail = sum(self._marks.popleft())
        return self._tail

    def take_increment(self) -> Tensors | None:
        taken = {prefix: replay.take_increment() or {} for prefix, replay in self.by_prefix.items()}
        if not any(taken.values()):
            return None
        self._marks.append([replay.head for replay in self.by_prefix.values()])
        return {prefix + name: array for prefix, own in taken.items() for name, array in own.items()}

    def apply_increment(self, increment: Tensors) -> None:
        heads = self._marks[-1].copy() if self._marks else [0] * len(self.by_prefix)
        for n, (prefix, replay) in enumerate(self.by_prefix.items()):
            if own := under(prefix, increment):
                replay.apply_increment(own)
                heads[n] = replay.head
        self._marks.append(heads)

    def save(self) -> Tensors:
        saved = {prefix: replay.save() for prefix, replay in self.by_prefix.items()}
        return {
            f"replay.{prefix}{name}": array for prefix, own in saved.items() for name, array in own.items()
        }

    def restore(self, arrays: Tensors) -> None:
        for prefix, replay in self.by_prefix.items():
            replay.restore(under(f"replay.{prefix}", arrays))
