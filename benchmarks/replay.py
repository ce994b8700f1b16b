"""Measures the replay: the share of an update that priorities take, and the memory of Pong steps."""

import gc
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from mqrl.acting.rollout import Rollout
from mqrl.envs.make import make_batch
from mqrl.run.actors import make_actor, make_trainer
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.training.gpu.runner import Runner
from mqrl.training.off_policy import Transitions
from mqrl.training.replay.buffer import Replay

FULL_STEPS = 1_000_000
PONG_STEPS = 100_000
MAX_SHARE = 0.2
MAX_PONG_GB = 2.0


def random_play(target: str, **settings: Any) -> tuple[Record, Any, Iterator[dict[str, np.ndarray]]]:
    """A `dqn` run, its trainer, and the segments of its warm-up."""
    config = load_config(target, {"algo.name": "dqn", "algo.replay_steps": FULL_STEPS, **settings})
    envs = make_batch(config, config.collector.envs)
    envs.reset(0)
    record, trainer = Record.first(config, envs.spec), make_trainer(Record.first(config, envs.spec))
    actor = make_actor(record)
    actor.load(trainer.weights()["acting"])
    rollout = Rollout(envs, actor, record.schema, 0)
    return record, trainer, iter(lambda: rollout.record(lambda: False), None)


def priorities() -> bool:
    """With the default network and minibatch, which are small, and so the hardest case."""
    _, trainer, segments = random_play(
        "CartPole-v1", **{"collector.envs": 1024, "collector.segment_steps": 32}
    )
    while trainer.replay.steps < FULL_STEPS:
        trainer.remember([next(segments)])
    rng, replay_s, whole_s = np.random.default_rng(0), [], []
    for _ in range(1000):
        started = time.perf_counter()
        sample = trainer.replay.sample(trainer.settings.minibatch_size, rng, 0.4)
        sampled = time.perf_counter()
        error = (
            trainer.learn(Transitions.named(Runner(torch.device("cpu")).tensors(sample.arrays())))["error"]
            .abs()
            .numpy()
        )
        learned = time.perf_counter()
        trainer.replay.reprioritize(sample.row, error)
        whole_s.append(time.perf_counter() - started)
        replay_s.append(whole_s[-1] - (learned - sampled))
    part, whole = statistics.median(replay_s), statistics.median(whole_s)
    print(
        f"At {trainer.replay.steps:,} steps, sampling and updating priorities take {1e3 * part:.2f} ms of a "
        f"gradient step's {1e3 * whole:.2f} ms: {part / whole:.0%} (target: under {MAX_SHARE:.0%})"
    )
    return part / whole < MAX_SHARE


def pong() -> bool:
    record, _, segments = random_play("ALE/Pong-v5", **{"algo.prioritized": False})
    next(segments)
    gc.collect()
    before = psutil.Process().memory_info().rss
    settings = record.config.replay.model_copy(update={"replay_steps": PONG_STEPS})
    replay = Replay(record.net_spec, settings)
    while replay.steps < PONG_STEPS:
        replay.add(next(segments))
    gc.collect()
    used = psutil.Process().memory_info().rss - before
    million_gb = used * FULL_STEPS / replay.steps / 1e9
    print(
        f"{replay.steps:,} Pong steps of random play add {used / 1e6:.0f} MB of resident memory, so "
        f"a million would take at most {million_gb:.2f} GB (target: under {MAX_PONG_GB:g})"
    )
    return million_gb < MAX_PONG_GB


def main() -> int:
    parts = {"priorities": priorities, "pong": pong}
    parser = parser_of("replay", __doc__)
    add_names(parser, "part", parts)
    names = parser.parse_args().names or parts
    torch.set_num_threads(1)
    met = [parts[name]() for name in names]
    print(f"Hardware: {machine.hardware()}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
