"""One episode with several agents: each agent's state, and how an actor chooses actions for many at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.trajectories import Transition
from mqrl.envs.metrics import Tally, add_step
from mqrl.envs.multiagent import AgentObs, MultiAgentEnv, MultiAgentStep, stack_observations

# An agent's move. Its reward is all that came before the agent's next turn.
AgentStep = Transition[AgentObs]


class PolicyId(NamedTuple):
    """Identifies the weights that play an agent."""

    policy: str
    member: int = 0  # of an ensemble
    champion: int = -1  # a past version; -1 is the present one


class Assignment(NamedTuple):
    """Who plays each agent in one episode, and where its moves are recorded. Both lists go by agent."""

    players: list[PolicyId]
    columns: list[
        tuple[str, int] | None
    ]  # a part of the segment and a column of it; None if it does not learn


@dataclass(slots=True)
class AgentState:
    """What an episode remembers about one agent."""

    obs: AgentObs | None = None  # only while it is to move
    memory: np.ndarray | None = None  # its recurrent state
    move: AgentStep | None = None  # its latest move, until the outcome of that is known
    total: float = 0.0  # its return so far
    played: bool = False
    tally: Tally = field(default_factory=dict)  # towards the episode's metrics


class MultiAgentEpisode:
    """An episode of one copy, which credits each reward to the move that earned it.

    `to_move` lists the agents whose turn it is, and is empty once the episode is over.
    """

    def __init__(self, env: MultiAgentEnv, first: MultiAgentStep) -> None:
        self.env, self.length = env, 0
        self.agents = [AgentState() for _ in env.spec.agents]
        self._apply(first)

    def step(self, actions: dict[int, Any]) -> dict[int, AgentStep]:
        """Steps the environment, and returns the moves whose outcome is now known, by agent."""
        return self.advance(self.env.step(actions))

    def advance(self, result: MultiAgentStep) -> dict[int, AgentStep]:
        """Does the same with the result of a step that was taken elsewhere."""
        self.length += 1
        return self._apply(result)

    def mean_return(self, agents: Sequence[int]) -> float | None:
        """Returns the mean return of those of `agents` that took part, or None if none did."""
        totals = [self.agents[agent].total for agent in agents if self.agents[agent].played]
        return sum(totals) / len(totals) if totals else None

    def _apply(self, result: MultiAgentStep) -> dict[int, AgentStep]:
        """Updates the agents' states from a step's result, and returns the moves that it completes."""
        self.to_move, agents, completed = list(result.to_move), self.agents, {}
        for agent, numbers in result.info.items():
            add_step(agents[agent].tally, numbers)
        for agent, reward in result.rewards.items():
            agents[agent].total += reward
            if move := agents[agent].move:
                move.reward += reward
        left = result.left if result.to_move else dict.fromkeys(range(len(agents))) | result.left
        for agent, obs in left.items():
            if move := agents[agent].move:
                move.next_obs, completed[agent] = obs, move
                move.terminated, move.truncated = obs is None, obs is not None
            agents[agent].move = agents[agent].memory = agents[agent].obs = None
            agents[agent].played |= agent in result.left
        for agent, obs in result.to_move.items():
            if move := agents[agent].move:
                move.next_obs, completed[agent] = obs, move
            agents[agent].move, agents[agent].obs, agents[agent].played = None, obs, True
        return completed


def choose_actions(actor: Actor, agents: Sequence[AgentState], *, deterministic: bool = False) -> list[Any]:
    """Starts a move for each agent in one forward pass. Returns the actions as the environment takes them."""
    seen, blank = [agent.obs for agent in agents if agent.obs], actor.blank_state(1)[0]
    memory = np.array([blank if agent.memory is None else agent.memory for agent in agents], np.float32)
    decision = actor.act(*stack_observations(seen), memory, deterministic=deterministic)
    moves = map(Transition, seen, memory, decision.discrete, decision.continuous, decision.logp.tolist())
    for agent, move, state in zip(agents, moves, decision.state, strict=True):
        agent.obs, agent.move, agent.memory = None, move, state
    return list(actor.net_spec.env.action.each(decision.action))
