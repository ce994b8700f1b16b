"""Plays an actor in a batch of environments, and records segments.

An algorithm's collecting half, as the collector sees it.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.envs.batch import EnvBatch
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema


class Sampler(Protocol):
    @property
    def episodes(self) -> int:
        """That have ended so far."""

    @property
    def failure(self) -> Exception | None:
        """What an environment raised. The steps before it are still sent."""

    def load(self, acting: Tensors) -> None:
        """Takes the acting part of a version."""

    def begin(self, rank: int, fleet: int) -> None:
        """Before each segment. It is number `rank` of `fleet`: of the living collectors, or of the shares."""

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        """A segment, cut short once `should_end`, or None if there is nothing to send."""


SEEDS_BELOW = 2**30 - 2**18  # of training environments; evaluation takes those from 2**30 up

Arrays = dict[str, np.ndarray]


class Rollout:
    """Episodes and memory carry over from one segment to the next."""

    def __init__(self, envs: EnvBatch, actor: Actor, schema: TrajectorySchema, seed: int) -> None:
        self.episodes = 0
        self.failure: Exception | None = None
        self._envs, self._actor, self._schema = envs, actor, schema
        self._obs, self._mask = envs.reset(seed)
        self._state = actor.blank_state(envs.count)
        self._stream = np.array([actor.rng.spawn(1)[0].integers(2**63), 0])
        self._so_far = np.zeros((2, envs.count))  # each episode's return and length

    def load(self, acting: Arrays) -> None:
        self._actor.load(acting)

    def begin(self, rank: int, fleet: int) -> None:
        self._actor.begin(rank, fleet)

    def record(self, should_end: Callable[[], bool]) -> Arrays | None:
        """A segment, cut short once `should_end`, or None if it has no steps.

        If an environment raises, this sets `failure` and returns the steps before it. They end in no
        flag, so the learner bootstraps from the last observation.
        """
        layout = self._schema.layout(self._schema.max_steps)
        arrays = {name: np.empty(shape, dtype) for name, (shape, dtype) in layout.items()}
        obs_rows = [arrays[f"obs.{n}"] for n in range(len(self._obs))]
        if "state" in arrays:
            arrays["state"][:] = self._state
        finals: list[list[np.ndarray]] = []
        rewards = np.empty((self._schema.max_steps, self._envs.count))  # returns are summed in full precision
        columns = [arrays[name] for name in ("choice", "real", "logp", "terminated", "truncated", "valid")]
        discrete, continuous, logp, terminated, truncated, valid = columns
        steps = 0
        self._observe(arrays, obs_rows, 0)
        while steps < self._schema.max_steps and not (steps and should_end()):
            if self._mask is not None:
                arrays["mask"][steps] = self._mask
            decision = self._actor.act(self._obs, self._mask, self._state)
            try:
                step = self._envs.step(decision.action)
            except Exception as error:
                self.failure = error
                break
            discrete[steps], continuous[steps], logp[steps] = (
                decision.discrete,
                decision.continuous,
                decision.logp,
            )
            rewards[steps], valid[steps] = step.reward, step.valid
            terminated[steps], truncated[steps] = step.terminated, step.truncated
            self._obs, self._mask, self._state = step.obs, step.mask, decision.state
            steps += 1
            self._observe(arrays, obs_rows, steps)
            finals += step.final
            if self._state.size:
                self._state = self._state * (step.valid & ~(step.terminated | step.truncated))[:, None]
        with np.errstate(over="ignore", invalid="ignore"):  # the learner names a reward that is not finite
            arrays["reward"][:steps] = rewards[:steps]
            episodes = self._tally(rewards[:steps], valid[:steps], terminated[:steps] | truncated[:steps])
        return self._finish(arrays, steps, finals, episodes)

    def _tally(self, reward: np.ndarray, valid: np.ndarray, done: np.ndarray) -> np.ndarray:
        """[T, B] each -> the return and length of each episode that ended, in time order."""
        episodes, gains = [np.zeros((0, 2))], np.stack([reward, valid], axis=1)
        for gain, ended, endings in zip(gains, done, done.sum(axis=1), strict=True):
            self._so_far += gain
            if endings:
                episodes.append(self._so_far[:, ended].T)
                self._so_far[:, ended] = 0
        return np.concatenate(episodes)

    def _observe(self, arrays: Arrays, obs_rows: list[np.ndarray], step: int) -> None:
        if self._mask is not None:
            arrays["last_mask"][:] = self._mask
        for rows, leaf in zip(obs_rows, self._obs, strict=True):
            rows[step] = leaf

    def _finish(
        self, arrays: Arrays, steps: int, finals: list[list[np.ndarray]], episodes: np.ndarray
    ) -> Arrays | None:
        self.episodes += len(episodes)
        # An infinite reward costs its own segment, not also the later one in which its episode ends.
        arrays["episodes"] = episodes[np.isfinite(episodes[:, 0])]
        arrays["info"] = self._envs.info.take()
        arrays["stream"] = self._stream.copy()
        self._stream[1] += steps
        for n, leaves in enumerate(zip(*finals, strict=True)):
            arrays[f"final.{n}" if n < len(self._obs) else "final_mask"] = np.stack(leaves)
        layout = self._schema.layout(steps, len(finals), len(arrays["episodes"]))
        arrays = {name: arrays[name][: shape[0]] for name, (shape, _) in layout.items()}
        if not arrays["valid"].any():
            return None
        self._actor.annotate(arrays)
        return arrays
