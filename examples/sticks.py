"""A PettingZoo game for two: take one to three sticks in turn, and whoever takes the last one wins."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

MOST = 21


class Sticks(AECEnv):
    metadata: ClassVar = {"name": "sticks"}
    possible_agents: ClassVar = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Discrete(MOST + 1)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.sticks = int(self.rng.integers(15, MOST + 1))
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self._show_legal_moves()

    def observe(self, agent):
        return self.sticks

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.sticks -= action
        self.agent_selection = "second" if mover == "first" else "first"
        self._show_legal_moves()
        if self.sticks == 0:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()

    def _show_legal_moves(self):
        self.infos = {agent: {"action_mask": np.arange(1, 4) <= self.sticks} for agent in self.agents}
