"""The collecting half of a run with several agents.

The collecting half of a run's algorithm.
"""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.rollout import Rollout, Sampler
from mqrl.algorithms.alphazero.search import Search
from mqrl.algorithms.alphazero.self_play import SelfPlay
from mqrl.algorithms.ars.rollout import SEEDS_BELOW, PerturbationRollout
from mqrl.algorithms.schemas import trajectory_schema
from mqrl.config.algo import A3cSettings, AlphaZeroSettings, ArsSettings
from mqrl.config.packages import require
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.openspiel import OpenSpielEnv
from mqrl.multiagent.mapping import PolicyEntry
from mqrl.multiagent.policy_map import ActorCache
from mqrl.multiagent.rollout import AgainstThePool, ByRoster, MultiAgentRollout
from mqrl.multiagent.trajectories import JointRows, Lanes, Scribe
from mqrl.run.actors import make_actor, make_forward
from mqrl.run.record import Record, require_same_spaces
from mqrl.run.retry import Retrier
from mqrl.run.stored.champions import ChampionCache
from mqrl.run.stored.policies import StoredPolicies
from mqrl.store.layout import RunStore
from mqrl.wire.multiagent import JOINT, MultiAgentSchema, TableSchema
from mqrl.wire.trajectory import TrajectorySchema


def make_search(
    record: Record, envs: MultiAgentBatch, rng: np.random.Generator, objects: RunStore | None
) -> Search:
    table, settings = envs.tables[0], record.config.algo
    assert isinstance(table, OpenSpielEnv)
    assert isinstance(settings, AlphaZeroSettings)
    return Search(table, make_forward(record, record.net_spec, objects, long_lived=True), settings, rng)


def table_player(
    record: Record, envs: MultiAgentBatch, rng: np.random.Generator, objects: RunStore, retrier: Retrier
) -> Sampler:
    config, mapping, schema = record.config, record.mapping, record.schema
    champion = ChampionCache(objects, retrier, ("acting",)).weights
    if isinstance(config.algo, AlphaZeroSettings):
        assert isinstance(schema, TableSchema)
        return SelfPlay(envs, make_search(record, envs, rng, objects), schema, config.algo, champion, rng)

    def actor(entry: PolicyEntry) -> Actor:
        return make_actor(record, rng, objects, long_lived=True, entry=entry)

    assert isinstance(schema, MultiAgentSchema)
    cast = ActorCache(mapping, actor, config.policy_map.capacity, StoredPolicies(objects, retrier), champion)
    seating = (
        AgainstThePool(record.policy().name, envs.count, rng)
        if config.selfplay.enabled
        else ByRoster(mapping, getattr(config.algo, "ensemble", 1), rng)
    )
    joint = schema.parts.get(JOINT)
    lanes = {part: own for part, own in schema.parts.items() if isinstance(own, TrajectorySchema)}
    scribe: Scribe = JointRows(joint, record.spec) if isinstance(joint, TableSchema) else Lanes(lanes)
    return MultiAgentRollout(envs, mapping, cast, seating, scribe, config.collector.segment_steps)


def make_sampler(
    record: Record,
    envs: EnvBatch | MultiAgentBatch,
    rng: np.random.Generator,
    objects: RunStore,
    retrier: Retrier,
) -> Sampler:
    """It resets the environments, and refuses any that are not the run's."""
    algo, seed = record.config.algo, int(rng.integers(SEEDS_BELOW))
    if isinstance(envs, MultiAgentBatch) or record.mapping:
        envs.reset(seed)
        require_same_spaces(record, envs.spec)
        assert isinstance(envs, MultiAgentBatch)

        return table_player(record, envs, rng, objects, retrier)
    player: Sampler
    if isinstance(algo, ArsSettings):
        player = PerturbationRollout(envs, record.net_spec, algo, rng)
    else:
        actor = make_actor(record, rng, None if isinstance(algo, A3cSettings) else objects, long_lived=True)
        player = rollout = Rollout(envs, actor, trajectory_schema(record.policy()), seed)
    require_same_spaces(record, envs.spec)
    if isinstance(algo, A3cSettings):
        require("torch", "An a3c collector")
        from mqrl.algorithms.a3c.trainer import GradientSampler

        return GradientSampler(rollout, record.net_spec, record.config)
    return player
