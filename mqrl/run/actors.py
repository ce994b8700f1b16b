"""Builds a run's actors, samplers and trainer, by asking its algorithm."""

from typing import TYPE_CHECKING

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.forward import Forward
from mqrl.acting.rollout import SEEDS_BELOW, Sampler
from mqrl.algorithms.interface import Run
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.multiagent.mapping import PolicyEntry
from mqrl.run.forward import make_forward
from mqrl.run.record import Record, require_same_spaces
from mqrl.run.retry import Retrier
from mqrl.run.stored.champions import ChampionCache
from mqrl.run.stored.policies import StoredPolicies
from mqrl.store.layout import PARTS, RunStore
from mqrl.training.host import keep_freed_memory, require_room

if TYPE_CHECKING:
    from mqrl.training.interface import Trainable


def run_of(
    record: Record,
    objects: RunStore | None = None,
    retrier: Retrier | None = None,
    *,
    long_lived: bool = False,
    champion_parts: tuple[str, ...] = ("acting",),
) -> Run:
    """Returns the run as its algorithm sees it. Champions and stored policies need a `retrier`."""

    def forward(entry: PolicyEntry) -> Forward:
        return make_forward(record, record.shapes[entry.shape], objects, long_lived=long_lived)

    stored = (objects, retrier) if objects and retrier else None
    champions = stored and ChampionCache(*stored, champion_parts)
    return Run(
        record.spec, record.policies, record.schema, forward, champions, stored and StoredPolicies(*stored)
    )


def make_actor(
    record: Record,
    rng: np.random.Generator | None = None,
    objects: RunStore | None = None,
    *,
    long_lived: bool = False,
    entry: PolicyEntry | None = None,
) -> Actor:
    """Returns an actor without weights for the policy `entry`, or for the run's only policy."""
    run = run_of(record, objects, long_lived=long_lived)
    return record.algorithm.make_actor(run, entry or record.policy(), rng or np.random.default_rng())


def make_sampler(
    record: Record,
    envs: EnvBatch | MultiAgentBatch,
    rng: np.random.Generator,
    objects: RunStore,
    retrier: Retrier,
) -> Sampler:
    """Returns what plays a collector's environments. It refuses any that are not the run's."""
    run, seed = run_of(record, objects, retrier, long_lived=True), int(rng.integers(SEEDS_BELOW))
    if isinstance(envs, MultiAgentBatch) or record.spec.agents:  # the spaces are known only after a reset
        envs.reset(seed)
        require_same_spaces(record, envs.spec)
    sampler = record.algorithm.make_sampler(run, envs, rng, seed)
    require_same_spaces(record, envs.spec)
    return sampler


def make_trainer(
    record: Record, objects: RunStore | None = None, retrier: Retrier | None = None
) -> "Trainable":
    """Returns the trainer of the whole run, on the learner's device."""
    from mqrl.training.gpu.device import choose_device

    config, device = record.config, choose_device(record.config.learner.device)
    keep_freed_memory()
    if config.replay:
        require_room(
            record.algorithm.replay_bytes(record.policies, record.schema), config.replay.replay_steps
        )
    run = run_of(record, objects, retrier, champion_parts=tuple(PARTS["versions"]))
    return record.algorithm.make_trainer(run, device)
