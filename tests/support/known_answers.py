"""Tiny environments whose right answers are known."""

import copy
import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(*shape, low=-np.inf, high=np.inf, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


class Counter(gym.Env):
    """Observes its step count and pays 1 a step. `end` names the flags that are raised at `length`."""

    observation_space = box(1)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, end="truncated", action=None):
        self.length, self.end = length, end
        if action:
            self.action_space = SPACES[action]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        reward = self.reward(action)
        self.t += 1
        over = self.t == self.length
        terminated, truncated = over and self.end != "truncated", over and self.end != "terminated"
        return self.observe(), reward, terminated, truncated, self.info()

    def observe(self):
        return np.array([self.t], np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}


class Constant(Counter):
    def observe(self):
        return np.ones(1, np.float32)


class Arms(Constant):
    """One step, which pays `prize` for action 1. The observation tells nothing."""

    def __init__(self, prize=1.0):
        super().__init__(1, "terminated")
        self.prize = prize

    def reward(self, action):
        return self.prize * action


class MaskedCounter(Counter):
    """Only the action `t % 3` is legal, and none once the episode is over."""

    action_space = spaces.Dict(move=spaces.Discrete(3), push=box(2, low=-1, high=1))

    def __init__(self, length=5, end="truncated", mask_in="info"):
        super().__init__(length, end)
        self.mask_in = mask_in
        mask = {"action_mask": spaces.MultiBinary(3)} if mask_in == "observation" else {}
        self.observation_space = spaces.Dict(
            {"t": box(1), "parity": spaces.Tuple([spaces.Discrete(2)]), **mask}
        )

    def mask(self, place):
        legal = (np.arange(3) == self.t % 3) & (self.t != self.length)
        return {"action_mask": legal.astype(np.int8)} if place == self.mask_in else {}

    def observe(self):
        return {"t": super().observe(), "parity": (self.t % 2,), **self.mask("observation")}

    def reward(self, action):
        assert action["move"] == self.t % 3, "an illegal action"
        return 1.0

    def info(self):
        return {"t": self.t, **self.mask("info")}


class Rota(Counter):
    """Only the action `t % 3` is legal, even in the observation that ends an episode."""

    action_space = spaces.Discrete(3)

    def info(self):
        return {"action_mask": np.arange(3) == self.t % 3}


def uneven(mode, masks=None, end="truncated", action=None):
    """A vector environment with episodes of 3, 5 and 7 steps."""
    return gym.vector.SyncVectorEnv(
        [lambda index=index: uneven_copy(index, masks, end, action) for index in range(3)],
        autoreset_mode=gym.vector.AutoresetMode[mode],
    )


def uneven_copy(index, masks=None, end="truncated", action=None):
    """The same episodes, from ordinary environments."""
    length = 3 + 2 * (index % 3)
    if masks == "rota":
        return Rota(length, end)
    return MaskedCounter(length, end, masks) if masks else Counter(length, end, action)


SPACES = {
    "two": spaces.Discrete(2),
    "discrete from -2": spaces.Discrete(3, start=-2),
    "discrete of 300": spaces.Discrete(300, start=1000),
    "multi-discrete with starts": spaces.MultiDiscrete([2, 4], start=[5, -1]),
    "multi-discrete 2x2": spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[0, 1], [2, 3]], dtype=np.uint16),
    "multi-binary 2x3": spaces.MultiBinary([2, 3]),
    "float64": spaces.Box(-0.1, 0.3, (2, 2), np.float64),
    "scalar": box(low=-1, high=1),
    "one float": box(1, low=-1, high=1),
    "float16": box(2, low=-1, high=1, dtype=np.float16),
    "integers": box(2, low=-3, high=4, dtype=np.int16),
    "bools": box(3, low=0, high=1, dtype=bool),
    "unbounded": box(2),
    "unbounded integers": box(2, dtype=np.int64),
    "one bound": spaces.Box(np.float32([5, -np.inf]), np.float32([np.inf, -7])),
    "nested": spaces.Tuple(
        [
            spaces.Dict(b=spaces.Discrete(2, start=1), a=spaces.Tuple([box(2, low=0, high=1)])),
            spaces.MultiBinary(2),
        ]
    ),
    "text": spaces.Text(5),
    "sequence": spaces.Dict(seen=spaces.Tuple([box(1), spaces.Sequence(box(1))])),
    "graph": spaces.Graph(box(1), None),
    "one of": spaces.OneOf([box(1), spaces.Discrete(2)]),
    "empty": spaces.Dict(),
    "vast": spaces.Discrete(10**9),
    "48x64x3": box(48, 64, 3, low=0, high=255, dtype=np.uint8),
    "3x48x64": box(3, 48, 64, low=0, high=255, dtype=np.uint8),
    "4x48x64x3": box(4, 48, 64, 3, low=0, high=255, dtype=np.uint8),
    "5x5x12": box(5, 5, 12, low=0, high=1),
    "10x10x4": box(10, 10, 4, low=0, high=1, dtype=bool),
    "camera and joints": spaces.Dict(
        camera=box(40, 40, 1, low=0, high=255, dtype=np.uint8), joints=box(3), gear=spaces.Discrete(4)
    ),
}


def require_declared_form(space, value):
    assert space.contains(value), f"{value!r} is not in {space}"
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert type(value) is (dict if isinstance(space, spaces.Dict) else tuple)
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            require_declared_form(space[key], value[key])
    elif not isinstance(space, spaces.Discrete):
        assert (type(value), value.shape, value.dtype) == (np.ndarray, space.shape, space.dtype)


class Strict(Counter):
    """Observes noise from one of SPACES, and fails on an action that is not exactly in another."""

    def __init__(self, observation="one float", action="discrete from -2", length=3):
        super().__init__(length)
        self.observation_space, self.action_space = (copy.deepcopy(SPACES[n]) for n in (observation, action))

    def observe(self):
        if self.t == 0:
            self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reward(self, action):
        require_declared_form(self.action_space, action)
        return self.np_random.random()


class Paying(Counter):
    """Pays 2, in one of the forms that rewards come in."""

    def __init__(self, form):
        super().__init__()
        self.form = form

    def reward(self, action):
        forms = {"int": 2, "float": 2.0, "scalar": np.float32(2), "array": np.array([2]), "pair": np.ones(2)}
        return forms[self.form if self.form != "mixed" else self.np_random.choice(list(forms)[:4])]


class Target(Constant):
    """One step, best at (11.5, 0, 7), where the first two ranges differ 50-fold and the third is a point."""

    action_space = spaces.Box(np.float32([10, -0.01, 7]), np.float32([12, 0.03, 7]))

    def __init__(self):
        super().__init__(1, "terminated")

    def reward(self, action):
        require_declared_form(self.action_space, action)
        return -((action[0] - 11.5) ** 2) - (action[1] / 0.02) ** 2


class UnboundedTarget(Target):
    action_space = box(1)

    def reward(self, action):
        return -abs(action[0] - 2)


class Shuffled(Counter):
    """Keys come in changing order. Best is to choose `cue` and to push by (0.5, -0.5)."""

    observation_space = spaces.Tuple([spaces.Dict(decoy=spaces.Discrete(2), cue=spaces.Discrete(2))])
    action_space = spaces.Tuple([spaces.Discrete(2, start=1), box(2, low=-1, high=1)])

    def __init__(self):
        super().__init__(1, "terminated")

    def observe(self):
        self.cue, decoy, flip = self.np_random.integers(2, size=3)
        items = [("cue", self.cue), ("decoy", decoy)]
        return (dict(items[::-1] if flip else items),)

    def reward(self, action):
        return float(action[0] == self.cue + 1) - np.square(action[1] - [0.5, -0.5]).sum()


class Lamp(Counter):
    """Pays 1 for naming the lit half of a picture, and 1 for repeating a symbol."""

    observation_space = spaces.Dict(
        picture=box(8, 8, 1, low=0, high=255, dtype=np.uint8), symbol=spaces.Discrete(2)
    )
    action_space = spaces.MultiDiscrete([2, 2])

    def __init__(self):
        super().__init__(1, "terminated")

    def observe(self):
        self.half, self.symbol = self.np_random.integers(2, size=2)
        picture = np.zeros((8, 8, 1), np.uint8)
        picture[:, 4 * self.half : 4 * self.half + 4] = 255
        return {"picture": picture, "symbol": self.symbol}

    def reward(self, action):
        return np.count_nonzero(action == [self.half, self.symbol])


class Film(Counter):
    """Observes the last four of its frames, each of which is noise."""

    def __init__(self, axis):
        super().__init__(length=1000)
        self.axis, self.frames = axis, []
        shape = (4, 36, 40) if axis == 0 else (36, 40, 4)
        self.observation_space = box(*shape, low=0, high=255, dtype=np.uint8)

    def observe(self):
        fresh = self.np_random.integers(256, size=(1 if self.t else 4, 36, 40), dtype=np.uint8)
        self.frames = [*self.frames, *fresh][-4:]
        return np.stack(self.frames, self.axis)


class OneLegal(Counter):
    """500 actions, of which one is legal, and none from step `empty_at` on."""

    action_space = spaces.Discrete(500)

    def __init__(self, empty_at=5):
        super().__init__(5, "terminated")
        self.empty_at = empty_at

    def info(self):
        self.legal = self.np_random.integers(500)
        return {"action_mask": (np.arange(500) == self.legal) & (self.t < self.empty_at)}

    def reward(self, action):
        assert action == self.legal, "an illegal action"
        return self.np_random.random()


class Recall(Counter):
    """Shows a cue at step 0, and pays 1 for repeating it at step 8."""

    observation_space = box(2)

    def __init__(self):
        super().__init__(9, "terminated")

    def observe(self):
        if self.t == 0:
            self.cue = self.np_random.integers(2)
        return np.array([(2 * self.cue - 1) * (self.t == 0), self.t == 8], np.float32)

    def reward(self, action):
        return float(self.t == 8 and action == self.cue)


class Features(Counter):
    """Features near 5000, near 0.001 and constant."""

    observation_space = box(3, dtype=np.float64)
    action_space = box(2, low=-1, high=1)

    def observe(self):
        return self.np_random.normal([5000, 0.001, 0.3], [10, 0.0001, 0])

    def reward(self, action):
        return action[0]


class Vandal(Counter):
    """Overwrites one observation array in place, and zeroes the action that it was given."""

    action_space = box(2)

    def __init__(self):
        super().__init__()
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.t
        return self.array

    def reward(self, action):
        paid = float(action.sum())
        action[:] = 0
        return paid


class Poisoned(Counter):
    """Once, at its third step, gives a NaN observation or an infinite reward, or raises."""

    observation_space = spaces.Dict(speed=box(1))

    def __init__(self, fault):
        super().__init__(length=6)
        self.fault, self.steps = fault, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 3 and self.fault == "raise":
            raise RuntimeError("the simulator broke")
        if self.steps == 3:
            return (
                ({"speed": np.float32([np.nan])}, reward, *rest)
                if self.fault == "obs"
                else (obs, np.inf, *rest)
            )
        return obs, reward, *rest

    def observe(self):
        return {"speed": super().observe()}


class Numbered(Counter):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def observe(self):
        return np.array([self.index], np.float32)


class Chatty(Counter):
    def info(self):
        return {"lock": threading.Lock(), "t": self.t, "arm": {"load": np.float32(0.5)}, "gap": np.nan}


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


_THE_ONLY_ONE = Counter()


def singleton():
    return _THE_ONLY_ONE
