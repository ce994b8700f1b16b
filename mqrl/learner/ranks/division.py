"""Whether a run can be divided among several ranks, and one rank's trainer if it can."""

import os
from dataclasses import replace

import torch

from mqrl.algorithms import BUILT_IN, names_where
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.run.record import Record
from mqrl.training.gpu.device import choose_device
from mqrl.training.host import keep_freed_memory, require_room
from mqrl.training.off_policy import OffPolicyTrainer
from mqrl.training.on_policy import Trainer

MIN_SHARD_SEGMENTS = 3

RankTrainer = Trainer | OffPolicyTrainer


def require_divisible(record: Record, ranks: int) -> None:
    """Raises BadInput, with the setting to change, unless so many ranks can train the run."""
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


def make_rank_trainer(record: Record, ranks: int) -> RankTrainer:
    """Returns this rank's trainer, with its share of the replay and, if it uses one, a GPU of its own."""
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
    """Returns the torch.distributed backend on which this rank would reduce gradients."""
    return "nccl" if choose_device(config.learner.device).type == "cuda" else "gloo"


def _batch_fault(config: Config, ranks: int) -> str | None:
    """Returns why the ranks cannot each take the same number of whole segments, or None if they can."""
    batch, segment, collector = config.batch_size, config.segment_size, config.collector
    if batch % (ranks * segment) == 0 or config.is_paced:  # whose segments come in any size
        return None
    if config.staleness.lockstep:
        count = collector.count or 1
        return (
            f"A lockstep batch of {count} segments does not divide among {ranks} ranks. "
            f"Set collector.count to {_multiples(count, ranks)}."
        )
    shorter, rest = divmod(batch, ranks * collector.envs)
    # A batch that is not algo.batch_steps is one segment, and would shrink along with it.
    can_shorten = shorter and not rest and batch == config.algo.batch_steps
    other_way = f", or collector.segment_steps to {shorter}" if can_shorten else ""
    return (
        f"A batch of {batch:,} steps does not divide among {ranks} ranks, which each take whole segments of "
        f"{segment:,}. Set algo.batch_steps to {_multiples(batch, ranks * segment)}{other_way}."
    )


def _replay_fault(config: Config, ranks: int) -> str | None:
    """Returns why the minibatch or the replay cannot be split among the ranks, or None if both can."""
    assert config.replay
    size, least = config.replay.minibatch_size, MIN_SHARD_SEGMENTS * config.segment_size * ranks
    if size % ranks:
        return (
            f"A minibatch of {size:,} samples does not divide among {ranks} ranks. "
            f"Set algo.minibatch_size to {_multiples(size, ranks)}."
        )
    if config.replay.replay_steps < least:
        return (
            f"Each of {ranks} ranks' shards must hold {MIN_SHARD_SEGMENTS} segments. "
            f"Set algo.replay_steps to {least} or more, or make segments smaller."
        )
    return None


def _multiples(value: int, unit: int) -> str:
    """Names the multiples of `unit` on either side of `value`."""
    below = value - value % unit
    return f"{below} or {below + unit}" if below else str(unit)
