"""A gripper that must get to a point in space and be there as time runs out. Only being there pays.

mqrl train examples/reach.py:Reach --steps 3000
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPEED, TOLERANCE, STEPS = 0.1, 0.1, 50


class Reach(gym.Env):
    def __init__(self):
        place = spaces.Box(-1, 1, (3,))
        self.observation_space = spaces.Dict(achieved_goal=place, desired_goal=place)
        self.action_space = spaces.Box(-1, 1, (3,))

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 0.0 if np.linalg.norm(achieved_goal - desired_goal) < TOLERANCE else -1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 3)).astype(np.float32)
        self.steps = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = np.clip(self.place + SPEED * action, -1, 1), self.steps + 1
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        reward = self.compute_reward(self.place, self.goal, {})
        return obs, reward, False, self.steps >= STEPS, {"is_success": reward == 0}
