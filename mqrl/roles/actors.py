"""The actor of a role that plays. `mqrl.load` uses it too, so it imports no environment."""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.critic_actor import CriticActor
from mqrl.acting.q_actor import QActor
from mqrl.acting.roster import PolicyEntry
from mqrl.acting.trials import GreedyActor
from mqrl.config.algorithms import ArsSettings
from mqrl.config.replay import CriticSettings, DqnSettings
from mqrl.roles.forwards import make_forward
from mqrl.run.record import Record
from mqrl.store.layout import RunStore

_ACTORS = {DqnSettings: QActor, CriticSettings: CriticActor, ArsSettings: GreedyActor, object: Actor}


def make_actor(
    record: Record,
    rng: np.random.Generator | None = None,
    objects: RunStore | None = None,
    *,
    long_lived: bool = False,
    entry: PolicyEntry | None = None,
) -> Actor:
    entry = entry or record.policy()
    forward = make_forward(record, record.shapes[entry.shape], objects, long_lived=long_lived)
    kind = next(kind for settings, kind in _ACTORS.items() if isinstance(record.config.algo, settings))
    return kind(entry.plan, forward, rng or np.random.default_rng())
