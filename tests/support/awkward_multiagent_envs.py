"""The same kinds of environment, for several agents."""

import numpy as np
import pyspiel
from pettingzoo import ParallelEnv

from tests.support import awkward_envs as faults


class Pair(ParallelEnv):
    """Two agents, each in a copy of its own of an environment of `faults`."""

    metadata = {"name": "pair"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, kind, index=0, **kwargs):
        kwargs |= {"index": index} if kind == "OnceWild" else {}
        self.envs = {agent: getattr(faults, kind)(**kwargs) for agent in self.possible_agents}
        if hasattr(self.envs["a"], "action_masks"):
            self.action_mask = lambda agent: self.envs[agent].action_masks()

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = (None, None) if seed is None else (2 * seed, 2 * seed + 1)
        return _by_field({a: self.envs[a].reset(seed=own) for a, own in zip(self.agents, seeds, strict=True)})

    def step(self, actions):
        result = _by_field({agent: self.envs[agent].step(action) for agent, action in actions.items()})
        self.agents = [agent for agent in self.agents if not (result[2][agent] or result[3][agent])]
        return result


def _by_field(results):
    return tuple(dict(zip(results, field, strict=True)) for field in zip(*results.values(), strict=True))


_KIND = pyspiel.GameType
_TAKING = _KIND(
    "taking", "Taking", _KIND.Dynamics.SEQUENTIAL, _KIND.ChanceMode.DETERMINISTIC,
    _KIND.Information.PERFECT_INFORMATION, _KIND.Utility.ZERO_SUM, _KIND.RewardModel.TERMINAL,
    2, 2, False, False, False, True, {},
)  # fmt: skip


class Taking(pyspiel.Game):
    """Take one or two of five stones, and win with the last. The right move leaves a multiple of three."""

    def __init__(self, reward=1.0, shift=0.0, spread=1.0):
        super().__init__(_TAKING, pyspiel.GameInfo(2, 0, 2, -reward, reward, 0.0, 5), {})
        self.reward, self.shift, self.spread = reward, shift, spread

    def new_initial_state(self):
        return _Stones(self)

    def make_py_observer(self, iig_obs_type=None, params=None):
        return _View(self)


class _Stones(pyspiel.State):
    def __init__(self, game):
        super().__init__(game)
        self.left, self.mover, self.reward = 5, 0, game.reward

    def current_player(self):
        return self.mover if self.left else pyspiel.PlayerId.TERMINAL

    def _legal_actions(self, player):
        return [0, 1][: self.left]

    def _apply_action(self, action):
        self.left, self.mover = self.left - action - 1, 1 - self.mover

    def is_terminal(self):
        return not self.left

    def returns(self):
        first = 0.0 if self.left else self.reward if self.mover else -self.reward
        return [first, -first]


class _View:
    def __init__(self, game):
        self.shift, self.spread, self.tensor = game.shift, game.spread, np.zeros(6, np.float32)
        self.dict = {"observation": self.tensor}

    def string_from(self, state, player):
        return str(state.left)

    def set_from(self, state, player):
        self.tensor[:] = self.shift + self.spread * np.eye(6)[state.left]
