"""The collecting half of a run with several agents."""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.lanes import JointRows, Lanes, Scribe
from mqrl.acting.player import Player
from mqrl.acting.roster import PolicyEntry
from mqrl.acting.search import Search
from mqrl.acting.search_player import SearchPlayer
from mqrl.config.replay import AlphaZeroSettings
from mqrl.envs.games import GameTable
from mqrl.envs.table import Tables
from mqrl.league.cast import Cast
from mqrl.league.match import Match
from mqrl.league.seating import AgainstThePool, ByRoster
from mqrl.roles.actors import make_actor
from mqrl.roles.forwards import make_forward
from mqrl.run.patience import Patience
from mqrl.run.record import Record
from mqrl.run.stored.champion_cache import ChampionCache
from mqrl.run.stored.shelf import StoreShelf
from mqrl.store.layout import RunStore
from mqrl.wire.match import JOINT, MatchFormat
from mqrl.wire.rows import RowsFormat
from mqrl.wire.trajectory import TrajectoryFormat


def make_search(record: Record, envs: Tables, rng: np.random.Generator, objects: RunStore | None) -> Search:
    table, settings = envs.tables[0], record.config.algo
    assert isinstance(table, GameTable)
    assert isinstance(settings, AlphaZeroSettings)
    return Search(table, make_forward(record, record.plan, objects, long_lived=True), settings, rng)


def table_player(
    record: Record, envs: Tables, rng: np.random.Generator, objects: RunStore, patience: Patience
) -> Player:
    config, roster, form = record.config, record.roster, record.form
    champion = ChampionCache(objects, patience, ("acting",)).weights
    if isinstance(config.algo, AlphaZeroSettings):
        assert isinstance(form, RowsFormat)
        return SearchPlayer(envs, make_search(record, envs, rng, objects), form, config.algo, champion, rng)

    def actor(entry: PolicyEntry) -> Actor:
        return make_actor(record, rng, objects, long_lived=True, entry=entry)

    assert isinstance(form, MatchFormat)
    cast = Cast(roster, actor, config.policy_map.capacity, StoreShelf(objects, patience), champion)
    seating = (
        AgainstThePool(record.policy().name, envs.count, rng)
        if config.selfplay.enabled
        else ByRoster(roster, getattr(config.algo, "ensemble", 1), rng)
    )
    joint = form.parts.get(JOINT)
    lanes = {part: own for part, own in form.parts.items() if isinstance(own, TrajectoryFormat)}
    scribe: Scribe = JointRows(joint, record.spec) if isinstance(joint, RowsFormat) else Lanes(lanes)
    return Match(envs, roster, cast, seating, scribe, config.collector.segment_steps)
