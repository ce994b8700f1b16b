"""A scout sees which of three doors is safe, and can only say a word. A runner hears it, and picks a door.

Neither is told what the words mean: they have to agree on that.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

DOORS, WORDS = 3, 8
SILENCE = WORDS


class Signals(ParallelEnv):
    metadata = {"name": "signals"}  # noqa: RUF012
    possible_agents = ("scout", "runner")

    def __init__(self):
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Discrete(DOORS if agent == "scout" else WORDS + 1)

    def action_space(self, agent):
        return spaces.Discrete(WORDS if agent == "scout" else DOORS)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.safe, self.word = list(self.possible_agents), self.rng.integers(DOORS), SILENCE
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        """The scout's word counts in the first step, and the runner's door in the second."""
        over = self.word != SILENCE
        reward = float(over and actions["runner"] == self.safe)
        self.word, self.agents = actions["scout"], [] if over else self.agents
        rewards, ended, cut, infos = (dict.fromkeys(actions, value) for value in (reward, over, False, {}))
        return self._observations(), rewards, ended, cut, infos

    def _observations(self):
        return {"scout": self.safe, "runner": self.word}
