"""An agent's place at a table, and how one actor moves for many of them at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.envs.multiagent import AgentObs, MultiAgentEnv, MultiAgentStep


class PolicyId(NamedTuple):
    """Whose weights play a seat."""

    policy: str
    member: int = 0  # of an ensemble
    champion: int = -1  # a past version; -1 is the present one


@dataclass(slots=True)
class AgentStep:
    obs: AgentObs
    memory: np.ndarray  # before it
    discrete: np.ndarray
    continuous: np.ndarray
    logp: float
    reward: float = 0.0  # all that came before this agent's next turn
    next_obs: AgentObs | None = None  # None if it terminated the agent
    done: bool = False


@dataclass(slots=True)
class AgentState:
    obs: AgentObs | None = None  # while it is to move
    memory: np.ndarray | None = None
    move: AgentStep | None = None  # its latest, until the outcome of that is known
    total: float = 0.0
    played: bool = False


class MultiAgentEpisode:
    """One table's episode. It books each reward to the move that earned it."""

    def __init__(self, table: MultiAgentEnv, opening: MultiAgentStep) -> None:
        self.env, self.length = table, 0
        self.agents = [AgentState() for _ in table.spec.agents]
        self._hear(opening)

    def step(self, actions: dict[int, Any]) -> dict[int, AgentStep]:
        """Returns the moves whose outcome is now known, by agent."""
        news = self.env.step(actions)
        self.length += 1
        return self._hear(news)

    def mean_return(self, agents: Sequence[int]) -> float | None:
        """Of those that took part."""
        totals = [self.agents[agent].total for agent in agents if self.agents[agent].played]
        return sum(totals) / len(totals) if totals else None

    def _hear(self, news: MultiAgentStep) -> dict[int, AgentStep]:
        self.to_move, seats, closed = list(news.to_move), self.agents, {}
        for agent, reward in news.rewards.items():
            seats[agent].total += reward
            if move := seats[agent].move:
                move.reward += reward
        left = news.left if news.to_move else dict.fromkeys(range(len(seats))) | news.left
        for agent, sight in left.items():
            if move := seats[agent].move:
                move.next_obs, move.done, closed[agent] = sight, True, move
            seats[agent].move = seats[agent].memory = seats[agent].obs = None
            seats[agent].played |= agent in news.left
        for agent, sight in news.to_move.items():
            if move := seats[agent].move:
                move.next_obs, closed[agent] = sight, move
            seats[agent].move, seats[agent].obs, seats[agent].played = None, sight, True
        return closed


def choose_actions(actor: Actor, seats: Sequence[AgentState], *, deterministic: bool = False) -> list[Any]:
    """Notes a move in each seat, and returns the actions as the environment takes them."""
    sights, blank = [seat.obs for seat in seats if seat.obs], actor.blank_state(1)[0]
    obs = [np.stack(leaves) for leaves in zip(*(sight.leaves for sight in sights), strict=True)]
    mask = None if sights[0].mask is None else np.stack([sight.mask for sight in sights])  # type: ignore[misc]
    memory = np.array([blank if seat.memory is None else seat.memory for seat in seats], np.float32)
    decision = actor.act(obs, mask, memory, deterministic=deterministic)
    moves = map(AgentStep, sights, memory, decision.discrete, decision.continuous, decision.logp.tolist())
    for seat, move, state in zip(seats, moves, decision.state, strict=True):
        seat.obs, seat.move, seat.memory = None, move, state
    return list(actor.net_spec.env.action.each(decision.action))
