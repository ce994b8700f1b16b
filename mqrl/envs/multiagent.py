"""An environment with several agents, with the same behaviour whatever it is underneath."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.envs.batch import InfoTotals
from mqrl.wire.spaces import EnvSpec


class AgentObs(NamedTuple):
    leaves: list[np.ndarray]  # a copy of each leaf
    mask: np.ndarray | None


class MultiAgentStep(NamedTuple):
    """What a step brought, by agent number. The episode is over when nobody is to move."""

    to_move: dict[int, AgentObs]
    rewards: dict[int, float]  # each is for that agent's latest move
    left: dict[
        int, AgentObs | None
    ]  # the last observation of one who was truncated; None after a termination


class MultiAgentEnv(Protocol):
    spec: EnvSpec  # known after the first reset
    metadata: Mapping[str, Any]

    def reset(self, seed: int | None = None) -> MultiAgentStep: ...

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        """Takes an action for each agent that is to move."""

    def render(self) -> Any: ...
    def close(self) -> None: ...


class MultiAgentBatch:
    """The copies in one process."""

    def __init__(
        self, copies: Sequence[MultiAgentEnv], info: InfoTotals, on_progress: Callable[[], None]
    ) -> None:
        self.copies, self.info, self.on_progress = copies, info, on_progress
        self.count, self.metadata = len(copies), copies[0].metadata

    @property
    def spec(self) -> EnvSpec:
        return self.copies[0].spec

    def reset(self, seed: int) -> None:
        """Table n gets `seed + n`."""
        for n, table in enumerate(self.copies):
            table.reset(seed + n)
            self.on_progress()

    def render(self) -> Any:
        return self.copies[0].render()

    def close(self) -> None:
        for table in self.copies:
            table.close()
