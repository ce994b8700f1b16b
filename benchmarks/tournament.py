"""Many players, of whom two meet in each episode. It is apart, so that collectors import no torch."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

ROUNDS = 8


class Tournament(ParallelEnv):  # type: ignore[misc]
    """Each round shows a bit. Even players earn 1 for repeating it, and odd ones for the other."""

    def __init__(self, players: int) -> None:
        self.possible_agents = list(range(players))
        self.agents: list[int] = []
        self._rng = np.random.default_rng()

    def observation_space(self, agent: int) -> spaces.Box:
        return spaces.Box(0, 1, (2,))

    def action_space(self, agent: int) -> Any:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents, self._round = self._rng.choice(self.possible_agents, 2, replace=False).tolist(), 0
        return self._show(), {}

    def step(self, actions: dict[int, int]) -> Any:
        rewards = {agent: float(action == self._bit ^ agent % 2) for agent, action in actions.items()}
        self._round += 1
        obs, over = self._show(), self._round == ROUNDS
        self.agents = [] if over else self.agents
        return obs, rewards, dict.fromkeys(actions, over), dict.fromkeys(actions, False), {}

    def _show(self) -> dict[int, np.ndarray]:
        self._bit = int(self._rng.integers(2))
        return dict.fromkeys(self.agents, np.eye(2, dtype=np.float32)[self._bit])
