"""The segments that `benchmarks.learner` trains on. Run this module to record them afresh."""

import contextlib
import json
from pathlib import Path

import msgpack
import numpy as np

from benchmarks.mqrl_runs import PLAIN_SAC
from mqrl.acting.rollout import Rollout
from mqrl.config.settings import Config
from mqrl.run.actors import make_actor, make_trainer
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.wire.segment import Segment, decode, encode
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors

FOLDER = Path(__file__).with_name("recorded")
SEGMENTS = 4
MAX_SEGMENT_BYTES = 64 << 20

_SAC = {
    **PLAIN_SAC, "algo.name": "sac", "collector.envs": 8, "collector.segment_steps": 8,
    "algo.batch_steps": 64,
}  # fmt: skip
_W4 = {
    "collector.envs": 8, "collector.segment_steps": 32, "algo.batch_steps": 256, "algo.epochs": 1,
    "algo.minibatches": 1,
}  # fmt: skip
WORKLOADS = {"sac": ("Pendulum-v1", _SAC), "w4": ("ALE/Pong-v5", _W4)}


def configure(name: str, settings: dict[str, object]) -> Config:
    target, own = WORKLOADS[name]
    return load_config(target, {**own, **settings})


def load(name: str) -> tuple[EnvSpec, list[Tensors]]:
    spaces, messages = msgpack.unpackb((FOLDER / f"{name}.msgpack").read_bytes())
    return EnvSpec.from_json(json.loads(spaces)), [decode(m, MAX_SEGMENT_BYTES).arrays for m in messages]


def record(name: str) -> None:
    """As a collector plays them with a run's first weights."""
    from mqrl.envs.make import make_batch

    config = configure(name, {"learner.device": "cpu", "collector.backend": "torch"})
    with contextlib.closing(make_batch(config, config.collector.envs)) as envs:
        envs.reset(0)
        run = Record.first(config, envs.spec)
        actor = make_actor(run, np.random.default_rng(0))
        actor.load(make_trainer(Record.first(config, envs.spec)).weights()["acting"])
        rollout = Rollout(envs, actor, run.schema, 0)
        rollout.begin(0, 1)
        messages = [encode(Segment(0, 0, rollout.record(lambda: False))) for _ in range(SEGMENTS)]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.msgpack").write_bytes(msgpack.packb([json.dumps(run.spec.to_json()), messages]))


if __name__ == "__main__":
    for workload in WORKLOADS:
        record(workload)
