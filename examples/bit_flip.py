"""An environment that pays only at its goal, which random play all but never reaches.

mqrl train examples/bit_flip.py:BitFlip --steps 15000
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlip(gym.Env):
    """Flip one bit a step until all match the goal, in as many steps as there are bits."""

    def __init__(self, bits: int = 15):
        space = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=space, desired_goal=space)
        self.action_space = spaces.Discrete(bits)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if np.array_equal(achieved_goal, desired_goal) else -1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self.steps = 0
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.state, self.goal, {})
        obs, done = {"achieved_goal": self.state.copy(), "desired_goal": self.goal}, reward == 0
        return obs, reward, done, self.steps >= len(self.goal), {"is_success": done}
