"""A shop that orders stock each day, and the rule by which it does so today.

An order takes four days to come, and demand that finds the shelf empty is lost.
"""

import gymnasium as gym
import numpy as np

MEAN_DEMAND, LEAD_DAYS, LARGEST_ORDER, DAYS = 5, 4, 20, 60
HOLDING_COST, LOST_SALE_COST = 1.0, 9.0  # for each unit


class Inventory(gym.Env):
    """It shows the stock on the shelf, and the orders on their way. The reward is minus the day's cost."""

    observation_space = gym.spaces.Box(0, np.inf, (LEAD_DAYS,), np.float32)
    action_space = gym.spaces.Box(0, LARGEST_ORDER, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = [MEAN_DEMAND] * LEAD_DAYS, 0
        return np.float32(self.stock), {}

    def step(self, action):
        shelf, arriving, *later = self.stock
        left = shelf - self.np_random.poisson(MEAN_DEMAND)
        cost = HOLDING_COST * max(left, 0) + LOST_SALE_COST * max(-left, 0)
        self.stock, self.day = [max(left, 0) + arriving, *later, float(action[0])], self.day + 1
        return np.float32(self.stock), -cost, False, self.day == DAYS, {}


def base_stock(obs, level=35):
    """Orders whatever brings the stock, on the shelf and on its way, up to `level`. That is set too high."""
    return np.clip(level - obs.sum(), 0, LARGEST_ORDER)
