"""CartPole at the pace of a simulator that runs elsewhere."""

import time
from typing import Any

import gymnasium as gym
import numpy as np

STEP_S = 0.004


class Sleepy(gym.Wrapper):
    """Each step sleeps 4 ms."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(STEP_S)
        return self.env.step(action)


class Uneven(Sleepy):
    """50 ms a step on average, and one step in 200 stalls for 2 s."""

    def __init__(self) -> None:
        super().__init__()
        self.clock = np.random.default_rng()

    def step(self, action: Any) -> Any:
        time.sleep(2.0 if self.clock.random() < 0.005 else self.clock.uniform(0.02, 0.06))
        return self.env.step(action)
