"""Who plays each agent in a collector's next episode, and whose moves are learned from.

The collecting half of a run with several agents: plays its tables, and records segments.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.config.settings import Config
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import Missing
from mqrl.multiagent.episode import MultiAgentEpisode, PolicyId, choose_actions
from mqrl.multiagent.league import points
from mqrl.multiagent.mapping import PolicyMapping
from mqrl.multiagent.policy_map import ActorCache
from mqrl.multiagent.trajectories import Lane, Lanes, Scribe
from mqrl.wire.multiagent import JOINT
from mqrl.wire.tensors import Tensors

HAND = 4  # opponents drawn for a segment's new games; each more is one more forward pass a step


class Lineup(NamedTuple):
    """By agent."""

    sides: list[PolicyId]
    lanes: list[Lane | None]  # None for one who does not learn


class Seating(Protocol):
    def begin(self, acting: Tensors) -> None:
        """Before each segment."""

    def deal(self, table: int) -> Lineup: ...


class MappedPolicies:
    """Each agent has its policy. Of an ensemble, it draws one member for each episode."""

    def __init__(self, mapping: PolicyMapping, ensemble: int, rng: np.random.Generator) -> None:
        places = {agent: (entry, n) for entry in mapping.values() for n, agent in enumerate(entry.agents)}
        self._places, self._ensemble, self._rng = [places[n] for n in range(len(places))], ensemble, rng

    def begin(self, acting: Tensors) -> None:
        pass

    def deal(self, table: int) -> Lineup:
        members = self._rng.integers(self._ensemble, size=len(self._places)).tolist()
        return Lineup(
            [PolicyId(entry.name, member) for (entry, _), member in zip(self._places, members, strict=True)],
            [None if e.frozen else (str(e.number), table * len(e.agents) + n) for e, n in self._places],
        )


class PoolOpponents:
    """The learner's policy has one seat, the other from game to game, and one opponent for a whole game."""

    def __init__(self, policy: str, tables: int, rng: np.random.Generator) -> None:
        self._policy, self._rng = policy, rng
        self._games = list(range(tables))  # so that half of the tables start with either seat

    def begin(self, acting: Tensors) -> None:
        """Until there is a champion, the opponent is the present version."""
        pool, odds = acting["orders.opponents"], acting["orders.odds"]
        self._hand = self._rng.choice(pool, HAND, p=odds).tolist() if len(pool) else [-1]

    def deal(self, table: int) -> Lineup:
        self._games[table] += 1
        sides = [PolicyId(self._policy), PolicyId(self._policy, champion=int(self._rng.choice(self._hand)))]
        lanes: list[Lane | None] = [("0", table), None]
        return Lineup(sides, lanes) if self._games[table] % 2 else Lineup(sides[::-1], lanes[::-1])


class MultiAgentRollout:
    """Episodes, memories and moves whose outcome is still open carry over from one segment to the next."""

    def __init__(
        self,
        envs: MultiAgentBatch,
        mapping: PolicyMapping,
        cast: ActorCache,
        seating: Seating,
        scribe: Scribe,
        ticks: int,
    ) -> None:
        self.episodes = 0
        self.failure: Exception | None = None
        self._envs, self._mapping, self._ticks = envs, mapping, ticks
        self._cast, self._seating, self._scribe = cast, seating, scribe
        self._playing = [MultiAgentEpisode(table, table.reset()) for table in envs.copies]
        self._lineups: list[Lineup] = []

    def load(self, acting: Tensors) -> None:
        self._acting = acting
        self._cast.load(acting)

    def begin(self, rank: int, fleet: int) -> None:
        self._cast.begin(rank, fleet)
        self._seating.begin(self._acting)
        self._lineups = self._lineups or [self._seating.deal(n) for n in range(self._envs.count)]

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        self._steps = 0
        self._reports: dict[str, list[tuple[float, float]]] = {"episodes": [], "returns": [], "outcomes": []}
        for tick in range(self._ticks):
            if tick and should_end():
                break
            try:
                actions = self._decide()
            except Missing:  # a shelved policy that the learner has long since replaced
                break
            try:
                for table, own in enumerate(actions):
                    self._step(table, own)
            except Exception as error:
                self.failure = error
                break
        return self._segment() if self._steps else None

    def _decide(self) -> list[dict[int, Any]]:
        """One forward pass for each side that is to move anywhere."""
        movers: dict[PolicyId, list[tuple[int, int]]] = defaultdict(list)
        for table, (episode, lineup) in enumerate(zip(self._playing, self._lineups, strict=True)):
            for agent in episode.to_move:
                movers[lineup.sides[agent]].append((table, agent))
        self._cast.make_room_for(len(movers))
        actors = [self._cast[side] for side in movers]  # all of them first, as fetching one may fail
        actions: list[dict[int, Any]] = [{} for _ in self._playing]
        for actor, places in zip(actors, movers.values(), strict=True):
            chosen = choose_actions(actor, [self._playing[table].agents[agent] for table, agent in places])
            for (table, agent), action in zip(places, chosen, strict=True):
                actions[table][agent] = action
        return actions

    def _step(self, table: int, actions: dict[int, Any]) -> None:
        episode, lineup = self._playing[table], self._lineups[table]
        self._scribe.note(episode, episode.step(actions), *lineup)
        self._steps += 1
        self._envs.on_progress()
        if not episode.to_move:
            self._report(episode, lineup)
            self._playing[table] = MultiAgentEpisode(episode.env, episode.env.reset())
            self._lineups[table] = self._seating.deal(table)

    def _report(self, episode: MultiAgentEpisode, lineup: Lineup) -> None:
        self.episodes += 1
        # An infinite reward costs its own segment, not also the later one in which its episode ends.
        if not math.isfinite(sum(seat.total for seat in episode.agents)):
            return
        ours = episode.mean_return([agent for agent, lane in enumerate(lineup.lanes) if lane])
        if ours is not None:
            self._reports["episodes"].append((ours, episode.length))
        for seat, side, lane in zip(episode.agents, *lineup, strict=True):
            entry = self._mapping[side.policy]
            if side.champion >= 0:
                self._reports["outcomes"].append((side.champion, points(ours or 0.0, seat.total)))
            elif seat.played and (lane or entry.frozen):
                self._reports["returns"].append((entry.number, seat.total))

    def _segment(self) -> Tensors:
        arrays = {name: np.array(rows, np.float64).reshape(-1, 2) for name, rows in self._reports.items()}
        arrays |= {"steps": np.array(self._steps, np.int64), "info": self._envs.info.take()}
        names = list(self._mapping)
        for part, own in self._scribe.take().items():
            if part != JOINT and "priority" in own:
                with contextlib.suppress(Missing):  # then the learner's first look sets them
                    self._cast[PolicyId(names[int(part)])].annotate(own)
            arrays |= {f"{part}/{name}": array for name, array in own.items()}
        return arrays


def make_rollout(
    config: Config,
    mapping: PolicyMapping,
    schemas: dict[str, Any],
    envs: MultiAgentBatch,
    actors: ActorCache,
    rng: np.random.Generator,
) -> MultiAgentRollout:
    """Returns a rollout that records a trajectory for each policy that learns, in these `schemas`."""
    seating = (
        PoolOpponents(next(iter(mapping)), envs.count, rng)
        if config.selfplay.enabled
        else MappedPolicies(mapping, 1, rng)
    )
    return MultiAgentRollout(envs, mapping, actors, seating, Lanes(schemas), config.collector.segment_steps)
