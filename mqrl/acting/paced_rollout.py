"""The sampler for copies that step at their own pace, and the fair sample of episodes that it reports."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.rollout import SEEDS_BELOW
from mqrl.acting.trajectories import Transition, build_trajectory
from mqrl.envs.metrics import Numbers, Tally, add_step
from mqrl.envs.multiagent import AgentObs, stack_observations
from mqrl.envs.processes import ProcessCopies
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

Report = TypeVar("Report")

ROUNDS_AHEAD = 2  # by which a copy may lead the slowest, before its episodes are left out of the sample
ENDLESS_STEPS = 30_000  # an episode that has gone on for so long holds up no round

# A forward pass costs about the same for one copy as for several. So with many, it waits a share of a step
# for more to be ready, which idles each for half as long.
GATHER_FROM, GATHER_SHARE, LONGEST_GATHER_S = 24, 0.12, 0.008


class EpisodeSample(Generic[Report]):
    """Passes on finished episodes in rounds of one from every copy.

    Taking them as they end would favour quick episodes and quick copies. Whether an episode counts is settled
    as it starts, so that cannot depend on how it goes.
    """

    def __init__(self, copies: int) -> None:
        self._held = [deque[Report]() for _ in range(copies)]
        self._counts = [False] * copies  # whether each one's present episode is in the sample
        self._awaited = set(range(copies))
        self.finished = 0  # 0 until a round is passed on, so that no collector is recycled before that
        self._unannounced = 0
        self._due = deque[Report | None]()

    def start(self, copy: int, *, is_outdated: bool = False) -> None:
        """An episode `is_outdated` if the arguments changed during its reset."""
        self._counts[copy] = len(self._held[copy]) < ROUNDS_AHEAD and not is_outdated
        self._awaited.add(copy)

    def forget(self) -> None:
        """Leaves all episodes so far out of the sample, the open ones too."""
        self._due = deque([None] * (len(self._due) + sum(map(len, self._held))))
        self._held, self._counts = [deque() for _ in self._held], [False] * len(self._held)

    def finish(self, copy: int, report: Report) -> None:
        self._unannounced += 1
        if self._counts[copy]:
            self._held[copy].append(report)
            self._close_rounds()
        else:
            self._due.append(None)

    def excuse(self, copy: int) -> None:
        """Lets rounds close without this copy, until it starts another episode."""
        self._awaited.discard(copy)
        self._close_rounds()

    def take(self, most: int) -> list[Report | None]:
        """Returns the episodes that are due, with None for each that is only to be counted."""
        due = [self._due.popleft() for _ in range(min(most, len(self._due)))]
        if self.finished or any(report is not None for report in due):
            self.finished, self._unannounced = self.finished + self._unannounced, 0
        return due

    def _close_rounds(self) -> None:
        while any(self._held) and all(self._held[copy] for copy in self._awaited):
            self._due.extend(own.popleft() for own in self._held if own)


class PacedRollout:
    """Acts for whichever copies are ready. Each has a column of the trajectory, as long as it got.

    A step that is under way as a segment closes opens its column in a later one, with the probability that it
    was chosen with. Leaving it out would hide from the learner whatever makes a step slow.
    """

    def __init__(
        self,
        envs: ProcessCopies,
        actor: Actor,
        schema: TrajectorySchema,
        seed: int,
    ) -> None:
        self.failure: Exception | None = None
        self._envs, self._actor, self._schema = envs, actor, schema
        self._length, self._stream = schema.max_steps, self._new_stream()
        self._state = actor.blank_state(envs.count)
        self._gather_s, self._has_lost_a_copy = 0.0, False
        self._ready: dict[int, AgentObs] = {}
        self._moves: dict[int, Transition[AgentObs]] = {}  # the steps under way
        self._totals = [(0.0, 0)] * envs.count  # each episode's return and length
        self._tallies: list[Tally] = [{} for _ in range(envs.count)]
        self._sample = EpisodeSample[tuple[float, int, Numbers]](envs.count)
        for copy in range(envs.count):
            envs.start_reset(copy, seed + copy)

    @property
    def episodes(self) -> int:
        return self._sample.finished

    def load(self, acting: Tensors) -> None:
        self._actor.load(acting)

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        self._actor.begin(rank, fleet)
        self._length = length or self._schema.max_steps
        if self._envs.arguments.take_news():
            self._sample.forget()

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        """Plays until the segment has its steps, or a column is full, or a copy is lost."""
        columns: list[list[Transition[AgentObs]]] = [[] for _ in range(self._envs.count)]
        steps, is_over, started = 0, False, time.monotonic()
        while not is_over:
            self._act()
            if self._gather_s:
                time.sleep(self._gather_s)
            try:
                results = self._envs.results()
            except Exception as error:
                self.failure = error
                break
            for copy, result in results:
                if result is None:
                    self._replace(copy)
                    is_over = self._has_lost_a_copy = True  # no other episode may follow an unfinished one
                elif move := self._moves.pop(copy, None):
                    columns[copy].append(self._completed(copy, move, result))
                    steps += 1
                    is_over |= len(columns[copy]) == self._schema.max_steps
                else:
                    self._ready[copy], self._state[copy], self._totals[copy] = AgentObs(*result), 0, (0.0, 0)
                    self._tallies[copy] = {}
                    self._sample.start(copy, is_outdated=copy in self._envs.arguments.behind)
            is_over |= steps >= self._length * self._envs.count or should_end()
        if steps:
            alive = self._envs.census()[0]
            step_s = (time.monotonic() - started) * alive / steps
            self._gather_s = min(GATHER_SHARE * step_s, LONGEST_GATHER_S) * (alive >= GATHER_FROM)
        arrays = self._segment(columns, steps) if steps else None
        if self._has_lost_a_copy:  # whose next steps do not follow from its last
            self._stream, self._has_lost_a_copy = self._new_stream(), False
        return arrays

    def _new_stream(self) -> np.ndarray:
        """Returns an id, which is negative where columns end apart, and a count of segments."""
        return np.array([-self._actor.rng.spawn(1)[0].integers(1, 2**62), 0])

    def _act(self) -> None:
        if not self._ready:
            return
        copies, seen, self._ready = list(self._ready), list(self._ready.values()), {}
        self._actor.rows, state = (copies, self._envs.count), self._state[copies]
        decision = self._actor.act(*stack_observations(seen), state)
        self._state[copies] = decision.state
        self._envs.start_steps(copies, decision.action)
        moves = map(Transition, seen, state, decision.discrete, decision.continuous, decision.logp.tolist())
        self._moves.update(zip(copies, moves, strict=True))

    def _completed(self, copy: int, move: Transition[AgentObs], result: list[Any]) -> Transition[AgentObs]:
        """Fills in a step's outcome, and gives its copy something to do next."""
        leaves, mask, move.reward, move.terminated, move.truncated, numbers = result
        move.next_obs = AgentObs(leaves, mask)
        total, length = self._totals[copy]
        self._totals[copy] = total + move.reward, length + 1
        if numbers:
            add_step(self._tallies[copy], numbers)
        if move.done:
            self._sample.finish(copy, (*self._totals[copy], self._envs.info.metrics.of(self._tallies[copy])))
            self._envs.start_reset(copy)
        else:
            self._ready[copy] = move.next_obs
            if length == ENDLESS_STEPS:
                self._sample.excuse(copy)
        return move

    def _replace(self, copy: int) -> None:
        self._moves.pop(copy, None)
        self._ready.pop(copy, None)
        self._sample.excuse(copy)
        self._envs.start_reset(copy, int(self._actor.rng.integers(SEEDS_BELOW)))

    def _segment(self, columns: list[list[Transition[AgentObs]]], steps: int) -> Tensors:
        arrays = build_trajectory(columns, self._schema, stack_observations)
        # An infinite reward costs its own segment, not also the later one in which its episode is reported.
        episodes = [own if own and math.isfinite(own[0]) else (0, 0, {}) for own in self._sample.take(steps)]
        arrays["episodes"] = np.array([own[:2] for own in episodes], float).reshape(-1, 2)
        arrays["info"] = self._envs.info.take()
        arrays |= self._envs.info.metrics.encode(own[2] for own in episodes)
        arrays["stream"] = self._stream.copy()
        self._stream[1] += 1
        self._actor.annotate(arrays)
        return arrays
