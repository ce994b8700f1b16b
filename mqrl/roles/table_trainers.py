"""The learning half of a run with several agents."""

from mqrl.algos.allocator import keep_freed_memory
from mqrl.algos.alphazero import AlphaZero
from mqrl.algos.gpu.device import choose_device
from mqrl.algos.maddpg import Maddpg
from mqrl.league.match_trainer import MatchTrainer
from mqrl.league.pool import Pool
from mqrl.league.population import Population
from mqrl.league.search_trainer import SearchTrainer
from mqrl.run.patience import Patience
from mqrl.run.record import Record
from mqrl.run.stored.champion_cache import ChampionCache
from mqrl.run.stored.shelf import StoreShelf
from mqrl.store.layout import PARTS, RunStore
from mqrl.wire.match import JOINT, MatchFormat
from mqrl.wire.rows import RowsFormat


def make_table_trainer(record: Record, objects: RunStore, patience: Patience) -> MatchTrainer | SearchTrainer:
    config, roster, form = record.config, record.roster, record.form
    device, hall = (
        choose_device(config.learner.device),
        ChampionCache(objects, patience, tuple(PARTS["versions"])),
    )
    keep_freed_memory()
    if isinstance(form, RowsFormat):
        return SearchTrainer(AlphaZero(record.plan, form.columns, config, device), hall)
    assert isinstance(form, MatchFormat)
    if isinstance(joint := form.parts.get(JOINT), RowsFormat):
        return MatchTrainer(
            Maddpg(roster, list(record.spec.agents), joint.columns, config, device), roster, None
        )
    pool = Pool(config.selfplay, hall) if config.selfplay.enabled else None
    return MatchTrainer(Population(roster, config, StoreShelf(objects, patience)), roster, pool)
