"""The actor of a role that plays."""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.critic_actor import CriticActor
from mqrl.acting.forward import Forward, NumpyForward
from mqrl.acting.q_actor import QActor
from mqrl.algos.allocator import return_large_blocks
from mqrl.config.replay import CriticSettings, DqnSettings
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
        from mqrl.nets.choose import TorchForward, make_network

        forward = TorchForward(make_network(record.plan, record.config.import_dirs))
    kinds = {DqnSettings: QActor, CriticSettings: CriticActor, object: Actor}
    kind = next(kind for settings, kind in kinds.items() if isinstance(record.config.algo, settings))
    return kind(record.plan, forward, rng or np.random.default_rng())
