"""The actor of a role that plays."""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.forward import Forward, NumpyForward
from mqrl.algos.allocator import return_large_blocks
from mqrl.run.record import Record


def make_long_lived_actor(record: Record) -> Actor:
    """For a process of mqrl's own, whose allocator it may tune."""
    if not record.plan.is_mlp:
        return_large_blocks()
    return make_actor(record)


def make_actor(record: Record, rng: np.random.Generator | None = None) -> Actor:
    forward: Forward
    if record.plan.is_mlp and record.config.collector.backend == "auto":
        forward = NumpyForward(record.plan)
    else:
        from mqrl.nets.network import Network, TorchForward

        forward = TorchForward(Network(record.plan, record.config.import_dirs))
    return Actor(record.plan, forward, rng or np.random.default_rng())
