"""CartPole at the pace of a simulator that runs elsewhere: each step sleeps 4 ms."""

import time
from typing import Any

import gymnasium as gym

STEP_S = 0.004


class Sleepy(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(STEP_S)
        return self.env.step(action)
