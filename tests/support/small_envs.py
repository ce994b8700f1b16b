"""Small environments and encoders with known answers. Child processes load this file by its path."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dice(gym.Env):
    """Three steps, of which the first pays a number drawn from the seed. `fault` makes it misbehave."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, fault="", index=0, notes=None):
        self.fault = fault
        if fault == "constructor":
            raise RuntimeError("no licence for the simulator")
        if notes:
            (Path(notes) / f"index-{index}").touch()
            while not (Path(notes) / "go").exists():
                time.sleep(0.01)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize = (np.random.default_rng() if self.fault == "unseeded" else self.np_random).random()
        self.t = 0
        return self._obs(), self._info()

    def step(self, action):
        assert self._info()["action_mask"][action - 5], "an illegal action"
        self.t += 1
        if self.fault == "noisy":
            print("from Python")
            os.write(1, b"from C\n")
        if self.fault == "crash":
            os._exit(7)
        if self.fault == "hang":
            time.sleep(1000)
        reward = self.prize if self.t == 1 else 0.0
        reward = {"infinite": np.inf, "two rewards": np.ones(2), "unrewarded": 0}.get(self.fault, reward)
        return self._obs(), reward, self.t == 3 and self.fault != "endless", False, self._info()

    def _obs(self):
        wrong = (
            {"outside": [0, 1.5], "nan": [np.nan, 0], "shape": [0, 0, 0]}.get(self.fault) if self.t else None
        )
        right = [0, 0] if self.fault == "frozen" else [self.prize, self.t % 2]
        return np.array(wrong or right, np.float32)

    def _info(self):
        return {"action_mask": np.array([0, 0, 0] if self.fault == "stuck" and self.t else [1, 0, 1])}


class Rewarded(gym.Env):
    """One step, which pays the action."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), action + self.np_random.random() / 10, True, False, {}


def branching_encoder(shapes, settings):
    import torch

    class Branching(torch.nn.Module):
        def forward(self, obs):
            return obs["obs"] if obs["obs"].sum() > 0 else -obs["obs"]

    return Branching()
