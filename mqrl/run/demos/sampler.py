"""A collector's sampler in a run with a controller. It plays that for as long as the versions ask it to.

Each collector takes its share of the episodes, and plays them to their ends on no more copies
than that takes. Playing all its copies would cost many times the steps, and favour short episodes. Shares go
by slot, since the first collector to get a credit cannot know how many others are about to.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from mqrl.acting.actor import RandomActor
from mqrl.acting.rollout import SEEDS_BELOW, Sampler
from mqrl.acting.trajectories import Transition, build_trajectory
from mqrl.envs.batch import EnvBatch
from mqrl.envs.gymnasium import PythonBatch
from mqrl.envs.multiagent import AgentObs, stack_observations
from mqrl.envs.processes import ProcessCopies
from mqrl.run.demos.controller import Action, Controller
from mqrl.run.record import Record
from mqrl.wire.demonstrations import EPISODES_LEFT, STEPS_KEPT, WithDemonstrations, marked
from mqrl.wire.tensors import Tensors

IDLE_S = 0.02
# Each demonstration brings a new version. After so many times `collector.segment_max_s` with none, whoever
# had the episodes that are left must have lost them.
PATIENCE = 2.5

Results = list[tuple[int, Any]]  # as `ProcessCopies.results` gives them


class DemonstratingSampler:
    """Stands in for the algorithm's sampler while the version in hand asks for demonstrations."""

    def __init__(
        self,
        record: Record,
        envs: EnvBatch,
        rng: np.random.Generator,
        usual: Sampler,
        make_usual: Callable[[int], Sampler],
        slot: int,
        on_progress: Callable[[], None],
    ) -> None:
        """`make_usual` takes a seed, and makes the algorithm's sampler anew once it has the copies back."""
        self._envs, self._rng = envs, rng
        self._make_demonstrator = partial(Demonstrator, record, envs, rng, slot, on_progress)
        self.usual, self._make_usual = usual, make_usual
        self._demonstrator: Demonstrator | None = None

    @property
    def episodes(self) -> int:
        return (self._demonstrator or self.usual).episodes

    @property
    def failure(self) -> Exception | None:
        return (self._demonstrator or self.usual).failure

    def load(self, acting: Tensors) -> None:
        if EPISODES_LEFT in acting:
            self._demonstrator = self._demonstrator or self._make_demonstrator()
            self._demonstrator.ask_for(int(acting[EPISODES_LEFT]), int(acting[STEPS_KEPT]))
            return
        if self._demonstrator:
            _await_calls(self._envs)
            self.usual, self._demonstrator = self._make_usual(int(self._rng.integers(SEEDS_BELOW))), None
        self.usual.load(acting)

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        if self._demonstrator:
            self._demonstrator.take_share(rank, fleet)
        else:
            self.usual.begin(rank, fleet, length)

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        return (self._demonstrator or self.usual).record(should_end)


@dataclass
class _Copy:
    """One copy's steps that are not yet in a segment, and its present episode."""

    stream: np.ndarray  # an id, and the steps so far
    steps: list[Transition[AgentObs]] = field(default_factory=list)
    episodes: list[tuple[float, int]] = field(default_factory=list)  # that ended among those steps
    act: Callable[[AgentObs, int], Action] | None = None
    move: Transition[AgentObs] | None = None  # the step under way
    total: float = 0.0
    length: int = 0
    is_outdated: bool = False  # whether that episode began with other arguments, and so has no score


class Demonstrator:
    """Plays whole episodes with the controller. Each segment has the steps of one copy."""

    def __init__(
        self,
        record: Record,
        envs: EnvBatch,
        rng: np.random.Generator,
        slot: int,
        on_progress: Callable[[], None],
    ) -> None:
        assert isinstance(record.schema, WithDemonstrations)
        self._sent = 0  # episodes
        self._failure: Exception | None = None
        self._record, self._schema, self._rng = record, record.schema.demonstrations, rng
        self._info, self._arguments, self._slot, self._on_progress = (
            envs.info,
            envs.arguments,
            slot,
            on_progress,
        )
        _await_calls(envs)
        self._envs: ProcessCopies | _FirstCopy | _InWaves
        if isinstance(envs, ProcessCopies):
            self._envs = envs
        else:
            self._envs = _FirstCopy(envs) if isinstance(envs, PythonBatch) else _InWaves(envs, rng)
        self._playing: dict[int, _Copy] = {}
        self._finished = deque[Tensors]()
        self._left = 0  # the episodes that the learner lacks
        self._share = self._owed = 0  # its own, and those of them that it is yet to start
        self._steps_kept, self._heard_at = 0, time.monotonic()

    @property
    def episodes(self) -> int:
        """The number that it has sent, or 0 while recycling the collector would lose other copies' play."""
        return 0 if self._finished or len(self._playing) > 1 else self._sent

    @property
    def failure(self) -> Exception | None:
        """The environment's error, once the steps before it have been sent."""
        return None if self._left and self._finished else self._failure

    def ask_for(self, episodes: int, steps_kept: int) -> None:
        """Notes how many episodes the learner still lacks, and whether it has had more steps."""
        if steps_kept != self._steps_kept:  # a version is also published again when it has gone stale
            self._steps_kept, self._heard_at = steps_kept, time.monotonic()
        self._left = max(episodes, 0)

    def take_share(self, rank: int, fleet: int) -> None:
        """Fits its part of the episodes to the fleet, and takes on more if nobody seems to be playing."""
        if self._arguments.take_news():
            self._forget_scores()
        if not self._left:
            return
        config, at_once, slot = self._record.config, self._at_once, self._slot
        rounds, rest = divmod(config.start.demo_episodes, at_once * max(fleet, slot + 1))
        share = rounds * at_once + min(max(rest - slot * at_once, 0), at_once)
        self._owed, self._share = min(self._owed + share - self._share, self._left), share
        quiet_s = time.monotonic() - self._heard_at
        if not self._playing and self._owed <= 0 and quiet_s > PATIENCE * config.collector.segment_max_s:
            self._owed, self._heard_at = len(range(rank, self._left, fleet)), time.monotonic()

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        while self._left and not (self._finished or self._failure) and self._start_episodes():
            try:
                results = self._envs.results()
            except Exception as error:
                self._failure, results = error, []
            for n, result in results:
                self._advance(n, result)
            self._on_progress()
            if self._failure or should_end():
                for copy in self._playing.values():
                    self._close_segment(copy)
                break
        if self._left and self._finished:
            self._heard_at, self._sent = (
                time.monotonic(),
                self._sent + len(self._finished[0]["episodes"]),
            )
            return self._finished.popleft()
        time.sleep(0 if self._left and self._playing else IDLE_S)
        return None

    @cached_property
    def _controller(self) -> Controller:
        return Controller(self._record)

    @property
    def _at_once(self) -> int:
        return 1 if self._controller.keeps_state else self._envs.count

    def _forget_scores(self) -> None:
        """Gives a length of 0, which no score counts, to the episodes that are open or not yet sent."""
        for segment in self._finished:
            segment["episodes"][:] = 0
        for copy in self._playing.values():
            copy.episodes, copy.is_outdated = [(0.0, 0)] * len(copy.episodes), True

    def _start_episodes(self) -> bool:
        """Starts what it owes in idle copies. Returns whether any copy is playing."""
        if self._owed > 0 and (room := self._at_once - len(self._playing)):
            idle = sorted(set(range(self._envs.count)) - self._playing.keys(), key=self._envs.failures)
            for n in idle[: min(self._owed, room)]:
                self._playing[n] = _Copy(np.array([self._rng.integers(2**63), 0]))
                self._reset(n)
        return bool(self._playing)

    def _reset(self, n: int) -> None:
        self._owed, self._playing[n].is_outdated = self._owed - 1, False
        self._envs.start_reset(n, int(self._rng.integers(SEEDS_BELOW)))

    def _advance(self, n: int, result: list[Any] | None) -> None:
        """Takes what came of copy n's reset or step, and gives it something to do next."""
        copy = self._playing[n]
        if result is None:  # its process has ended, and the episode is played again
            self._owed += 1
            self._close_segment(self._playing.pop(n))
            return
        seen, move = AgentObs(*result[:2]), copy.move
        if move:
            copy.total, copy.length, copy.move = copy.total + result[2], copy.length + 1, None
            is_endless = copy.length == self._record.config.eval.max_episode_steps
            move.reward, move.terminated, move.next_obs = result[2], result[3], seen
            move.truncated = result[4] or (is_endless and not move.terminated)
            copy.steps.append(move)
            if move.done:
                copy.episodes.append((0.0, 0) if copy.is_outdated else (copy.total, copy.length))
            if len(copy.steps) == self._schema.max_steps or (move.done and self._owed <= 0):
                self._close_segment(copy)
        else:
            copy.act, copy.total, copy.length = self._controller.start_episode(), 0.0, 0
        if not (move and move.done):
            assert copy.act
            action = copy.act(seen, copy.length)
            copy.move = Transition(seen, b"", action.discrete, action.continuous, 0.0)
            self._envs.start_steps([n], action.leaves)
        elif self._owed > 0:
            self._reset(n)
        else:
            del self._playing[n]

    def _close_segment(self, copy: _Copy) -> None:
        if not copy.steps:
            return
        arrays = build_trajectory([copy.steps], self._schema, stack_observations)
        episodes = np.array(copy.episodes, float).reshape(-1, 2)
        # An infinite reward costs its own segment, not also the later one in which its episode ends.
        arrays["episodes"] = episodes[np.isfinite(episodes[:, 0])]
        arrays["info"], arrays["stream"] = self._info.take(), copy.stream.copy()
        copy.stream[1] += len(copy.steps)
        copy.steps, copy.episodes = [], []
        self._finished.append(marked(arrays))


class _FirstCopy:
    """Steps the first of several copies that share a process, where playing more would save no time."""

    count = 1

    def __init__(self, envs: PythonBatch) -> None:
        self._envs = envs
        self._call: Callable[[], list[Any] | None] = list

    def failures(self, n: int) -> int:
        return 0

    def start_reset(self, n: int, seed: int) -> None:
        self._call = lambda: self._envs.reset_alone(None)  # its collector has seeded it

    def start_steps(self, copies: list[int], actions: list[np.ndarray]) -> None:
        self._call = lambda: self._envs.step_alone(self._envs.spec.action.each(actions)[0])

    def results(self) -> Results:
        outcome, seen = self._call() or [], [rows[0, ...].copy() for rows in self._envs.arrays]
        mask = seen.pop() if self._envs.spec.mask_in else None
        return [(0, [seen, mask, *outcome])]


class _InWaves:
    """Steps a vector environment, whose copies cannot rest. Those with no episode to play act at random."""

    def __init__(self, envs: EnvBatch, rng: np.random.Generator) -> None:
        self.count, self._envs, self._random = envs.count, envs, RandomActor(envs.spec, rng)
        self._resets: dict[int, int] = {}  # with their seeds; they wait until no copy is stepping
        self._actions: dict[int, list[np.ndarray]] = {}

    def failures(self, n: int) -> int:
        return 0

    def start_reset(self, n: int, seed: int) -> None:
        self._resets[n] = seed

    def start_steps(self, copies: list[int], actions: list[np.ndarray]) -> None:
        self._actions[copies[0]] = actions

    def results(self) -> Results:
        if not self._actions:
            resets, self._resets = self._resets, {}
            self._obs, self._mask = self._envs.reset(min(resets.values()))
            return [(n, self._seen(n)) for n in resets]
        given, self._actions = self._actions, {}
        actions = self._random.act(self._obs, self._mask, self._random.blank_state(self.count)).action
        for n, leaves in given.items():
            for rows, own in zip(actions, leaves, strict=True):
                rows[n] = own[0]
        step = self._envs.step(actions)
        self._obs, self._mask, leaves_count = step.obs, step.mask, len(step.obs)
        last = {
            n: [final[:leaves_count], final[-1] if len(final) > leaves_count else None]
            for n, final in zip(np.flatnonzero(step.truncated).tolist(), step.final, strict=True)
        }
        outcomes = np.stack([step.terminated, step.truncated], axis=1).tolist()
        return [(n, [*(last.get(n) or self._seen(n)), float(step.reward[n]), *outcomes[n]]) for n in given]

    def _seen(self, n: int) -> list[Any]:
        return [
            [rows[n, ...].copy() for rows in self._obs],
            None if self._mask is None else self._mask[n].copy(),
        ]


def _await_calls(envs: EnvBatch) -> None:
    """Lets copies with processes of their own finish what the sampler before has started."""
    while isinstance(envs, ProcessCopies) and envs.has_calls:
        envs.results()
