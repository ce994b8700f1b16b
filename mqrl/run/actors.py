"""Builds a run's actors, samplers and trainer, by asking its algorithm."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.forward import Forward
from mqrl.acting.rollout import SEEDS_BELOW, Sampler
from mqrl.algorithms.interface import Run
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.processes import ProcessAgents, ProcessCopies
from mqrl.multiagent.mapping import PolicyEntry
from mqrl.run.forward import make_forward
from mqrl.run.record import Record, require_same_spaces
from mqrl.run.retry import Retrier
from mqrl.run.stored.champions import ChampionCache
from mqrl.run.stored.policies import StoredPolicies
from mqrl.store.layout import PARTS, RunStore
from mqrl.training.host import keep_freed_memory, require_room, usable_cores

if TYPE_CHECKING:
    from mqrl.training.interface import Trainable

MOST_SCORING_COPIES = 32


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


def make_envs(
    record: Record, count: int, slot: int, on_progress: Callable[[], None], *, collecting: bool = False
) -> EnvBatch | MultiAgentBatch:
    """Returns so many copies of the run's environment. A single one needs no process but the caller's.

    Only for `collecting` may EnvPool stand in, so that a score is always that of the task itself.
    """
    from mqrl.envs.make import make_batch  # a policy loads without Gymnasium

    config = record.config
    if config.collector.vector != "process" or count == 1:
        return make_batch(config, count, slot, pooled=collecting, on_progress=on_progress)
    check = functools.partial(require_same_spaces, record)
    copies = ProcessCopies(config, record.spec, count, slot, check, on_progress)
    together = collecting and not config.is_paced
    return ProcessAgents(copies, on_progress, together=together) if record.spec.agents else copies


def check_envs(record: Record, envs: EnvBatch | MultiAgentBatch) -> None:
    """Refuses copies that are not the run's. Those with processes are checked as each starts."""
    if not isinstance(envs, ProcessCopies):
        envs.reset(0)
        require_same_spaces(record, envs.spec)


def scoring_copies(record: Record, episodes: int, *, capped: bool) -> int:
    """Returns how many copies are to play so many episodes. `capped` is for a run's own evaluator."""
    config, probed = record.config, record.spec.probed or {}
    most = config.collector.envs
    if config.collector.vector == "process" and "load" in probed and not probed["takes_index"]:
        by_cores = round(usable_cores() / max(probed["load"], 1e-3))
        most = max(most, min(by_cores, probed["fit_in_memory"], MOST_SCORING_COPIES))
    if cap := config.autoscale.max_copies:
        most = min(most, max(cap - (config.copies_for_collectors or 0), 1) if capped else cap)
    return min(episodes, most)


def make_sampler(
    record: Record,
    envs: EnvBatch | MultiAgentBatch,
    rng: np.random.Generator,
    objects: RunStore,
    retrier: Retrier,
    slot: int = 0,
    on_progress: Callable[[], None] = lambda: None,
) -> Sampler:
    """Returns what plays a collector's environments. It refuses any that are not the run's."""
    run, seed = run_of(record, objects, retrier, long_lived=True), int(rng.integers(SEEDS_BELOW))
    if isinstance(envs, MultiAgentBatch) or record.spec.agents:  # the spaces are known only after a reset
        envs.reset(seed)
        require_same_spaces(record, envs.spec)
    sampler = record.algorithm.make_sampler(run, envs, rng, seed)
    require_same_spaces(record, envs.spec)
    if record.config.start.controller and not isinstance(envs, MultiAgentBatch):
        from mqrl.run.demos.sampler import DemonstratingSampler  # a policy loads without Gymnasium

        again = functools.partial(record.algorithm.make_sampler, run, envs, rng)
        return DemonstratingSampler(record, envs, rng, sampler, again, slot, on_progress)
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
