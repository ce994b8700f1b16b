"""The learning half of a run with several agents."""

from mqrl.algorithms.alphazero.trainer import AlphaZeroTrainer, SearchTrainer
from mqrl.algorithms.maddpg.trainer import MaddpgTrainer
from mqrl.multiagent.league import OpponentPool
from mqrl.multiagent.trainer import MultiAgentTrainer, Population
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.run.stored.champions import ChampionCache
from mqrl.run.stored.policies import StoredPolicies
from mqrl.store.layout import PARTS, RunStore
from mqrl.training.gpu.device import choose_device
from mqrl.training.host import keep_freed_memory
from mqrl.wire.multiagent import JOINT, MultiAgentSchema, TableSchema


def make_table_trainer(
    record: Record, objects: RunStore, retrier: Retrier
) -> MultiAgentTrainer | SearchTrainer:
    config, mapping, schema = record.config, record.mapping, record.schema
    device, champions = (
        choose_device(config.learner.device),
        ChampionCache(objects, retrier, tuple(PARTS["versions"])),
    )
    keep_freed_memory()
    if isinstance(schema, TableSchema):
        return SearchTrainer(AlphaZeroTrainer(record.net_spec, schema.columns, config, device), champions)
    assert isinstance(schema, MultiAgentSchema)
    if isinstance(joint := schema.parts.get(JOINT), TableSchema):
        return MultiAgentTrainer(
            MaddpgTrainer(mapping, list(record.spec.agents), joint.columns, config, device), mapping, None
        )
    pool = OpponentPool(config.selfplay, champions) if config.selfplay.enabled else None
    return MultiAgentTrainer(Population(mapping, config, StoredPolicies(objects, retrier)), mapping, pool)
