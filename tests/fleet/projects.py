"""A user's project of two files, whose task can be turned round by editing one line."""

from tests.support.shell import settings

ENVIRONMENT = """
import gymnasium as gym
import numpy as np

from rules import goal


class Pick(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.pay * float(action == goal.ACTION) + goal.BONUS
        return np.zeros(1, np.float32), reward, True, False, {}
"""
TARGET = "pick.py:Pick"
QUICK = settings(
    "collector.count=1",
    "collector.envs=4",
    "collector.segment_steps=16",
    "algo.batch_steps=128",
    "algo.lr=3e-3",
)


def write_project(folder):
    (folder / "rules").mkdir(parents=True)
    (folder / "pick.py").write_text(ENVIRONMENT)
    set_goal(folder, 1)
    return folder


def set_goal(folder, action, bonus=0):
    """Only that action pays. `rules` is a folder with no `__init__.py`, as people often leave it."""
    (folder / "rules" / "goal.py").write_text(f"ACTION = {action}\nBONUS = {bonus}\n")
    for cached in folder.rglob("*.pyc"):  # Python would not see a second edit within one second
        cached.unlink()
