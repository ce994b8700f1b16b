"""The collecting half of a run's algorithm."""

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.forms import trajectory_format
from mqrl.acting.lanes import JointRows, Lanes, Scribe
from mqrl.acting.player import Player
from mqrl.acting.rollout import Rollout
from mqrl.acting.roster import PolicyEntry
from mqrl.acting.search import Search
from mqrl.acting.search_player import SearchPlayer
from mqrl.acting.trials import SEEDS_BELOW, Trials
from mqrl.config.algorithms import A3cSettings, ArsSettings
from mqrl.config.packages import require
from mqrl.config.replay import AlphaZeroSettings
from mqrl.envs.batch import EnvBatch
from mqrl.envs.games import GameTable
from mqrl.envs.table import Tables
from mqrl.league.cast import Cast
from mqrl.league.match import Match
from mqrl.league.seating import AgainstThePool, ByRoster
from mqrl.roles.equipment import make_actor
from mqrl.roles.forwards import make_forward
from mqrl.run.hall import StoredHall
from mqrl.run.patience import Patience
from mqrl.run.record import Record, require_same_spaces
from mqrl.run.shelf import StoreShelf
from mqrl.store.layout import RunStore
from mqrl.wire.match import JOINT, MatchFormat
from mqrl.wire.rows import RowsFormat
from mqrl.wire.trajectory import TrajectoryFormat


def make_search(record: Record, envs: Tables, rng: np.random.Generator, objects: RunStore | None) -> Search:
    table, settings = envs.tables[0], record.config.algo
    assert isinstance(table, GameTable)
    assert isinstance(settings, AlphaZeroSettings)
    return Search(table, make_forward(record, record.plan, objects, long_lived=True), settings, rng)


def make_player(
    record: Record, envs: EnvBatch | Tables, rng: np.random.Generator, objects: RunStore, patience: Patience
) -> Player:
    """It resets the environments, and refuses any that are not the run's."""
    algo, seed = record.config.algo, int(rng.integers(SEEDS_BELOW))
    if isinstance(envs, Tables) or record.roster:
        envs.reset(seed)
        require_same_spaces(record, envs.spec)
        assert isinstance(envs, Tables)
        return _table_player(record, envs, rng, objects, patience)
    player: Player
    if isinstance(algo, ArsSettings):
        player = Trials(envs, record.plan, algo, rng)
    else:
        actor = make_actor(record, rng, None if isinstance(algo, A3cSettings) else objects, long_lived=True)
        player = rollout = Rollout(envs, actor, trajectory_format(record.policy()), seed)
    require_same_spaces(record, envs.spec)
    if isinstance(algo, A3cSettings):
        require("torch", "An a3c collector")
        from mqrl.algos.a3c import GradientPlayer

        return GradientPlayer(rollout, record.plan, record.config)
    return player


def _table_player(
    record: Record, envs: Tables, rng: np.random.Generator, objects: RunStore, patience: Patience
) -> Player:
    config, roster, form = record.config, record.roster, record.form
    champion = StoredHall(objects, patience, ("acting",)).weights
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
