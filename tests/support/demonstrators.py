"""Small environments with controllers, whose steps show who took them, and logs of their play."""

import itertools
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 7


class Pointing(gym.Env):
    """It shows a number and the time, and pays for an action near that number. Odd episodes are cut short."""

    observation_space = spaces.Box(-1, 10, (2,), np.float32)

    def __init__(self, discrete=False, step_s=0.0, bonus=0, fails_after=None):
        self.action_space = spaces.Discrete(3, start=4) if discrete else spaces.Box(3, 7, (1,), np.float32)
        self._step_s, self._episodes, self._bonus, self._fails_after = step_s, 0, bonus, fails_after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time, self._episodes = 0, self._episodes + 1
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if self._time == 2 and self._episodes == self._fails_after:
            raise ConnectionError("the simulator has gone")
        time.sleep(self._step_s) if self._step_s else None
        reward, self._time = 1 - abs(float(np.ravel(action)[0]) - self._wanted), self._time + 1
        over, odd = self._time == STEPS, self._episodes % 2 == 1
        return self._observe(), reward + self._bonus, over and not odd, over and odd, {}

    def _observe(self):
        self._wanted = int(self.np_random.integers(4, 7))
        return np.float32([self._wanted, self._time])


def in_a_vector(**kwargs):
    return gym.vector.SyncVectorEnv([lambda: Pointing(**kwargs)] * 3)


def point(obs):
    return float(obs[0])


class Counting:
    """Its action shows how many steps it has taken itself."""

    steps = -1

    def __call__(self, obs):
        self.steps += 1
        return 4 + self.steps / 4


class _Resettable(Counting):
    def reset(self):
        self.steps = -1


resettable, unresettable = _Resettable(), Counting()


def push_left(obs):
    return 0


def walk_right(obs):
    return 2


class Cue(gym.Env):
    """Its first observation says which action pays, and the other 40 say nothing."""

    observation_space, action_space = spaces.Box(-1, 1, (1,), np.float32), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self._cue - 1]), {}

    def step(self, action):
        self._time += 1
        return np.float32([0]), float(action == self._cue), self._time == 40, False, {}


class Remembering:
    cue = 0

    def __call__(self, obs):
        self.cue = self.cue or obs[0]
        return int(self.cue > 0)


class Nested(gym.Env):
    """Nested spaces, with a mask in the observation that allows only the option after the last."""

    observation_space = spaces.Dict(
        {
            "at": spaces.Discrete(3, start=-1),
            "far": spaces.Box(0, 9, (2,), np.float64),
            "action_mask": spaces.MultiBinary(3),
        }
    )
    action_space = spaces.Dict({"gear": spaces.Discrete(3), "push": spaces.Box(-5, 5, (2,), np.float32)})

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return self._observe(), {}

    def step(self, action):
        self._time += 1
        return self._observe(), float(action["push"].sum()), False, self._time == 4, {}

    def _observe(self):
        mask = np.eye(3, dtype=np.int8)[self._time % 3]
        return {"at": self._time % 3 - 1, "far": np.full(2, self._time + 0.5), "action_mask": mask}


def drive(obs, mask):
    assert Nested.observation_space.contains(obs), obs
    assert (obs["action_mask"] == mask).all()
    return {"gear": obs["action_mask"].argmax(), "push": [obs["at"], 100.0]}


def logs(episodes=6, *, discrete=False):
    """Returns D4RL's arrays for so many episodes of `point`."""
    env, rows = Pointing(discrete), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for _ in itertools.repeat(None, STEPS):
            action = np.int64(obs[0]) if discrete else obs[:1]
            after, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, np.float32(reward), terminated, truncated, obs := after))
    names = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def demo_run(source="point", algo="ppo", env="Pointing", kwargs=None, **settings):
    """`source` is the name of a controller here, or anything else that `start.demos` takes."""
    from tests.support.small_runs import small_run  # collectors import this module too

    source = f"{__name__}:{source}" if str(source).isidentifier() else str(source)
    return small_run(f"{__name__}:{env}", algo, kwargs, start__demos=source, **settings)
