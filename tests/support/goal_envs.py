"""A goal environment whose every step can be worked out again, with its faults and some wrappers."""

import collections
import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LENGTH, WALL, CRASH = 9, -3, -5.0
PLACE = spaces.Box(-100, 100, (1,))


def cost_of(time):
    return 0.01 * (time + 1)


class Walk(gym.Env):
    """Walks along a line, and observes [the episode's id, the time]. To hit the wall costs, and ends it.

    Its reward needs `info`, takes no batch, and lacks the crash. It reuses its arrays and its `info`.
    """

    def __init__(self, goal=2, *, ends=True, box=False, masked=False, fault=None):
        self.observation_space = spaces.Dict(
            observation=spaces.Box(0, 2**24, (2,)), achieved_goal=PLACE, desired_goal=PLACE
        )
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(3)
        self.goal, self.ends, self.masked, self.fault = goal, ends, masked, fault
        self.obs = {key: np.zeros(space.shape, np.float32) for key, space in self.observation_space.items()}
        self.info, self.episode = {}, 0

    def compute_reward(self, achieved_goal, desired_goal, info):
        (place,), (goal,) = achieved_goal, [self.goal] if self.fault == "own goal" else desired_goal
        return float(place == goal) - info["cost"][0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode = self.episode + 1 if seed is None else self.np_random.integers(2**24 - 2**16)
        self.obs["observation"][:] = self.episode, 0
        self.obs["achieved_goal"][:], self.obs["desired_goal"][:] = 0, self.goal
        self.info["cost"] = np.zeros(1)
        return self.obs, self._info()

    def step(self, action):
        place, time = self.obs["achieved_goal"], self.obs["observation"][1]
        place += np.round(action) if np.ndim(action) else action - 1
        self.info["cost"][:] = cost_of(time)
        self.obs["observation"][1] += 1
        crashed, arrived = place[0] == WALL, place[0] == self.goal
        reward = arrived - cost_of(time) + CRASH * crashed
        reward -= self.fault == "other reward" or (self.fault == "bonus" and arrived)
        if self.fault == "glitch" and time == 1:
            reward = np.nan
        return self.obs, reward, crashed or (arrived and self.ends), time + 1 == LENGTH, self._info()

    def _info(self):
        if self.masked:  # it may stand still only at even times
            self.info["action_mask"] = np.array([1, self.obs["observation"][1] % 2 == 0, 1])
        return self.info


class Announcing(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (self.ends or self.fault == "false end") and achieved_goal[0] == desired_goal[0]


class BatchOnly(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=1) - np.array([own["cost"][0] for own in info])


class Unpaid(Walk):
    def compute_reward(self):
        """It has the name, and another meaning."""


class Broken(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["never given"]


class Near(Walk):
    """Pays by distance, and succeeds within `radius` of its goal. Only if it `tells` does `info` say so."""

    def __init__(self, goal=2, *, radius=1, tells=True, **kwargs):
        super().__init__(goal, **kwargs)
        self.radius, self.tells = radius, tells

    def set_kwargs(self, goal=2, radius=1):
        self.goal, self.radius = goal, radius

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(float(achieved_goal[0] - desired_goal[0]))

    def step(self, action):
        obs, _, _, truncated, info = super().step(action)
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        success = reward >= -self.radius
        return obs, reward, success and self.ends, truncated, {"is_success": success} if self.tells else None


class Switching(Walk):
    def set_kwargs(self, ends):
        self.ends = ends


class Foreseeing(Walk):
    """Tries each step on a copy of itself first, and passes its seed by position."""

    is_trial = False

    def reset(self, seed=None, options=None):
        return self.reset(seed, {}) if options is None else super().reset(seed=seed)

    def step(self, action):
        if not self.is_trial:
            trial = copy.deepcopy(self)
            trial.is_trial = True
            trial.step(action)
        return super().step(action)


class Tensors(Walk):
    """Its observation is of tensors, which it reuses. Its `info` has a default that its reward relies on."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) + info["bonus"]

    def step(self, action):
        import torch

        obs, *rest, info = super().step(action)
        obs = {key: torch.from_numpy(own) for key, own in obs.items()}
        return obs, *rest, collections.defaultdict(float, info)


class Straying(Walk):
    """Is truncated where it strays, which says nothing of how long an episode may be."""

    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, obs["observation"][1] > self.episode % 3, info


class OffTheGrid(Walk):
    """Its goals are whole numbers, and what it achieves is not."""

    def __init__(self):
        super().__init__(50)
        self.observation_space["desired_goal"] = spaces.Box(-100, 100, (1,), np.int64)

    def step(self, action):
        self.obs["achieved_goal"] += 0.25
        return super().step(action)


class Gated(Walk):
    """Its goal counts only at odd times."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] == desired_goal[0] and info["odd"])

    def step(self, action):
        obs, _, _, truncated, _ = super().step(action)
        reward = self.compute_reward(
            obs["achieved_goal"], obs["desired_goal"], info := {"odd": obs["observation"][1] % 2}
        )
        return obs, reward, reward == 1, truncated, info


class Telling(Walk):
    """Its `observation` holds the way to the goal, in place of the time."""

    def step(self, action):
        obs, *rest = super().step(action)
        return self._told(obs), *rest

    def reset(self, **arguments):
        obs, info = super().reset(**arguments)
        return self._told(obs), info

    def _told(self, obs):
        return {**obs, "observation": np.array([0, *(obs["desired_goal"] - obs["achieved_goal"])], "f4")}


class Hinting(gym.Wrapper):
    """Does what `Telling` does, in a wrapper that cannot be followed."""

    def step(self, action):
        obs, *rest = self.env.step(action)
        return Telling._told(self, obs), *rest

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return Telling._told(self, obs), info


def onwards(obs):
    return 2


def tenfold(env):
    return gym.wrappers.TransformReward(env, lambda reward: 10 * reward)


def relative(env):
    """Observes [the episode's id, the time, the way to the goal], and no Dict."""

    def change(obs):
        obs["desired_goal"] = obs["desired_goal"] - obs["achieved_goal"]
        return np.concatenate([obs["observation"], obs["desired_goal"]])

    return gym.wrappers.TransformObservation(
        env, lambda obs: change(dict(obs)), spaces.Box(-200, 2**24, (3,))
    )


class Doubling(gym.Wrapper):
    """Doubles the reward, or only the part that is for the goal, or the goals, all in `step`."""

    def __init__(self, env, what):
        super().__init__(env)
        self.what = what

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        if self.what == "goals":
            return {**obs, "desired_goal": 2 * obs["desired_goal"]}, reward, *rest
        return obs, 2 * reward if self.what == "reward" or reward > 0 else reward, *rest


class DoublingOpenly(Doubling):
    def compute_reward(self, *arguments):
        return 2 * self.env.compute_reward(*arguments)


def vector(num_envs, mode="NEXT_STEP", **kwargs):
    def make():  # Gymnasium's `final_obs` is no copy
        return gym.wrappers.TransformObservation(Walk(**kwargs), copy.deepcopy, None)

    return gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=gym.vector.AutoresetMode[mode])


def hidden_vector(num_envs):
    return gym.vector.VectorWrapper(vector(num_envs))
