"""A game for two whose `info` says which process played it, and after how many steps."""

import os
import time
from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from mqrl.fleet.spawn import TAG_VARIABLE
from tests.chaos.numbered import STEP_S
from tests.chaos.witness import Span

INFO = '["worker", "clock"]'
ROUNDS = 3


class Duel(ParallelEnv):
    """In each round, the higher number takes a point from the lower."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["left", "right"]

    def __init__(self) -> None:
        self._worker, self._clock = int(os.environ[TAG_VARIABLE].rpartition(".")[2], 16), 0

    def observation_space(self, agent):
        return spaces.Discrete(ROUNDS)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._each(0), self._each({})

    def step(self, actions):
        time.sleep(STEP_S)
        self._clock += 1
        lead, over = np.sign(actions["left"] - actions["right"]), self._clock % ROUNDS == 0
        self.agents = [] if over else self.agents
        info = {"worker": self._worker, "clock": self._clock}
        obs, rewards = self._each(self._clock % ROUNDS), {"left": lead, "right": -lead}
        return obs, rewards, self._each(over), self._each(False), self._each(info)

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def span_of(segment) -> Span:
    """Of a collector with one environment. The mean clock of steps F + 1 to E is (F + 1 + E) / 2."""
    worker, clock = segment["info"][:, 0] / segment["info"][:, 1]
    steps = int(segment["steps"])
    first = round(clock - (steps + 1) / 2)
    return Span(int(worker), first, first + steps)
