"""Rank 0's trainer. The learner's loop sees one trainer, whose calls go out to the other ranks."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mqrl.errors import BadInput
from mqrl.learner.ranks.follower import backend, make_share, require_divisible
from mqrl.learner.ranks.group import PROTOCOL, TorchGroup
from mqrl.run.record import Record
from mqrl.training.gpu.transfer import Parts
from mqrl.training.interface import Trainable
from mqrl.training.replay.shards import Shard
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)


class Leader(Trainable):
    """Ranks agree on all but their shards, so rank 0's own trainer answers whatever only reads."""

    replay: "_Shards | None"

    def __init__(self, group: TorchGroup, record: Record) -> None:
        require_divisible(record, group.size)
        self._group, self._offline = group, record.config.offline
        self._own = make_share(record, group.size)
        chosen = backend(record.config)
        stored = [record.id, record.revision, record.config.table(), record.spec.to_json()]
        _tell(group, "prepare", PROTOCOL, json.dumps(stored))
        for rank, (refusal, theirs) in enumerate(_answers(group), 1):
            if refusal:
                raise BadInput(f"Rank {rank}: {refusal}")
            if theirs != chosen:
                raise BadInput(
                    f"Of ranks 0 and {rank}, only one sees a GPU. Give each a GPU, or set learner.device=cpu."
                )
        _tell(group, "join", chosen)
        group.reduce_on(chosen)
        self._own.join(group)
        # One seed need not give the same weights on another kind of processor.
        self.load_weights({name: a for part in self._own.weights().values() for name, a in part.items()})
        self.replay = _Shards(group, own) if isinstance(own := self._own.replay, Shard) else None
        log.info("Training with %d ranks on %s.", group.size, chosen)

    def weights(self) -> Parts:
        return self._own.weights()

    def weights_later(self) -> Callable[[], Parts] | None:
        return self._own.weights_later()

    def status_fields(self) -> dict[str, Any]:
        return self._own.status_fields()

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        if self._offline and self.replay and not self.replay.ready:
            raise BadInput(f"The archive has too few segments for {self._group.size} ranks. Start fewer.")
        return self._own.update(self._deal("update", segments, updates, steps), updates, steps)

    def remember(self, segments: Sequence[Tensors]) -> None:
        self._own.remember(self._deal("remember", segments))

    def load_weights(self, arrays: Tensors) -> None:
        self._own.load_weights(arrays)  # first, so that what does not fit reaches no other rank
        _tell(self._group, "load_weights", arrays)

    def restore(self, arrays: Tensors) -> None:
        self._own.restore(arrays)
        _tell(self._group, "restore", {n: a for n, a in arrays.items() if not n.startswith("held.")})

    def save(self) -> Tensors:
        arrays: Tensors = self._own.save()
        if self.replay:
            _tell(self._group, "save")
            for (shard,) in _answers(self._group):
                arrays |= {f"replay.{name}": array for name, array in shard.items()}
        return arrays

    def _deal(self, call: str, segments: Sequence[Tensors], *more: int) -> list[Tensors]:
        """Sends the other ranks their segments, and returns this one's."""
        hands = self.replay.hands(segments) if self.replay else _in_order(segments, self._group.size)
        for rank in range(1, self._group.size):
            self._group.send(rank, call, hands[rank], *more)
        return hands[0]


class _Shards:
    """All of them as one replay. An increment is needed until the slowest ring has passed it."""

    def __init__(self, group: TorchGroup, own: Shard) -> None:
        self._group, self._own = group, own

    @property
    def head(self) -> int:
        return int(self._own.places[:, 0].max())

    @property
    def tail(self) -> int:
        return max(int(self._own.places[:, 0].min()) - self._own.rows, 0)

    @property
    def steps(self) -> int:
        return self._own.total_steps

    @property
    def ready(self) -> bool:
        return self._own.ready

    def hands(self, segments: Sequence[Tensors]) -> list[list[Tensors]]:
        """Each goes to the shard that has been given least, so the rings turn together."""
        heads = self._own.places[:, 0].copy()
        hands: list[list[Tensors]] = [[] for _ in heads]
        for segment in segments:
            length, envs = segment["valid"].shape
            if (rows := (length + 1) * envs + len(segment["final.0"])) > self._own.rows:
                raise BadInput(
                    f"A segment of {length * envs:,} steps does not fit one rank's shard. "
                    "Raise algo.replay_steps, or start fewer ranks."
                )
            hands[rank := int(heads.argmin())].append(segment)
            heads[rank] += rows
        return hands

    def take_increment(self) -> Tensors | None:
        _tell(self._group, "take_increment")
        parts = [self._own.take_increment(), *(part for (part,) in _answers(self._group))]
        return {name: array for part in parts if part for name, array in part.items()} or None

    def apply_increment(self, increment: Tensors) -> None:
        for rank in range(1, self._group.size):
            self._group.send(rank, "apply_increment", self._own.needed_by(rank, increment))
        self._own.apply_increment(increment)


def _in_order(segments: Sequence[Tensors], ranks: int) -> list[list[Tensors]]:
    """Side by side in the order of their ranks, they are the batch that one learner would have.

    The first batch after a change of settings can be short. A rank that it leaves out gets no valid step.
    """
    blank = {**segments[0], "valid": np.zeros_like(segments[0]["valid"])}
    return [[segments[n] for n in hand] or [blank] for hand in np.array_split(range(len(segments)), ranks)]


def dismiss(group: TorchGroup, status: int, refusal: str | None = None) -> None:
    _tell(group, "leave", status, refusal)


def _tell(group: TorchGroup, *message: Any) -> None:
    for rank in range(1, group.size):
        group.send(rank, *message)


def _answers(group: TorchGroup) -> list[list[Any]]:
    return [group.receive(rank) for rank in range(1, group.size)]
