"""The actor of a role that plays."""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.critic_actor import CriticActor
from mqrl.acting.q_actor import QActor
from mqrl.config.replay import CriticSettings, DqnSettings
from mqrl.roles.forwards import make_forward
from mqrl.run.record import Record
from mqrl.store.layout import RunStore


def make_actor(
    record: Record,
    rng: np.random.Generator | None = None,
    objects: RunStore | None = None,
    *,
    long_lived: bool = False,
) -> Actor:
    forward = make_forward(record, record.plan, objects, long_lived=long_lived)
    kinds = {DqnSettings: QActor, CriticSettings: CriticActor, object: Actor}
    kind = next(kind for settings, kind in kinds.items() if isinstance(record.config.algo, settings))
    return kind(record.plan, forward, rng or np.random.default_rng())
