"""The sampler of a run with several agents: who plays each agent, and how their moves become a segment."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from mqrl.acting.paced_rollout import ENDLESS_STEPS, EpisodeSample
from mqrl.acting.rollout import FirstRound
from mqrl.acting.trajectories import build_trajectory
from mqrl.config.settings import Config
from mqrl.envs.metrics import Numbers
from mqrl.envs.multiagent import MultiAgentBatch, stack_observations
from mqrl.errors import Missing
from mqrl.multiagent.episode import (
    AgentStep,
    Assignment,
    MultiAgentEpisode,
    PolicyId,
    choose_actions,
)
from mqrl.multiagent.league import points
from mqrl.multiagent.mapping import PolicyMapping
from mqrl.multiagent.policy_map import ActorCache
from mqrl.wire.multiagent import JOINT
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

OPPONENTS_A_SEGMENT = 4  # drawn for a segment's new games; each one adds a forward pass to every step

Rows = dict[str, list[tuple[float, float]]]  # of a segment's `episodes`, `returns` and `outcomes`

_ONLY_COUNTED: tuple[Rows, Numbers] = {"episodes": [(0, 0)]}, {}


class Matchmaker(Protocol):
    """Decides who plays each agent in a collector's next episode, and whose moves are learned from."""

    def begin(self, acting: Tensors) -> None:
        """Prepares for a segment with the acting part of the present version."""

    def assign(self, copy: int) -> Assignment:
        """Returns the assignment for the next episode of this copy."""


class MappedPolicies:
    """Gives each agent its mapped policy. Of an ensemble, it draws one member for each episode."""

    def __init__(self, mapping: PolicyMapping, ensemble: int, rng: np.random.Generator) -> None:
        owners = {agent: (entry, n) for entry in mapping.values() for n, agent in enumerate(entry.agents)}
        self._owners, self._ensemble, self._rng = [owners[n] for n in range(len(owners))], ensemble, rng

    def begin(self, acting: Tensors) -> None:
        pass

    def assign(self, copy: int) -> Assignment:
        members = self._rng.integers(self._ensemble, size=len(self._owners)).tolist()
        return Assignment(
            [PolicyId(entry.name, member) for (entry, _), member in zip(self._owners, members, strict=True)],
            [None if e.frozen else (str(e.number), copy * len(e.agents) + n) for e, n in self._owners],
        )


class PoolOpponents:
    """Matches the learner's policy with an opponent from the pool, who stays for a whole game.

    The two swap agents from game to game.
    """

    def __init__(self, policy: str, copies: int, rng: np.random.Generator) -> None:
        self._policy, self._rng = policy, rng
        self._games = list(range(copies))  # so that half of the copies start as either agent

    def begin(self, acting: Tensors) -> None:
        """Draws the segment's opponents. Until there is a champion, the opponent is the present version."""
        pool, odds = acting["orders.opponents"], acting["orders.odds"]
        self._opponents = self._rng.choice(pool, OPPONENTS_A_SEGMENT, p=odds).tolist() if len(pool) else [-1]

    def assign(self, copy: int) -> Assignment:
        self._games[copy] += 1
        champion = int(self._rng.choice(self._opponents))
        ours, theirs = PolicyId(self._policy), PolicyId(self._policy, champion=champion)
        if self._games[copy] % 2:
            return Assignment([ours, theirs], [("0", copy), None])
        return Assignment([theirs, ours], [None, ("0", copy)])


class StepRecorder(Protocol):
    """Turns the steps of many copies into the parts of a segment."""

    def add(
        self, episode: MultiAgentEpisode, completed: dict[int, AgentStep], assignment: Assignment
    ) -> None:
        """Records one step of a copy. `completed` has the moves whose outcome that step showed."""

    def take(self) -> dict[str, Tensors]:
        """Returns the parts of a segment, made of all that was added since the last call."""


class TrajectoryRecorder:
    """Records a trajectory for each policy that learns, with a column for each of its agents in each copy.

    A move joins its column once its outcome is known, which in a turn-based game may be a segment later.
    """

    def __init__(self, schemas: dict[str, TrajectorySchema]) -> None:
        self._schemas = schemas
        self._columns: dict[str, list[list[AgentStep]]] = {}  # by part

    def add(
        self, episode: MultiAgentEpisode, completed: dict[int, AgentStep], assignment: Assignment
    ) -> None:
        for agent, move in completed.items():
            if place := assignment.columns[agent]:
                part, column = place
                if part not in self._columns:
                    self._columns[part] = [[] for _ in range(self._schemas[part].envs)]
                self._columns[part][column].append(move)

    def take(self) -> dict[str, Tensors]:
        parts, self._columns = self._columns, {}
        return {
            part: build_trajectory(parts[part], self._schemas[part], stack_observations) for part in parts
        }


class MultiAgentRollout:
    """Moves the agents of whichever copies are ready, until a segment has its steps.

    Episodes, recurrent state and moves whose outcome is still open carry over from one segment to the next.
    """

    def __init__(
        self,
        envs: MultiAgentBatch,
        mapping: PolicyMapping,
        actors: ActorCache,
        matchmaker: Matchmaker,
        recorder: StepRecorder,
        config: Config,
    ) -> None:
        self.episodes = 0
        self.failure: Exception | None = None
        self._envs, self._mapping, self._config = envs, mapping, config
        self._actors, self._matchmaker, self._recorder = actors, matchmaker, recorder
        self._episodes: dict[int, MultiAgentEpisode] = {}  # by copy, of those that are past their reset
        self._ready: list[int] = []
        self._assignments: list[Assignment] = []
        self._sample = EpisodeSample[tuple[Rows, Numbers]](envs.count) if envs.paced else None
        self._round: FirstRound | None = None
        self._taken = [0] * envs.count  # each copy's steps in this segment
        for copy in range(envs.count):
            envs.start_reset(copy)
        self._gather()

    def load(self, acting: Tensors) -> None:
        self._acting = acting
        self._actors.load(acting)

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        self._actors.begin(rank, fleet)
        self._matchmaker.begin(self._acting)
        self._assignments = self._assignments or [self._matchmaker.assign(n) for n in range(self._envs.count)]
        self._full_steps = (length or self._config.collector.segment_steps) * self._envs.count
        if self._envs.arguments.take_news():
            self._round = FirstRound(self._envs.count, self._envs.arguments)
            if self._sample:
                self._sample.forget()

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        self._taken = taken = [0] * self._envs.count
        self._reports: Rows = {"episodes": [], "returns": [], "outcomes": []}
        self._metrics: list[Numbers] = []  # of each row of `episodes`
        while True:
            try:
                actions = self._choose_actions()
            except Missing:  # a stored policy that the learner has long since replaced
                break
            try:
                for copy, own in actions.items():
                    self._envs.start_step(copy, own)
                whole = self._gather()
            except Exception as error:
                self.failure = error
                break
            full = sum(taken) >= self._full_steps or max(taken) == self._config.collector.segment_steps
            if full or not whole or should_end():
                break
        return self._segment() if any(taken) else None

    def _choose_actions(self) -> dict[int, dict[int, Any]]:
        """Returns the ready copies' actions by agent, with one forward pass for each policy."""
        movers: dict[PolicyId, list[tuple[int, int]]] = defaultdict(list)
        for copy in sorted(self._ready):
            for agent in self._episodes[copy].to_move:
                movers[self._assignments[copy].players[agent]].append((copy, agent))
        self._actors.make_room_for(len(movers))
        actors = [self._actors[player] for player in movers]  # before any moves, since fetching may fail
        actions: dict[int, dict[int, Any]] = {copy: {} for copy in sorted(self._ready)}
        for actor, places in zip(actors, movers.values(), strict=True):
            chosen = choose_actions(actor, [self._episodes[copy].agents[agent] for copy, agent in places])
            for (copy, agent), action in zip(places, chosen, strict=True):
                actions[copy][agent] = action
        self._ready = []
        return actions

    def _gather(self) -> bool:
        """Records the copies' results. Returns False if one was lost, whose columns must then end here."""
        whole = True
        for copy, result in self._envs.results():
            episode = self._episodes.get(copy)
            if self._sample and (result is None or (episode and episode.length == ENDLESS_STEPS)):
                self._sample.excuse(copy)
            if result is None:
                whole &= not self._taken[copy]
                self._ready = [other for other in self._ready if other != copy]
                self._episodes.pop(copy, None)
                self._envs.start_reset(copy)
            elif episode is None:
                self._episodes[copy] = MultiAgentEpisode(self._envs.copies[copy], result)
                self._ready.append(copy)
                if self._sample:
                    self._sample.start(copy, is_outdated=copy in self._envs.arguments.behind)
            else:
                self._recorder.add(episode, episode.advance(result), self._assignments[copy])
                self._taken[copy] += 1
                if episode.to_move:
                    self._ready.append(copy)
                else:
                    self._finish(copy)
        return whole

    def _finish(self, copy: int) -> None:
        """Reports a copy's episode, and starts its next."""
        episode, assignment = self._episodes.pop(copy), self._assignments[copy]
        rows = self._rows_of(episode, assignment)
        learners = itertools.compress(episode.agents, assignment.columns)
        metrics = self._envs.info.metrics.of(*(state.tally for state in learners))
        self._reports["outcomes"] += rows.pop("outcomes")
        if self._sample:
            self._sample.finish(copy, (rows, metrics))
        elif self._round is None or self._round.counts(copy):
            self.episodes += 1
            self._report(rows, metrics)
        else:
            self._report(*_ONLY_COUNTED)
        self._assignments[copy] = self._matchmaker.assign(copy)
        self._envs.start_reset(copy)

    def _report(self, rows: Rows, metrics: Numbers) -> None:
        self._metrics += [metrics] * len(rows["episodes"])
        for name, own in rows.items():
            self._reports[name] += own

    def _rows_of(self, episode: MultiAgentEpisode, assignment: Assignment) -> Rows:
        """Returns a finished episode's returns, and its outcome against any champion."""
        rows: Rows = {name: [] for name in self._reports}
        # An infinite reward costs its own segment, not also the later one in which its episode ends.
        if not math.isfinite(sum(state.total for state in episode.agents)):
            return rows
        ours = episode.mean_return([agent for agent, column in enumerate(assignment.columns) if column])
        if ours is not None:
            rows["episodes"].append((ours, episode.length))
        for state, player, column in zip(episode.agents, *assignment, strict=True):
            entry = self._mapping[player.policy]
            if player.champion >= 0:
                rows["outcomes"].append((player.champion, points(ours or 0.0, state.total)))
            elif state.played and (column or entry.frozen):
                rows["returns"].append((entry.number, state.total))
        return rows

    def _segment(self) -> Tensors:
        """Returns the recorder's parts and the reports as one segment."""
        steps = sum(self._taken)
        for sampled in self._sample.take(steps) if self._sample else ():
            self._report(*sampled or _ONLY_COUNTED)
        self.episodes = self._sample.finished if self._sample else self.episodes
        arrays = {name: np.array(rows, np.float64).reshape(-1, 2) for name, rows in self._reports.items()}
        arrays |= {"steps": np.array(steps, np.int64), "info": self._envs.info.take()}
        arrays |= self._envs.info.metrics.encode(self._metrics)
        names = list(self._mapping)
        for part, own in self._recorder.take().items():
            if part != JOINT and "priority" in own:
                with contextlib.suppress(Missing):  # then the learner's first look sets them
                    self._actors[PolicyId(names[int(part)])].annotate(own)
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
    matchmaker = (
        PoolOpponents(next(iter(mapping)), envs.count, rng)
        if config.selfplay.enabled
        else MappedPolicies(mapping, 1, rng)
    )
    return MultiAgentRollout(envs, mapping, actors, matchmaker, TrajectoryRecorder(schemas), config)
