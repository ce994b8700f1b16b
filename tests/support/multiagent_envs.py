"""Tiny PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

CLOCK = spaces.Box(0, 100, (1,))


class _Parallel(ParallelEnv):
    metadata = {"render_fps": 10}  # noqa: RUF012
    rng = np.random.default_rng(0)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t = 0
        self.begin()
        return {name: self.observe(name) for name in self.agents}, {a: self.info(a) for a in self.agents}

    def info(self, name):
        return {}

    def result(self, rewards, ended=(), cut=(), *, tidy=True):
        names = list(self.agents)
        self.agents = [name for name in names if not (tidy and name in (*ended, *cut))]
        obs, infos = ({name: of(name) for name in names} for of in (self.observe, self.info))
        return obs, rewards, {a: a in ended for a in names}, {a: a in cut for a in names}, infos


class Shifts(_Parallel):
    """`early` moves at 0, 1 and 2, and terminates. `late` moves at 2, 3, 4 and 5, and is truncated.

    Each sees the time, in one array that is overwritten. A move at t earns `early` t, and `late` 10 + t.
    """

    def __init__(self, tidy=True, masked=(), stranger=False, render_mode=None):
        self.possible_agents, self.clock = ["early", "late"], np.zeros(1, np.float32)
        self.tidy, self.masked, self.stranger = tidy, masked, stranger

    def observation_space(self, name):
        return CLOCK

    def action_space(self, name):
        return spaces.Discrete(3)

    def begin(self):
        self.agents, self.clock[0] = ["early"], 0

    def observe(self, name):
        return self.clock

    def info(self, name):
        return {"action_mask": np.arange(3) == self.t % 3} if name in self.masked else {}

    def step(self, actions):
        assert list(actions) == ["early"] * (self.t < 3) + ["late"] * (self.t >= 2)
        assert all(action == self.t % 3 for name, action in actions.items() if name in self.masked)
        rewards = {name: self.t + 10 * (name == "late") for name in actions}
        self.clock[0] = self.t = self.t + 1
        self.agents += ["stranger" if self.stranger else "late"] * (self.t == 2)
        return self.result(rewards, ["early"] * (self.t >= 3), ["late"] * (self.t == 6), tidy=self.tidy)

    def render(self):
        return np.full((16, 16, 3), 40 * self.t, np.uint8)


class Turns(AECEnv):
    """`x` and `o` make five moves in turn, and see their number.

    Move t earns t at once, and 100 x (t + 1) during the other's answer. Option t % 3 is illegal.
    """

    metadata = {}  # noqa: RUF012

    def __init__(self, truncates=False, no_options_at=None):
        self.possible_agents, self.truncates, self.no_options_at = ["x", "o"], truncates, no_options_at

    def observation_space(self, name):
        return spaces.Dict(observation=CLOCK, action_mask=spaces.MultiBinary(3))

    def action_space(self, name):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.t = ["x", "o"], "x", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {name: {} for name in self.agents}

    def observe(self, name):
        mask = (np.arange(3) != self.t % 3) & (self.t not in (5, self.no_options_at))
        return {"observation": np.float32([self.t]), "action_mask": mask.astype(np.int8)}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        assert action != self.t % 3
        self.agent_selection = other = "xo"[mover == "x"]
        self._cumulative_rewards[mover], self.rewards = 0, {mover: self.t, other: 100 * self.t}
        self._accumulate_rewards()
        self.t += 1
        if self.t == 5:
            (self.truncations if self.truncates else self.terminations).update(x=True, o=True)


class Steady(_Parallel):
    """Two agents see nothing and earn 1 a step, for five steps."""

    def __init__(self, truncates):
        self.possible_agents, self.truncates = ["a", "b"], truncates

    def observation_space(self, name):
        return CLOCK

    def action_space(self, name):
        return spaces.Discrete(2)

    def begin(self):
        self.agents = ["a", "b"]

    def observe(self, name):
        return np.zeros(1, np.float32)

    def step(self, actions):
        self.t += 1
        over = self.agents * (self.t == 5)
        return self.result(dict.fromkeys(actions, 1), **{"cut" if self.truncates else "ended": over})


class Cues(_Parallel):
    """Each agent sees a bit, three times. Even agents earn 1 for repeating it, and odd ones for the other.

    `playing` of the agents are drawn for each episode. Those in `floats` answer with a float's sign.
    """

    def __init__(self, count=2, playing=None, floats=(), names=None):
        self.possible_agents = names or [f"p{n}" for n in range(count)]
        self.playing, self.floats = playing or len(self.possible_agents), floats

    def observation_space(self, name):
        return spaces.Discrete(2) if name in self.floats else spaces.Box(0, 1, (1,))

    def action_space(self, name):
        return spaces.Box(-1, 1, (1,)) if name in self.floats else spaces.Discrete(2)

    def begin(self):
        self.agents = self.rng.choice(self.possible_agents, self.playing, replace=False).tolist()
        self.bits = {}

    def observe(self, name):
        self.bits[name] = bit = int(self.rng.integers(2))
        return bit if name in self.floats else np.float32([bit])

    def step(self, actions):
        rewards = {}
        for name, action in actions.items():
            assert self.action_space(name).contains(action)
            answer = action[0] > 0 if name in self.floats else action
            rewards[name] = float(answer == self.bits[name] ^ self.possible_agents.index(name) % 2)
            if name in self.floats:
                action[:] = 0
        self.t += 1
        return self.result(rewards, cut=self.agents * (self.t == 3))


class Venture(_Parallel):
    """`backer` pays 0.6 for each unit of a stake. Then `worker` earns its effort, `backer` stake x effort.

    A worker who plays at random makes half an effort, so a stake loses. Only a critic that sees the worker
    can tell from such play that a stake pays with the worker as it has become.
    """

    def __init__(self, continuous=False):
        self.possible_agents, self.continuous = ["backer", "worker"], continuous

    def observation_space(self, name):
        return spaces.Box(0, 2, (2,))

    def action_space(self, name):
        return spaces.Box(0, 1, ()) if self.continuous else spaces.Discrete(2)

    def begin(self):
        self.agents, self.stake = ["backer", "worker"], 0.0

    def observe(self, name):
        return np.float32([self.t, self.stake])

    def step(self, actions):
        self.t += 1
        if self.t == 1:
            self.stake = float(actions["backer"])
            return self.result({"backer": -0.6 * self.stake, "worker": 0})
        effort = float(actions["worker"])
        return self.result({"backer": self.stake * effort, "worker": effort}, ended=self.agents)
