"""An environment whose score is one of its arguments."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Pays(gym.Env):
    """One step, which costs `cost` and pays as much.

    After `crawls_from` steps it all but stands still, until the file `crawls_until` exists.
    """

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, cost=0.0, crawls_from=10**9, crawls_until="go", broken=False):
        self.cost, self.crawls_from, self.signal, self.steps = cost, crawls_from, Path(crawls_until), 0
        if broken:
            raise RuntimeError("no licence for the simulator")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        crawls = self.steps > self.crawls_from and not self.signal.exists()
        time.sleep(0.5 if crawls else 0.001)
        cost = self.cost + self.np_random.random() / 100
        return np.zeros(1, np.float32), cost, True, False, {"cost": cost}
