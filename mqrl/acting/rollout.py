"""The `Sampler`, which is an algorithm's collecting half, and `Rollout`, the usual one."""

from collections import defaultdict
from collections.abc import Callable
from itertools import compress
from typing import Protocol

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.trajectories import TrajectoryBuilder
from mqrl.envs.arguments import Arguments
from mqrl.envs.batch import EnvBatch
from mqrl.envs.metrics import Numbers, Tally, add_step
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

SEEDS_BELOW = 2**30 - 2**18  # bounds the seeds of training; evaluation takes those from 2**30 up


class Sampler(Protocol):
    """Plays environments with a version's weights and makes segments. A collector drives one."""

    @property
    def episodes(self) -> int:
        """The number of finished episodes."""

    @property
    def failure(self) -> Exception | None:
        """The error that an environment raised, if any. The steps before it are still sent."""

    def load(self, acting: Tensors) -> None:
        """Loads the acting part of a version."""

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        """Prepares for a segment, as number `rank` of `fleet` living collectors, or of so many shares.

        `length` asks for fewer steps of each copy than a full segment has.
        """

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        """Plays and returns a segment, cut short once `should_end`, or None if there is nothing to send."""


class FirstRound:
    """Says which episodes count for a score just after the arguments changed, where copies step together.

    One that was open then does not. Nor does any until each copy has finished one with the new arguments,
    as the first to end are the quick ones, which in many tasks are the successes.
    """

    def __init__(self, copies: int, arguments: Arguments) -> None:
        self._earlier = set(range(copies) if arguments.behind else ())
        self._awaited = set(range(copies))
        self._patience = 100 * copies  # episodes, in case one copy's never ends

    @property
    def is_over(self) -> bool:
        return not self._awaited

    def counts(self, copy: int) -> bool:
        """Returns whether the episode that this copy has just finished counts."""
        self._patience -= 1
        if copy in self._earlier:
            self._earlier.remove(copy)
            return False
        self._awaited.discard(copy)
        return self.is_over or self._patience < 0


class Rollout:
    """Steps all copies together with one actor, and records a trajectory.

    Episodes and recurrent state carry over from one segment to the next.
    """

    def __init__(self, envs: EnvBatch, actor: Actor, schema: TrajectorySchema, seed: int) -> None:
        self.episodes, self._length = 0, schema.max_steps
        self.failure: Exception | None = None
        self._envs, self._actor, self._schema = envs, actor, schema
        self._obs, self._mask = envs.reset(seed)
        self._state = actor.blank_state(envs.count)
        self._stream = np.array([actor.rng.spawn(1)[0].integers(2**63), 0])  # an id, and the steps so far
        self._totals = np.zeros((2, envs.count))  # each episode's return and length
        self._tallies = defaultdict[int, Tally](dict)  # of those whose `info` has given a metric
        self._round: FirstRound | None = None

    def load(self, acting: Tensors) -> None:
        self._actor.load(acting)

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        self._actor.begin(rank, fleet)
        self._length = length or self._schema.max_steps
        if self._envs.arguments.take_news():
            self._round = FirstRound(self._envs.count, self._envs.arguments)

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        """Plays and returns a segment, cut short once `should_end`. Returns None if it has no steps.

        If an environment raises, this sets `failure` and returns the steps before it. They are marked neither
        terminated nor truncated, so the learner bootstraps from the last observation.
        """
        builder = TrajectoryBuilder(self._schema, self._length, padded=False)
        builder.set_state(slice(None), self._state)
        builder.set_observations(0, self._obs, self._mask)
        finals: list[list[np.ndarray]] = []
        steps, numbers = 0, list[dict[int, Numbers]]()
        while steps < self._length and not (steps and should_end()):
            decision = self._actor.act(self._obs, self._mask, self._state)
            try:
                step = self._envs.step(decision.action)
            except Exception as error:
                self.failure = error
                break
            builder.set_actions(steps, decision.discrete, decision.continuous, decision.logp)
            builder.set_outcomes(steps, step.reward, step.terminated, step.truncated, step.valid)
            steps += 1
            builder.set_observations(steps, step.obs, step.mask)
            finals += step.final
            numbers.append(step.info)
            self._obs, self._mask, self._state = step.obs, step.mask, decision.state
            if self._state.size:
                self._state = self._state * (step.valid & ~(step.terminated | step.truncated))[:, None]
        if parts := list(zip(*finals, strict=True)):  # each leaf, and then any mask
            builder.set_finals(parts[: len(self._obs)], parts[-1])
        return self._with_reports(builder.finish(steps), builder.reward[:steps], numbers)

    def _with_reports(
        self, arrays: Tensors, reward: np.ndarray, numbers: list[dict[int, Numbers]]
    ) -> Tensors | None:
        """Adds the finished episodes, the `info` totals, the stream's position and the actor's notes."""
        done = arrays["terminated"] | arrays["truncated"]
        with np.errstate(over="ignore", invalid="ignore"):  # the learner names a reward that is not finite
            episodes = self._tally(reward, arrays["valid"], done)
        if self._round and not self._round.is_over:  # an episode of length 0 is only counted
            episodes[[not self._round.counts(copy) for copy in done.nonzero()[1].tolist()]] = 0
        # A collector that was recycled for those would never give a score.
        self.episodes += int(np.count_nonzero(episodes[:, 1]))
        # An infinite reward costs its own segment, not also the later one in which its episode ends.
        arrays["episodes"] = episodes[finite := np.isfinite(episodes[:, 0])]
        if self._tallies or any(numbers):
            arrays |= self._envs.info.metrics.encode(compress(self._metrics(numbers, done), finite))
        arrays["info"], arrays["stream"] = self._envs.info.take(), self._stream.copy()
        self._stream[1] += len(reward)
        if not arrays["valid"].any():
            return None
        self._actor.annotate(arrays)
        return arrays

    def _tally(self, reward: np.ndarray, valid: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Adds steps [T, B] to the running totals. Returns each finished episode's return and length."""
        episodes, gains = [np.zeros((0, 2))], np.stack([reward, valid], axis=1)
        for gain, ended, endings in zip(gains, done, done.sum(axis=1), strict=True):
            self._totals += gain
            if endings:
                episodes.append(self._totals[:, ended].T)
                self._totals[:, ended] = 0
        return np.concatenate(episodes)

    def _metrics(self, numbers: list[dict[int, Numbers]], done: np.ndarray) -> list[Numbers]:
        """Adds each step's numbers to the tallies. Returns the metrics of the episodes that `_tally` does."""
        found, metrics = [], self._envs.info.metrics
        for by_copy, ended in zip(numbers, done, strict=True):
            for copy, own in by_copy.items():
                add_step(self._tallies[copy], own)
            found += [metrics.of(self._tallies.pop(copy, {})) for copy in np.flatnonzero(ended).tolist()]
        return found
