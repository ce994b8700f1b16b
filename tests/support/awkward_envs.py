"""Small, ordinary environments that a trainer can easily get wrong. Child processes load this file.

Unless one says otherwise, its best return is 10 and chance is 5.
"""

import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """Repeat a cue, ten times."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        self.t += 1
        reward = self.pay(action)
        return self.draw(), reward, self.t == 10, False, {}

    def draw(self):
        self.cue = int(self.np_random.integers(2))
        return self.show()

    def show(self):
        return np.eye(2, dtype=np.float32)[self.cue]

    def pay(self, action):
        return float(action == self.cue)


class MethodMask(Cue):
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])

    def pay(self, action):
        assert action != 2, "illegal action"
        return super().pay(action)


WORLD = {}


class SharedWorld(Cue):
    """Its state is in the module, as with a simulator that has one global connection."""

    def show(self):
        WORLD["cue"] = self.cue
        return super().show()

    def pay(self, action):
        return float(action == WORLD["cue"])


class OncePerProcess(Cue):
    def __init__(self):
        if WORLD.get("open"):
            raise RuntimeError("the simulator is already connected")
        WORLD["open"] = True

    def close(self):
        WORLD["open"] = False


class LooseTable(Cue):
    observation_space = spaces.Box(-1e6, 1e6, (4, 5, 3))

    def show(self):
        return np.full((4, 5, 3), 2 * self.cue - 1, np.float32)


class ClearedReward(Cue):
    """Every return is 10, whatever the policy."""

    def __init__(self):
        self.reward = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.reward[...] = 0
        return super().reset(seed=seed)

    def pay(self, action):
        self.reward[...] = 1
        return self.reward


class TextBeside(Cue):
    observation_space = spaces.Dict(cue=spaces.Discrete(2), mission=spaces.Text(8))

    def show(self):
        return {"cue": self.cue, "mission": "copy"}


class OffByOne(Cue):
    observation_space = spaces.Discrete(2)

    def show(self):
        return self.cue + 1


class MinusInfinity(Cue):
    def pay(self, action):
        return 1.0 if action == self.cue else -np.inf


class Scaled(Cue):
    """The best return is 10 * scale, and ignoring the cue earns half of that."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, scale=1e6):
        self.scale = scale

    def pay(self, action):
        return self.scale * (1 - abs(float(action[0]) - (self.cue - 0.5)))


class Jackpot(Cue):
    """The best return is 1,000, and chance is 600."""

    def pay(self, action):
        return 100.0 if action == self.cue else 20.0


class Glitch(gym.Wrapper):
    """CartPole with one wild value in the whole run. It leaves the file `glitched` behind."""

    def __init__(self, what="observation", size=1e6):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,))
        self.what, self.size, self.steps = what, size, 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 500 and not Path("glitched").exists():
            Path("glitched").touch()
            if self.what == "observation":
                obs = np.full(4, self.size, np.float32)
            else:
                reward = self.size
        return obs, reward, *rest


class EarlyGlitch(Cue):
    """Its wild value comes so early that the probe meets it."""

    def show(self):
        if self.t == 7 and not Path("glitched").exists():
            Path("glitched").touch()
            return np.full(2, 1e6, np.float32)
        return super().show()


class Counted(Cue):
    """Its counter is one past its space, only as the episode is truncated."""

    observation_space = spaces.Dict(cue=spaces.Discrete(2), t=spaces.Discrete(10))

    def step(self, action):
        obs, reward, ended, _, info = super().step(action)
        return obs, reward, False, ended, info

    def show(self):
        return {"cue": self.cue, "t": self.t}


class MaskedPair(Cue):
    """Two choices, whose masks come end to end."""

    action_space = spaces.MultiDiscrete([3, 2])

    def action_masks(self):
        return [True, True, False, False, True]

    def pay(self, action):
        assert action[0] != 2, "illegal action"
        assert action[1] != 0, "illegal action"
        return super().pay(action[0])


class LateNan(Cue):
    """It goes bad only after the probe has finished with it."""

    steps = 0

    def pay(self, action):
        self.steps += 1
        return np.nan if self.steps > 300 else super().pay(action)


class OneNan(LateNan):
    def pay(self, action):
        self.steps += 1
        return np.nan if self.steps == 300 else Cue.pay(self, action)


class Unseeded(Cue):
    def draw(self):
        self.cue = int(np.random.default_rng().integers(2))
        return self.show()


class GlobalDraws(Cue):
    def draw(self):
        self.cue = random.randrange(2) ^ np.random.randint(2)  # noqa: NPY002
        return self.show()


class SharedGoal(Cue):
    """Random play is never rewarded, so it shows nothing of the goal that its copies share."""

    def show(self):
        WORLD["goal"] = self.np_random.random()
        return super().show()

    def pay(self, action):
        return float(WORLD["goal"] < 1e-9)


class SecondCopy(Cue):
    """A second copy that is open in the same process dies, or waits for ever."""

    def __init__(self, fate):
        if WORLD.get("open"):
            os._exit(3) if fate == "dies" else time.sleep(1000)
        WORLD["open"] = True

    def close(self):
        WORLD["open"] = False


class NeverAgain(Cue):
    """It can be made only once in a process, even after it has been closed."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        assert not WORLD.get("made"), "the simulator was started before"
        WORLD["made"] = True

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Fragile(Cue):
    def __init__(self, fault):
        self.fault = fault

    def pay(self, action):
        if self.t == 7:
            {"raises": lambda: 1 / 0, "dies": lambda: os._exit(3), "stalls": lambda: time.sleep(1000)}[
                self.fault
            ]()
        return super().pay(action)


class Slow(Cue):
    def pay(self, action):
        time.sleep(0.3)
        return super().pay(action)


class Uneven(gym.Wrapper):
    """CartPole behind a remote simulator: 50 ms a step on average, and one step in 200 stalls for 2 s."""

    def __init__(self, sleeps=True):
        super().__init__(gym.make("CartPole-v1"))
        self.clock, self.sleeps = np.random.default_rng(), sleeps

    def step(self, action):
        if self.sleeps:
            time.sleep(2.0 if self.clock.random() < 0.005 else self.clock.uniform(0.02, 0.06))
        return self.env.step(action)


class Units(Cue):
    """The cue in other units, as a vector or on a board. Ignoring it earns half of the best."""

    def __init__(self, reward=1.0, shift=0.0, spread=1.0, continuous=False, shape=(2,)):
        self.reward, self.shift, self.spread = reward, shift, spread
        self.observation_space = spaces.Box(-1e20, 1e20, tuple(shape))
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def show(self):
        return np.resize(self.shift + self.spread * super().show(), self.observation_space.shape)

    def pay(self, action):
        if isinstance(self.action_space, spaces.Discrete):
            return self.reward * super().pay(action)
        return self.reward * (1 - abs(float(action[0]) - (self.cue - 0.5)))


class Risky(Cue):
    """Action 1 pays 1 more, but costs 1,000 one time in 100."""

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def pay(self, action):
        risk = float(np.mean(action) / 2 + 0.5 if isinstance(self.action_space, spaces.Box) else action)
        return 1 + risk - 1000.0 * (self.np_random.random() < risk / 100)


class Growing(Cue):
    """Its feature grows a thousandfold, once the copy has given 200 right answers."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    right = 0

    def show(self):
        # Only its size tells the cues apart, so a normaliser that cut both off would lose them.
        return np.float32([(1 + self.cue) * (1000 if self.right >= 200 else 1)])

    def pay(self, action):
        self.right += super().pay(action)
        return super().pay(action)


class OnceWild(Units):
    """The first copy gives one wild value, at its 35th step."""

    steps = 0

    def __init__(self, field, size, index=0, **units):
        super().__init__(**units)
        self.field, self.size, self.due = field, size, -1 if index else 35

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps != self.due:
            return obs, reward, *rest
        return (
            (obs, self.size, *rest)
            if self.field == "reward"
            else (np.full(obs.shape, self.size), reward, *rest)
        )
