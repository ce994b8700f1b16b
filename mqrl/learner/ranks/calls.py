"""Both ends of the calls that keep the ranks in step.

The learner's loop runs on rank 0 and sees one trainer, `Leader`, which repeats its calls on the other ranks.
Those run `follow`, and need neither Redis nor the store.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.learner.loop import threads
from mqrl.learner.ranks.division import RankTrainer, backend, make_rank_trainer, require_divisible
from mqrl.learner.ranks.group import PROTOCOL, TorchGroup
from mqrl.run.catalog import RawRecord
from mqrl.run.configure import stored_config
from mqrl.run.record import Record, record_of
from mqrl.training.gpu.device import explaining_memory
from mqrl.training.gpu.transfer import Parts
from mqrl.training.interface import Trainable
from mqrl.training.replay.shards import Shard
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import HINDSIGHT

log = logging.getLogger(__name__)

_OTHER_VERSION = "Rank 0 runs another version of mqrl. Install the same one on every host."


class Leader(Trainable):
    """Rank 0's trainer. Ranks differ only in their shards, so it answers alone whatever only reads."""

    replay: "_Shards | None"

    def __init__(self, group: TorchGroup, record: Record) -> None:
        require_divisible(record, group.size)
        self._group, self._offline = group, record.config.offline and not record.config.start.demos
        self._own = make_rank_trainer(record, group.size)
        chosen = backend(record.config)
        stored = [record.id, record.revision, record.config.table(), record.spec.to_json()]
        _broadcast(group, "prepare", PROTOCOL, json.dumps(stored))
        for rank, (refusal, theirs) in enumerate(_replies(group), 1):
            if refusal:
                raise BadInput(f"Rank {rank}: {refusal}")
            if theirs != chosen:
                raise BadInput(
                    f"Of ranks 0 and {rank}, only one sees a GPU. Give each a GPU, or set learner.device=cpu."
                )
        _broadcast(group, "join", chosen)
        group.reduce_on(chosen)
        self._own.join(group)
        # One seed need not give the same weights on another kind of processor.
        self._share_weights()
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
        return self._own.update(self._distribute("update", segments, updates, steps), updates, steps)

    def remember(self, segments: Sequence[Tensors]) -> None:
        self._own.remember(self._distribute("remember", segments))

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        self._own.apply_settings(config, {})
        _broadcast(self._group, "apply_settings", json.dumps(config.table()))

    def expect_demonstrations(self, rows: int) -> None:
        _broadcast(self._group, "expect_demonstrations", rows)
        self._own.expect_demonstrations(rows)

    def add_demonstrations(self, segments: Sequence[Tensors], are_new: bool) -> None:
        """Every rank gets all the demonstrations."""
        _broadcast(self._group, "add_demonstrations", segments, are_new)
        self._own.add_demonstrations(segments, are_new)

    def imitate(self, round_: int) -> Mapping[str, Any]:
        _broadcast(self._group, "imitate", round_)
        charts = self._own.imitate(round_)
        self._share_weights()  # each rank has cloned by itself
        return charts

    def _share_weights(self) -> None:
        self.load_weights({name: a for part in self._own.weights().values() for name, a in part.items()})

    def load_weights(self, arrays: Tensors) -> None:
        self._own.load_weights(arrays)  # first, so that what does not fit reaches no other rank
        _broadcast(self._group, "load_weights", arrays)

    def restore(self, arrays: Tensors) -> None:
        self._own.restore(arrays)
        _broadcast(self._group, "restore", {n: a for n, a in arrays.items() if not n.startswith("held.")})

    def save(self) -> Tensors:
        arrays: Tensors = self._own.save()
        if self.replay:
            _broadcast(self._group, "save")
            for (shard,) in _replies(self._group):
                arrays |= {f"replay.{name}": array for name, array in shard.items()}
        return arrays

    def _distribute(self, call: str, segments: Sequence[Tensors], *more: int) -> list[Tensors]:
        """Sends the other ranks their segments, and returns this one's."""
        by_rank = self.replay.split(segments) if self.replay else _split_in_order(segments, self._group.size)
        for rank in range(1, self._group.size):
            self._group.send(rank, call, by_rank[rank], *more)
        return by_rank[0]


class _Shards:
    """Presents all the ranks' shards as one replay. An increment is needed until every ring has passed it."""

    def __init__(self, group: TorchGroup, own: Shard) -> None:
        self._group, self._own = group, own

    @property
    def head(self) -> int:
        return int(self._own.extents[:, 0].max())

    @property
    def tail(self) -> int:
        return max(int(self._own.extents[:, 0].min()) - self._own.rows, 0)

    @property
    def steps(self) -> int:
        return self._own.total_steps

    @property
    def ready(self) -> bool:
        return self._own.ready

    def split(self, segments: Sequence[Tensors]) -> list[list[Tensors]]:
        """Returns each rank's segments. Each goes to the shard given least, so the rings keep pace."""
        heads = self._own.extents[:, 0].copy()
        by_rank: list[list[Tensors]] = [[] for _ in heads]
        for segment in segments:
            length, envs = segment["valid"].shape
            if (rows := (length + 1) * envs + len(segment["final.0"])) > self._own.rows:
                raise BadInput(
                    f"A segment of {length * envs:,} steps does not fit one rank's shard. "
                    "Raise algo.replay_steps, or start fewer ranks."
                )
            by_rank[rank := int(heads.argmin())].append(segment)
            heads[rank] += rows + np.size(segment.get(f"{HINDSIGHT}valid", ()))
        return by_rank

    def take_increment(self) -> Tensors | None:
        _broadcast(self._group, "take_increment")
        parts = [self._own.take_increment(), *(part for (part,) in _replies(self._group))]
        return {name: array for part in parts if part for name, array in part.items()} or None

    def apply_increment(self, increment: Tensors) -> None:
        for rank in range(1, self._group.size):
            self._group.send(rank, "apply_increment", self._own.needed_by(rank, increment))
        self._own.apply_increment(increment)


def _split_in_order(segments: Sequence[Tensors], ranks: int) -> list[list[Tensors]]:
    """Returns each rank's segments. Joined in the order of the ranks, they are one learner's batch.

    The first batch after a change of settings can be short. A rank that it leaves out gets no valid step.
    """
    blank = {**segments[0], "valid": np.zeros_like(segments[0]["valid"])}
    return [[segments[n] for n in part] or [blank] for part in np.array_split(range(len(segments)), ranks)]


def dismiss(group: TorchGroup, status: int, refusal: str | None = None) -> None:
    """Tells the other ranks to exit with this status."""
    _broadcast(group, "leave", status, refusal)


def follow(group: TorchGroup) -> tuple[int, str | None]:
    """Carries out rank 0's calls until dismissed. Returns the exit status, and why if the run was refused."""
    trainer: RankTrainer | None = None
    while True:
        match group.receive(0):
            case ["prepare", protocol, stored] if protocol == PROTOCOL:
                trainer = None  # two replays need not fit at once
                record = record_of(RawRecord(*json.loads(stored)))
                trainer = _prepare(group, record)
            case ["leave", status, refusal]:
                return status, refusal
            case call if trainer:
                with explaining_memory(record.config):
                    _carry_out(call, trainer, group)
            case _:
                raise BadInput(_OTHER_VERSION)


def _prepare(group: TorchGroup, record: Record) -> RankTrainer | None:
    """Builds this rank's trainer, and answers rank 0 with its backend or with why it cannot."""
    torch.set_num_threads(threads(record))
    try:
        with explaining_memory(record.config):
            trainer = make_rank_trainer(record, group.size)
    except BadInput as error:
        group.send(0, str(error), None)
        return None
    group.send(0, None, backend(record.config))
    return trainer


def _carry_out(call: list[Any], trainer: RankTrainer, group: TorchGroup) -> None:
    match call:
        case ["join", chosen]:
            group.reduce_on(chosen)
            trainer.join(group)
        case ["update", segments, updates, steps]:
            trainer.update(segments, updates, steps)
        case ["remember", segments]:
            trainer.remember(segments)
        case ["apply_settings", table]:
            trainer.apply_settings(stored_config(json.loads(table)), {})
        case ["expect_demonstrations", rows]:
            trainer.expect_demonstrations(rows)
        case ["add_demonstrations", segments, are_new]:
            trainer.add_demonstrations(segments, are_new)
        case ["imitate", round_]:
            trainer.imitate(round_)
        case ["restore", arrays]:
            trainer.restore(arrays)
        case ["load_weights", arrays]:
            trainer.load_weights(arrays)
        case ["save"] if isinstance(trainer.replay, Shard):
            group.send(0, trainer.replay.save())
        case ["take_increment"] if trainer.replay:
            group.send(0, trainer.replay.take_increment())
        case ["apply_increment", increment] if trainer.replay:
            trainer.replay.apply_increment(increment)
        case _:
            raise BadInput(_OTHER_VERSION)


def _broadcast(group: TorchGroup, *message: Any) -> None:
    for rank in range(1, group.size):
        group.send(rank, *message)


def _replies(group: TorchGroup) -> list[list[Any]]:
    return [group.receive(rank) for rank in range(1, group.size)]
