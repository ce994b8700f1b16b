"""Plays an environment of one agent or of several with random legal actions, repeatably."""

import random
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mqrl.acting.random_actor import RandomActor
from mqrl.acting.seats import Episode, decide
from mqrl.envs.batch import EnvBatch
from mqrl.envs.table import Sight, Tables
from mqrl.wire.spaces import EnvSpec


class Seen(NamedTuple):
    """Observations of one agent, or of all the copies of a vector environment."""

    agent: str | None
    spec: EnvSpec
    obs: Sequence[np.ndarray]
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class Moment:
    """What a reset or a step gave. Its arrays are good until the next one."""

    seen: list[Seen]
    rewards: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)  # of the episodes that it ended
    seconds: tuple[float, float] = (0.0, 0.0)  # that the step took: on the clock, and of CPU time

    @property
    def digest(self) -> int:
        arrays = [array for own in self.seen for array in (*own.obs, own.mask) if array is not None]
        return hash((*(a.tobytes() for a in arrays), np.array(self.rewards).tobytes(), len(self.returns)))


def random_play(envs: EnvBatch | Tables, seed: int) -> Iterator[Moment]:
    """The reset, and then each step.

    The global generators are seeded before each, so that a copy that draws from them gets the same numbers
    whatever another has drawn meanwhile.
    """
    seeds, rng = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
    moments = _at_a_table(envs, seed, rng) if isinstance(envs, Tables) else _alone(envs, seed, rng)
    while True:
        seed_globals(int(seeds.integers(2**32)))
        yield next(moments)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _alone(envs: EnvBatch, seed: int, rng: np.random.Generator) -> Iterator[Moment]:
    obs, mask = envs.reset(seed)
    spec, totals = envs.spec, np.zeros(envs.count)
    actor = RandomActor(spec, rng)
    yield Moment([Seen(None, spec, obs, mask)])
    while True:
        action, started = actor.act(obs, mask, actor.blank_state(envs.count)).action, _clocks()
        step = envs.step(action)
        seconds, ended = _since(started), step.terminated | step.truncated
        obs, mask, totals = step.obs, step.mask, totals + np.nan_to_num(step.reward, posinf=0, neginf=0)
        finals = [Seen(None, spec, final[: len(obs)]) for final in step.final]
        yield Moment(
            [Seen(None, spec, obs, mask), *finals], step.reward.tolist(), totals[ended].tolist(), seconds
        )
        totals[ended] = 0


def _at_a_table(envs: Tables, seed: int, rng: np.random.Generator) -> Iterator[Moment]:
    table = envs.tables[0]
    episode = Episode(table, table.reset(seed))
    names, specs = list(table.spec.agents), list(table.spec.agents.values())
    actors = [RandomActor(spec, rng) for spec in specs]

    def seen(sights: Sequence[tuple[int, Sight | None]]) -> list[Seen]:
        return [Seen(names[n], specs[n], *sight) for n, sight in sights if sight]

    yield Moment(seen([(n, episode.seats[n].sight) for n in episode.to_move]))
    while True:
        envs.on_progress()
        actions = {n: decide(actors[n], [episode.seats[n]])[0] for n in episode.to_move}
        started = _clocks()
        moves, returns = episode.step(actions), []
        if not episode.to_move:
            returns = [episode.mean_return(range(len(names))) or 0.0]
            episode = Episode(table, table.reset())
        seconds, sights = _since(started), [(n, episode.seats[n].sight) for n in episode.to_move]
        sights += [(n, move.after and Sight(move.after.obs, None)) for n, move in moves.items() if move.last]
        yield Moment(seen(sights), [move.reward for move in moves.values()], returns, seconds)


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def _since(started: tuple[float, float]) -> tuple[float, float]:
    wall, cpu = _clocks()
    return wall - started[0], cpu - started[1]
