"""Tiny environments whose episode metrics are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.support.multiagent_envs import CLOCK, _Parallel

KINDS = {"cost": "sum", "arm.angle": "max", "speed": "mean", "left": "last"}


def info_at(t, length):
    """Only episodes of three steps tell of success, and only as they end."""
    info = {"cost": np.float32(t), "arm": {"angle": -t}, "speed": t, "left": 10 - t, "name": "text"}
    return info | ({"is_success": np.True_} if t == length == 3 else {})


def metrics_of(length):
    metrics = {"cost": length * (length + 1) / 2, "arm.angle": -1, "speed": (length + 1) / 2}
    return metrics | {"left": 10 - length} | ({"is_success": 1} if length == 3 else {})


class Errand(gym.Env):
    """Lasts two to four steps, and is truncated if four. What its reset tells belongs to no step."""

    observation_space, action_space = CLOCK, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, int(self.np_random.integers(2, 5))
        return np.zeros(1, np.float32), {"cost": np.float32(100), "left": 100}

    def step(self, action):
        self.t += 1
        ends = self.t == self.length
        return np.float32([self.t]), 1.0, ends and self.t < 4, self.t == 4, info_at(self.t, self.length)


def errands(mode):
    return gym.vector.SyncVectorEnv([Errand] * 3, autoreset_mode=gym.vector.AutoresetMode[mode])


class Crew(_Parallel):
    """Two agents on such an errand. Their costs are 0 and double, and only one of them tells the rest."""

    possible_agents = ("idle", "busy")

    def observation_space(self, name):
        return CLOCK

    def action_space(self, name):
        return spaces.Discrete(2)

    def begin(self):
        self.agents, self.length = list(self.possible_agents), int(self.rng.integers(2, 5))

    def observe(self, name):
        return np.float32([self.t])

    def info(self, name):
        return info_at(self.t, self.length) | {"cost": 2 * self.t} if name == "busy" else {"cost": 0}

    def step(self, actions):
        self.t += 1
        return self.result(dict.fromkeys(self.agents, 1), self.possible_agents * (self.t == self.length))


class Lock(gym.Env):
    """Shows nothing, and opens once `keys` different actions have been tried. No greedy policy tries two.

    Opening it pays `prize`, and the first action is also the episode's cost, and is paid on top by `tip`.
    """

    observation_space, action_space = CLOCK, spaces.Discrete(3)

    def __init__(self, keys=2, prize=1.0, tip=0.0, sight=1):
        self.keys, self.prize, self.tip = keys, prize, tip
        self.observation_space = spaces.Box(0, 100, (sight,))

    def reset(self, *, seed=None, options=None):
        self.tried, self.seed = [], seed or 0
        return self.observation_space.low, {}

    def step(self, action):
        self.tried.append(int(action))
        opens, late = len(set(self.tried)) >= self.keys, len(self.tried) == 20
        info = {"cost": self.tried[0], "seed": self.seed} | ({"success": True} if opens else {})
        return self.observation_space.low, opens * (self.prize + self.tip * self.tried[0]), opens, late, info
