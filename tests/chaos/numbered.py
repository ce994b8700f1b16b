"""An environment whose observations say which process made them, and after how many steps."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np

from mqrl.fleet.spawn import TAG_VARIABLE

STEP_S = 0.006  # a simulator's pace, which leaves the cores to the processes that are restarting
EPISODE_STEPS = 25


class Numbered(gymnasium.Env):
    """It observes [high half of the worker's id, low half, steps since the process began]."""

    observation_space = gymnasium.spaces.Box(0, 2**24, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self) -> None:
        # Redis knows a collector by this id too, so segments can be matched without opening them.
        self._worker = divmod(int(os.environ[TAG_VARIABLE].rpartition(".")[2], 16), 2**16)
        self._steps = 0

    def reset(self, *, seed=None, options=None):
        return self._observe(), {}

    def step(self, action):
        time.sleep(STEP_S)
        self._steps += 1
        return self._observe(), float(action), self._steps % EPISODE_STEPS == 0, False, {}

    def _observe(self) -> np.ndarray:
        return np.array([*self._worker, self._steps], np.float32)


class NumberedHeld(Numbered):
    """After a process's first two, no episode ends until the working folder has a file named `go`."""

    def step(self, action):
        obs, reward, ended, *rest = super().step(action)
        return obs, reward, ended and (self._steps <= 2 * EPISODE_STEPS or Path("go").exists()), *rest


class NumberedGoals(Numbered):
    """It achieves what `Numbered` observes, and wants what it never can."""

    observation_space = gymnasium.spaces.Dict(
        achieved_goal=Numbered.observation_space, desired_goal=Numbered.observation_space
    )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.array_equal(achieved_goal, desired_goal))

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 0.0, *rest

    def _observe(self):
        return {"achieved_goal": super()._observe(), "desired_goal": np.zeros(3, np.float32)}


def alternate(obs):
    """A controller whose actions follow from the count of steps."""
    return int(obs[2]) % 2
