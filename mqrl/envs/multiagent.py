"""The interface of an environment with several agents, which PettingZoo's and OpenSpiel's are adapted to."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.envs.arguments import Arguments
from mqrl.envs.batch import InfoTotals
from mqrl.envs.metrics import Numbers
from mqrl.wire.spaces import EnvSpec


class AgentObs(NamedTuple):
    """What one agent observes, and its legal actions."""

    leaves: list[np.ndarray]  # never overwritten by a later step
    mask: np.ndarray | None


def stack_observations(seen: Sequence[AgentObs]) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Returns one [N, ...] array for each leaf, and the masks [N, logits] if there are any."""
    leaves = [np.array(rows) for rows in zip(*(obs.leaves for obs in seen), strict=True)]
    return leaves, None if seen[0].mask is None else np.array([obs.mask for obs in seen])


class MultiAgentStep(NamedTuple):
    """The result of a reset or a step, by agent number. The episode is over when nobody is to move."""

    to_move: dict[int, AgentObs]
    rewards: dict[int, float]  # each is for that agent's latest move
    left: dict[int, AgentObs | None]  # who has left: its last observation, or None if it was terminated
    info: Mapping[int, Numbers] = {}  # what each agent gave towards the episode's metrics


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
    """The copies of such an environment in one process. Start calls in them, and take the `results`."""

    paced = False  # whether the copies step at their own pace, so that `results` may lack some

    def __init__(
        self,
        copies: list[MultiAgentEnv],
        info: InfoTotals,
        arguments: Arguments,
        on_progress: Callable[[], None],
    ) -> None:
        self.copies, self.info, self.arguments, self.on_progress = copies, info, arguments, on_progress
        self.count, self.metadata = len(copies), copies[0].metadata
        self._started: deque[tuple[int, Callable[[Any], MultiAgentStep], Any]] = deque()

    @property
    def spec(self) -> EnvSpec:
        return self.copies[0].spec

    def reset(self, seed: int) -> None:
        """Resets every copy. Copy n gets `seed + n`."""
        for n in range(self.count):
            self.reset_copy(n, seed + n)
            self.on_progress()

    def reset_copy(self, n: int, seed: int | None) -> MultiAgentStep:
        """Starts copy n's next episode, with any new arguments."""
        if n in self.arguments.behind:
            self.copies[n] = self.arguments.renew(n)
            seed = self.arguments.seeds[n] if seed is None else seed
        if seed is not None:
            self.arguments.seeds[n] = seed
        return self.copies[n].reset(seed)

    def start_reset(self, n: int, seed: int | None = None) -> None:
        self._started.append((n, functools.partial(self.reset_copy, n), seed))

    def start_step(self, n: int, actions: Mapping[int, Any]) -> None:
        self._started.append((n, self.copies[n].step, actions))

    def results(self) -> Iterator[tuple[int, MultiAgentStep | None]]:
        """Yields each copy's result, also of what is started meanwhile. None is for a copy that was lost."""
        while self._started:
            n, call, argument = self._started.popleft()
            yield n, call(argument)
            self.on_progress()

    def failures(self, n: int) -> int:
        """Returns how often in a row copy n has been lost."""
        return 0

    def last_failure(self) -> str:
        return ""

    def render(self) -> Any:
        return self.copies[0].render()

    def close(self) -> None:
        for env in self.copies:
            env.close()
