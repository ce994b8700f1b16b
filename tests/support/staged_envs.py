"""Environments that show which arguments each episode was played with."""

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv

_SEEN = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)


class Prize(gym.Env):
    """An episode lasts 2 to 6 steps, and pays `prize` at its end. It sees [prize, steps left, changes]."""

    observation_space, action_space = _SEEN, gym.spaces.Discrete(2)

    def __init__(self, prize=9.0, wide=False, longest=6):
        self.prize, self.longest, self.changes, self.is_closed = prize, longest, 0, False
        if wide:
            self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, self.longest + 1)
        return self._seen(), {}

    def step(self, action):
        assert not self.is_closed
        self.left -= 1
        info = {"is_success": self.prize > 1, "cost": 1.0}
        return self._seen(), self.prize * (not self.left), not self.left, False, info

    def close(self):
        self.is_closed = True

    def _seen(self):
        return np.float32([self.prize, self.left, self.changes])


class Costly(Prize):
    def set_kwargs(self, prize):
        self.prize, self.changes = prize, self.changes + 1


class Lenient(Prize):
    def set_kwargs(self, **kwargs):
        vars(self).update(kwargs, changes=self.changes + 1)


def vector(mode, num_envs, **kwargs):
    return gym.vector.SyncVectorEnv(
        [lambda: Prize(**kwargs)] * num_envs, autoreset_mode=gym.vector.AutoresetMode[mode]
    )


class Pair(ParallelEnv):
    """Two agents, who both get the prize."""

    possible_agents, metadata = ("a", "b"), {}

    def __init__(self, **kwargs):
        self.env = Prize(**kwargs)

    def observation_space(self, agent):
        return _SEEN

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, part) for part in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(0)
        self.agents = [] if result[2] else self.agents
        return tuple(dict.fromkeys(self.possible_agents, part) for part in result)
