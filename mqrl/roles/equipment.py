"""The actor and the environments of a role that plays."""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.critic_actor import CriticActor
from mqrl.acting.forward import Forward, NumpyForward
from mqrl.acting.q_actor import QActor
from mqrl.config.replay import CriticSettings, DqnSettings
from mqrl.errors import BadInput
from mqrl.run.record import Record
from mqrl.wire.spaces import EnvSpec


def make_actor(record: Record, rng: np.random.Generator | None = None) -> Actor:
    forward: Forward
    if record.plan.is_mlp and record.config.collector.backend == "auto":
        forward = NumpyForward(record.plan)
    else:
        from mqrl.nets.choose import TorchForward, make_network

        forward = TorchForward(make_network(record.plan, record.config.import_dirs))
    algo = record.config.algo
    kind = (
        QActor
        if isinstance(algo, DqnSettings)
        else CriticActor
        if isinstance(algo, CriticSettings)
        else Actor
    )
    return kind(record.plan, forward, rng or np.random.default_rng())


def require_same_spaces(record: Record, found: EnvSpec) -> None:
    if differences := record.spec.differences(found):
        listed = "".join(f"\n  {line[:400]}" for line in differences)
        raise BadInput(
            f"The environment here differs from the run's (run -> here):{listed}\n"
            "Use the same code and env settings everywhere, or start another run."
        )
