"""Whether a run divides among its ranks, and one rank's trainer if it does."""

import os

import torch

from mqrl.algos.allocator import require_room
from mqrl.algos.choose import make_trainer
from mqrl.algos.gpu.device import choose_device
from mqrl.algos.off_policy import OffPolicyTrainer
from mqrl.algos.replay.ring import estimated_bytes
from mqrl.algos.trainer import Trainer
from mqrl.config.algorithms import OF_TRAJECTORIES
from mqrl.config.replay import ReplaySettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.run.record import Record

SEGMENTS_A_SHARD = 3


def require_divisible(record: Record, ranks: int) -> None:
    config = record.config
    if config.algo.name not in OF_TRAJECTORIES:
        raise BadInput(
            f"{config.algo.name} cannot be trained by several ranks; {', '.join(OF_TRAJECTORIES)} can. "
            "Start this run's learner with `mqrl learner`."
        )
    if record.roster:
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
    if isinstance(replay := config.replay, ReplaySettings):  # a host's ranks share its memory
        here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        require_room(estimated_bytes(record.plan, replay) * here // ranks, replay.replay_steps)
    trainer = make_trainer(config, record.spec, shards=ranks)
    assert isinstance(trainer, Trainer | OffPolicyTrainer)
    return trainer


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
