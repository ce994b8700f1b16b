"""A task that pays only at its goal, which random play never finds from far away."""

import gymnasium as gym
import numpy as np

MOVES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])


class Harbour(gym.Env):
    """A ship starts `distance` moves from its dock, and has fuel for twice as many."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, distance=30):
        self.distance = distance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        across = self.np_random.integers(self.distance + 1)
        self.place = np.array([across, self.distance - across]) * self.np_random.choice([-1, 1], 2)
        self.fuel = 2 * self.distance
        return self._seen(), {}

    def step(self, action):
        self.place += MOVES[action]
        self.fuel -= 1
        docked = not self.place.any()
        return self._seen(), float(docked), docked, self.fuel == 0, {"is_success": docked}

    def _seen(self):
        return self.place.astype(np.float32)
