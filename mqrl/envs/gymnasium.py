"""Adapts a list of ordinary Gymnasium environments to `EnvBatch`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.config.sections import EnvSettings
from mqrl.envs.arguments import Arguments
from mqrl.envs.batch import (
    InfoTotals,
    Misbehaved,
    OnStretch,
    Step,
    as_number,
    last_leaves,
    leaf_value,
    read_mask,
    require_legal_actions,
)
from mqrl.envs.describe import MaskFinder, called, describe, has_mask_method
from mqrl.wire.spaces import EnvSpec

_STEP_RETURNS = "step() must return (observation, reward, terminated, truncated, info)."


class PythonBatch:
    """Steps ordinary environments one after another, and resets each as soon as its episode ends."""

    spec: EnvSpec
    _on_stretch: OnStretch | None = None

    def __init__(self, envs: list[gym.Env], settings: EnvSettings, on_progress: Callable[[], None]) -> None:
        self.count, self.arguments = len(envs), Arguments(settings.kwargs, len(envs))
        self.info, self._finder = InfoTotals(settings), MaskFinder(settings.mask)
        self.metadata: Mapping[str, Any] = envs[0].metadata
        self._envs = envs
        self._bare, self._limits = map(list, zip(*map(_unwrapped, envs), strict=True))
        self._steppers = [env.step for env in self._bare]
        self._clock = 0  # steps since the reset
        self._cut_at = list(self._limits)  # when each copy's episode reaches its time limit
        self._on_progress = on_progress
        self._all_valid = np.ones(self.count, bool)

    def reset(self, seed: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        for n in sorted(self.arguments.behind):
            self._renew(n)
        self._clock, self._cut_at = 0, list(self._limits)
        self.arguments.seeds = list(range(seed, seed + self.count))
        for n, env in enumerate(self._envs):
            result = env.reset(seed=seed + n)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise Misbehaved("reset() must return (observation, info), as Gymnasium's does.")
            if n == 0:
                both, has = (env.observation_space, env.action_space), functools.partial(has_mask_method, env)
                self._prepare(describe(*both, self._finder.find(*both, result[1], has)))
            self._store(n, *result)
            self._on_progress()
        if self._mask is not None:
            require_legal_actions(self.spec, self._mask)
        return self._obs, self._mask

    def step(self, actions: Sequence[np.ndarray]) -> Step:
        terminated, truncated = np.zeros(self.count, bool), np.zeros(self.count, bool)
        rewards, final, numbers = [], [], {}
        # This loop is most of a collector's time, so the common case stays out of function calls.
        on_progress, each = self._on_progress, self.spec.action.each(actions)
        clock = self._clock = self._clock + 1
        for n, step, action, cut_at, row in zip(
            range(self.count), self._steppers, each, self._cut_at, self._step_rows, strict=True
        ):
            result = step(action)
            try:
                obs, reward, ended, cut, info = result
            except (TypeError, ValueError):
                raise Misbehaved(_STEP_RETURNS) from None
            rewards.append(reward if isinstance(reward, float) else as_number(reward))
            if info and (given := self.info.add(info)):
                numbers[n] = given
            if ended or cut or clock >= cut_at:
                (terminated if ended else truncated)[n] = True
                if not ended:
                    final.append(last_leaves(self.spec, obs))
                    final[-1] += [self._read_mask(n, obs, info)] if self.spec.mask_in else []
                obs, info = self._next_episode(n)
                self._cut_at[n] = clock + self._limits[n]
            try:
                row[:] = obs  # a memoryview takes only its own dtype and shape, and is quicker than NumPy
            except (TypeError, ValueError, BufferError):
                self._store(n, obs, info)
                if self._doubles is not None:
                    self._doubles[n] = self._obs[0][n]
            else:
                if info:
                    self._store_mask(n, obs, info)
            on_progress()
        if self._doubles is not None:
            with np.errstate(over="ignore"):  # the learner names what float32 cannot hold
                self._obs[0][:] = self._doubles
        if self._mask is not None:
            require_legal_actions(self.spec, self._mask)
        outcomes = np.array(rewards), terminated, truncated, self._all_valid
        return Step(self._obs, self._mask, *outcomes, final, numbers)

    @property
    def arrays(self) -> list[np.ndarray]:
        """The latest observations' leaves, and then any masks. A reset with a seed makes new arrays."""
        return self._obs if self._mask is None else [*self._obs, self._mask]

    def reset_alone(self, seed: int | None) -> None:
        """Resets a batch of one copy, which needs a seed the first time."""
        if seed is not None:
            self.reset(seed)
            return
        self._clock = 0
        self._store(0, *self._next_episode(0))
        if self._mask is not None:
            require_legal_actions(self.spec, self._mask)

    def step_alone(self, action: Any) -> list[Any]:
        """Steps that copy, with no reset. Returns [reward, terminated, truncated, numbers]."""
        result, self._clock = self._steppers[0](action), self._clock + 1
        try:
            obs, reward, ended, cut, info = result
        except (TypeError, ValueError):
            raise Misbehaved(_STEP_RETURNS) from None
        numbers = self.info.add(info) if info else {}
        if ended:
            return [as_number(reward), True, False, numbers]
        if cut or self._clock >= self._limits[0]:
            for rows, leaf in zip(self._obs, last_leaves(self.spec, obs), strict=True):
                rows[0] = leaf
            if self._mask is not None:
                self._mask[0] = self._read_mask(0, obs, info)
            return [as_number(reward), False, True, numbers]
        try:
            self._rows[0][:] = obs
        except (TypeError, ValueError, BufferError):
            self._store(0, obs, info)
        else:
            if info:
                self._store_mask(0, obs, info)
        if self._mask is not None:
            require_legal_actions(self.spec, self._mask)
        return [as_number(reward), False, False, numbers]

    @property
    def first_copy(self) -> gym.Env:
        return self._envs[0]

    def relabel(self, on_stretch: OnStretch) -> None:
        self._on_stretch = on_stretch
        for n, env in enumerate(self._envs):
            self._use(n, env)

    def render(self) -> Any:
        return self._envs[0].render()

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _next_episode(self, n: int) -> tuple[Any, dict[str, Any]]:
        if n not in self.arguments.behind:
            return self._bare[n].reset()
        self._renew(n)
        return self._envs[n].reset(seed=self.arguments.seeds[n])

    def _renew(self, n: int) -> None:
        self._use(n, self.arguments.renew(n))
        self._on_progress()

    def _use(self, n: int, env: gym.Env) -> None:
        if on_stretch := self._on_stretch:
            from mqrl.envs.relabelling import relabelling  # only runs with hindsight need it

            env = relabelling(env, self, lambda stretch: on_stretch(n, self._clock, stretch))
        self._envs[n], (self._bare[n], self._limits[n]) = env, _unwrapped(env)
        self._steppers[n] = self._bare[n].step

    def _prepare(self, spec: EnvSpec) -> None:
        """Allocates the arrays for all copies' observations and masks, once the spaces are known."""
        self.spec = spec
        leaves = spec.observation.leaves
        self._obs = [np.zeros((self.count, *leaf.shape), leaf.wire_dtype) for leaf in leaves]
        self._mask = np.ones((self.count, spec.logits), bool) if spec.mask_in else None
        first = leaves[0]
        is_vector = not first.path and not spec.mask_in and len(first.shape) == 1
        self._rows: list[Any] = [row.data if is_vector else None for row in self._obs[0]]
        # A step gathers float64 vectors as they are, and then casts them all at once.
        self._doubles = np.zeros(self._obs[0].shape) if is_vector and first.dtype == np.float64 else None
        self._step_rows = self._rows if self._doubles is None else [row.data for row in self._doubles]
        # Only floats can be copied in unchecked: a cast to integers may lose values silently.
        self._plain_shape = first.shape if not first.path and first.dtype.kind == "f" else None

    def _store(self, n: int, obs: Any, info: Any) -> None:
        """Checks copy n's observation and mask, and writes them into those arrays."""
        if type(obs) is np.ndarray and obs.shape == self._plain_shape and obs.dtype.kind == "f":
            with np.errstate(over="ignore"):  # the learner names what float32 cannot hold
                self._obs[0][n] = obs
        else:
            for rows, leaf in zip(self._obs, self.spec.observation.leaves, strict=True):
                rows[n] = leaf_value(leaf, obs)
        self._store_mask(n, obs, info)

    def _store_mask(self, n: int, obs: Any, info: Any) -> None:
        if self._mask is not None:
            self._mask[n] = self._read_mask(n, obs, info)
        elif self.spec.logits:
            self._finder.refuse_late(info)

    def _read_mask(self, n: int, obs: Any, info: Any) -> np.ndarray:
        if self.spec.mask_in == "method":
            info = {self.spec.mask_name: called(self._envs[n].get_wrapper_attr(self.spec.mask_name))}
        return read_mask(self.spec, obs, info)


def _unwrapped(env: gym.Env) -> tuple[gym.Env, float]:
    """Returns the environment without the two wrappers that `gym.make` adds, and its time limit.

    Those wrappers cost a tenth of a step of CartPole, so the batch applies the limit itself.
    """
    limit = math.inf
    if type(env) is gym.wrappers.TimeLimit:
        limit, env = env._max_episode_steps, env.env
    return env.env if type(env) is gym.wrappers.OrderEnforcing else env, limit
