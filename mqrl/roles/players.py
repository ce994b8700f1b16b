"""The collecting half of a run's algorithm."""

import numpy as np

from mqrl.acting.forms import trajectory_format
from mqrl.acting.player import Player
from mqrl.acting.rollout import Rollout
from mqrl.acting.trials import SEEDS_BELOW, Trials
from mqrl.config.algorithms import A3cSettings, ArsSettings
from mqrl.config.packages import require
from mqrl.envs.batch import EnvBatch
from mqrl.envs.table import Tables
from mqrl.roles.actors import make_actor
from mqrl.run.patience import Patience
from mqrl.run.record import Record, require_same_spaces
from mqrl.store.layout import RunStore


def make_player(
    record: Record, envs: EnvBatch | Tables, rng: np.random.Generator, objects: RunStore, patience: Patience
) -> Player:
    """It resets the environments, and refuses any that are not the run's."""
    algo, seed = record.config.algo, int(rng.integers(SEEDS_BELOW))
    if isinstance(envs, Tables) or record.roster:
        envs.reset(seed)
        require_same_spaces(record, envs.spec)
        assert isinstance(envs, Tables)
        from mqrl.roles.table_players import table_player  # a collector of one agent is lighter without

        return table_player(record, envs, rng, objects, patience)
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
