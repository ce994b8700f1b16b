"""The interface of an environment with several agents, which PettingZoo's and OpenSpiel's are adapted to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.envs.batch import InfoTotals
from mqrl.wire.spaces import EnvSpec


class AgentObs(NamedTuple):
    """What one agent observes, and its legal actions."""

    leaves: list[np.ndarray]  # never overwritten by a later step
    mask: np.ndarray | None


class MultiAgentStep(NamedTuple):
    """The result of a reset or a step, by agent number. The episode is over when nobody is to move."""

    to_move: dict[int, AgentObs]
    rewards: dict[int, float]  # each is for that agent's latest move
    left: dict[int, AgentObs | None]  # who has left: its last observation, or None if it was terminated


class MultiAgentEnv(Protocol):
    """One copy of an environment with several agents, who may move at once or in turns."""

    spec: EnvSpec  # known after the first reset
    metadata: Mapping[str, Any]

    def reset(self, seed: int | None = None) -> MultiAgentStep: ...

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        """Takes an action for each agent that is to move, by agent number."""

    def render(self) -> Any: ...
    def close(self) -> None: ...


class MultiAgentBatch:
    """The copies of such an environment in one process. Each is stepped by itself."""

    def __init__(
        self, copies: Sequence[MultiAgentEnv], info: InfoTotals, on_progress: Callable[[], None]
    ) -> None:
        self.copies, self.info, self.on_progress = copies, info, on_progress
        self.count, self.metadata = len(copies), copies[0].metadata

    @property
    def spec(self) -> EnvSpec:
        return self.copies[0].spec

    def reset(self, seed: int) -> None:
        """Resets every copy. Copy n gets `seed + n`."""
        for n, env in enumerate(self.copies):
            env.reset(seed + n)
            self.on_progress()

    def render(self) -> Any:
        return self.copies[0].render()

    def close(self) -> None:
        for env in self.copies:
            env.close()
