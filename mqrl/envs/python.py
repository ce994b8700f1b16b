"""Ordinary Gymnasium environments, stepped one after another and reset as soon as they end."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.config.sections import EnvSettings
from mqrl.envs.batch import (
    InfoTotals,
    Misbehaved,
    Step,
    as_number,
    last_leaves,
    leaf_value,
    read_mask,
    require_legal_actions,
)
from mqrl.envs.describe import describe
from mqrl.envs.mask_places import MaskFinder, called, has_mask_method
from mqrl.wire.spaces import EnvSpec


class PythonBatch:
    spec: EnvSpec

    def __init__(self, envs: list[gym.Env], settings: EnvSettings, on_progress: Callable[[], None]) -> None:
        self.count = len(envs)
        self.info, self._finder = InfoTotals(settings.info), MaskFinder(settings.mask)
        self.metadata: Mapping[str, Any] = envs[0].metadata
        self._envs = envs
        self._bare, self._limits = zip(*map(_unwrapped, envs), strict=True)
        self._steppers = [env.step for env in self._bare]
        self._clock = 0
        self._cut_at = list(self._limits)  # on that clock
        self._on_progress = on_progress
        self._all_valid = np.ones(self.count, bool)

    def reset(self, seed: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        self._clock, self._cut_at = 0, list(self._limits)
        for n, env in enumerate(self._envs):
            result = env.reset(seed=seed + n)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise Misbehaved("reset() must return (observation, info), as Gymnasium's does.")
            if n == 0:
                both = env.observation_space, env.action_space
                self._prepare(
                    describe(
                        *both, self._finder.find(*both, result[1], functools.partial(has_mask_method, env))
                    )
                )
            self._keep(n, *result)
            self._on_progress()
        if self._mask is not None:
            require_legal_actions(self.spec, self._mask)
        return self._obs, self._mask

    def step(self, actions: Sequence[np.ndarray]) -> Step:
        terminated, truncated = np.zeros(self.count, bool), np.zeros(self.count, bool)
        rewards, final = [], []
        # This loop is most of a collector's time, so the common case stays out of function calls.
        charted, on_progress, each = self.info.fields, self._on_progress, self.spec.action.each(actions)
        clock = self._clock = self._clock + 1
        for n, step, action, cut_at, row in zip(
            range(self.count), self._steppers, each, self._cut_at, self._rows, strict=True
        ):
            result = step(action)
            try:
                obs, reward, ended, cut, info = result
            except (TypeError, ValueError):
                raise Misbehaved(
                    "step() must return (observation, reward, terminated, truncated, info)."
                ) from None
            rewards.append(reward if type(reward) is float else as_number(reward))
            if charted:
                self.info.add(info)
            if ended or cut or clock >= cut_at:
                (terminated if ended else truncated)[n] = True
                if not ended:
                    final.append(last_leaves(self.spec, obs))
                    final[-1] += [self._read_mask(n, obs, info)] if self.spec.mask_in else []
                obs, info = self._bare[n].reset()
                self._cut_at[n] = clock + self._limits[n]
            try:
                row[:] = obs  # a memoryview takes only its own dtype and shape, and is quicker than NumPy
            except (TypeError, ValueError, BufferError):
                self._keep(n, obs, info)
            else:
                if info:
                    self._keep_mask(n, obs, info)
            on_progress()
        if self._mask is not None:
            require_legal_actions(self.spec, self._mask)
        return Step(
            self._obs,
            self._mask,
            np.array(rewards),
            terminated,
            truncated,
            self._all_valid,
            final,
        )

    def render(self) -> Any:
        return self._envs[0].render()

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _prepare(self, spec: EnvSpec) -> None:
        self.spec = spec
        leaves = spec.observation.leaves
        self._obs = [np.zeros((self.count, *leaf.shape), leaf.wire_dtype) for leaf in leaves]
        self._mask = np.ones((self.count, spec.logits), bool) if spec.mask_in else None
        first = leaves[0]
        is_vector = not first.path and not spec.mask_in and len(first.shape) == 1
        self._rows: list[Any] = [row.data if is_vector else None for row in self._obs[0]]
        # Only floats can be copied in unchecked: a cast to integers may lose values silently.
        self._plain_shape = first.shape if not first.path and first.dtype.kind == "f" else None

    def _keep(self, n: int, obs: Any, info: Any) -> None:
        if type(obs) is np.ndarray and obs.shape == self._plain_shape and obs.dtype.kind == "f":
            with np.errstate(over="ignore"):  # the learner names what float32 cannot hold
                self._obs[0][n] = obs
        else:
            for rows, leaf in zip(self._obs, self.spec.observation.leaves, strict=True):
                rows[n] = leaf_value(leaf, obs)
        self._keep_mask(n, obs, info)

    def _keep_mask(self, n: int, obs: Any, info: Any) -> None:
        if self._mask is not None:
            self._mask[n] = self._read_mask(n, obs, info)
        elif self.spec.logits:
            self._finder.refuse_late(info)

    def _read_mask(self, n: int, obs: Any, info: Any) -> np.ndarray:
        if self.spec.mask_in == "method":
            info = {self.spec.mask_name: called(self._envs[n].get_wrapper_attr(self.spec.mask_name))}
        return read_mask(self.spec, obs, info)


def _unwrapped(env: gym.Env) -> tuple[gym.Env, float]:
    """Without the two wrappers that `gym.make` adds, and its time limit. They cost a tenth of CartPole."""
    limit = math.inf
    if type(env) is gym.wrappers.TimeLimit:
        limit, env = env._max_episode_steps, env.env
    return env.env if type(env) is gym.wrappers.OrderEnforcing else env, limit
