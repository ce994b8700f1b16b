"""Whether a run divides among its ranks, and one rank's trainer if it does.

A rank other than 0. It does what the leader says, and needs neither Redis nor the store.
"""

import json
import os
from dataclasses import replace
from typing import Any

import torch

from mqrl.algorithms import BUILT_IN, names_where
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.learner.loop import threads
from mqrl.learner.ranks.group import PROTOCOL, TorchGroup
from mqrl.run.catalog import RawRecord
from mqrl.run.record import Record, record_of
from mqrl.training.gpu.device import choose_device, explaining_memory
from mqrl.training.host import keep_freed_memory, require_room
from mqrl.training.off_policy import OffPolicyTrainer
from mqrl.training.on_policy import Trainer

SEGMENTS_A_SHARD = 3


def require_divisible(record: Record, ranks: int) -> None:
    config = record.config
    if not (config.algo.name in BUILT_IN and record.algorithm.sends_trajectories):
        others = names_where(lambda algorithm: algorithm.sends_trajectories)
        raise BadInput(
            f"{config.algo.name} cannot be trained by several ranks; {others} can. "
            "Start this run's learner with `mqrl learner`."
        )
    if record.mapping:
        raise BadInput(
            "Several ranks cannot train a run with several agents. Start its learner with `mqrl learner`."
        )
    if fault := (_replay_fault if config.replay else _batch_fault)(config, ranks):
        raise BadInput(f"{fault} `mqrl init` with --set changes a run's settings.")


def make_share(record: Record, ranks: int) -> Trainer | OffPolicyTrainer:
    """With a replay of its share of the steps, and on a GPU of its own."""
    config = record.config
    if backend(config) == "nccl":
        local, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local >= gpus:
            raise BadInput(
                f"Each rank needs a GPU of its own, and this host has {gpus}. "
                "Lower --nproc-per-node, or set learner.device=cpu."
            )
        torch.cuda.set_device(local)
    if replay := config.replay:  # a host's ranks share its memory
        here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        require_room(
            record.algorithm.replay_bytes(record.policies, record.schema) * here // ranks, replay.replay_steps
        )
        shard = replay.model_copy(update={"replay_steps": replay.replay_steps // ranks})
        record = replace(record, config=config.model_copy(update={"algo": shard}))
    keep_freed_memory()
    return record.algorithm.make_policy_trainer(record.policy(), choose_device(config.learner.device))


def backend(config: Config) -> str:
    return "nccl" if choose_device(config.learner.device).type == "cuda" else "gloo"


def _batch_fault(config: Config, ranks: int) -> str | None:
    batch, segment, collector = config.batch_size, config.segment_size, config.collector
    if batch % (ranks * segment) == 0:
        return None
    if config.staleness.lockstep:
        count = collector.count or 1
        return (
            f"A lockstep batch of {count} segments does not divide among {ranks} ranks. "
            f"Set collector.count to {_multiples(count, ranks)}."
        )
    shorter, rest = divmod(batch, ranks * collector.envs)
    other_way = f", or collector.segment_steps to {shorter}" if shorter and not rest else ""
    if batch != config.algo.batch_steps:  # the batch is one segment, and would shrink along with it
        other_way = ""
    return (
        f"A batch of {batch:,} steps does not divide among {ranks} ranks, which each take whole segments of "
        f"{segment:,}. Set algo.batch_steps to {_multiples(batch, ranks * segment)}{other_way}."
    )


def _replay_fault(config: Config, ranks: int) -> str | None:
    assert config.replay
    size, least = config.replay.minibatch_size, SEGMENTS_A_SHARD * config.segment_size * ranks
    if size % ranks:
        return (
            f"A minibatch of {size:,} samples does not divide among {ranks} ranks. "
            f"Set algo.minibatch_size to {_multiples(size, ranks)}."
        )
    if config.replay.replay_steps < least:
        return (
            f"Each of {ranks} ranks' shards must hold {SEGMENTS_A_SHARD} segments. Set algo.replay_steps to "
            f"{least} or more, or make segments smaller."
        )
    return None


def _multiples(value: int, unit: int) -> str:
    """Those on either side."""
    below = value - value % unit
    return f"{below} or {below + unit}" if below else str(unit)


def follow(group: TorchGroup) -> tuple[int, str | None]:
    """Returns the exit status that it was dismissed with, and the reason if the run was refused."""
    trainer: Any = None
    while True:
        match group.receive(0):
            case ["prepare", protocol, stored] if protocol == PROTOCOL:
                trainer = None  # two replays need not fit at once
                record = record_of(RawRecord(*json.loads(stored)))
                trainer = _prepare(group, record)
            case ["join", chosen]:
                group.reduce_on(chosen)
                trainer.join(group)
            case ["update" | "remember" | "restore" | "load_weights" as call, *arguments]:
                with explaining_memory(record.config):
                    getattr(trainer, call)(*arguments)
            case ["save"]:
                group.send(0, trainer.replay.save())
            case ["take_increment"]:
                group.send(0, trainer.replay.take_increment())
            case ["apply_increment", increment]:
                trainer.replay.apply_increment(increment)
            case ["leave", status, refusal]:
                return status, refusal
            case _:
                raise BadInput("Rank 0 runs another version of mqrl. Install the same one on every host.")


def _prepare(group: TorchGroup, record: Record) -> Any:
    torch.set_num_threads(threads(record))
    try:
        with explaining_memory(record.config):
            trainer = make_share(record, group.size)
    except BadInput as error:
        group.send(0, str(error), None)
        return None
    group.send(0, None, backend(record.config))
    return trainer
