"""A Gymnasium vector environment, in any of its autoreset modes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from mqrl.config.sections import EnvSettings
from mqrl.envs.batch import (
    InfoTotals,
    Misbehaved,
    Step,
    as_numbers,
    last_leaves,
    leaf_value,
    read_mask,
    require_legal_actions,
)
from mqrl.envs.describe import describe
from mqrl.envs.mask_places import METHODS, MaskFinder, called, has_mask_method, is_mask_source
from mqrl.wire.spaces import EnvSpec


class VectorBatch:
    spec: EnvSpec

    def __init__(
        self, env: gym.vector.VectorEnv, settings: EnvSettings, on_progress: Callable[[], None]
    ) -> None:
        self.count = env.num_envs
        self.info, self._finder = InfoTotals(settings.info), MaskFinder(settings.mask)
        self.metadata: Mapping[str, Any] = env.metadata
        self._env = env
        self._on_progress = on_progress
        # Instances may share their metadata, so the attribute is the better witness.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._resetting = np.zeros(self.count, bool)

    def reset(self, seed: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        obs, info = self._env.reset(seed=seed)
        both = self._env.single_observation_space, self._env.single_action_space
        self.spec = describe(*both, self._finder.find(*both, info, lambda name: bool(self._method(name))))
        self._ask = self._method(self.spec.mask_name) if self.spec.mask_in == "method" else None
        self._resetting = np.zeros(self.count, bool)
        return self._leaves(obs), self._checked(self._masks(obs, info))

    def step(self, actions: Sequence[np.ndarray]) -> Step:
        raw, reward, ended, cut, info = self._env.step(self.spec.action.join(actions))
        self._on_progress()
        valid = ~self._resetting
        reward = np.where(valid, as_numbers(reward, self.count), 0.0)
        terminated = np.asarray(ended, bool).reshape(self.count) & valid
        truncated = np.asarray(cut, bool).reshape(self.count) & valid & ~terminated
        done = terminated | truncated
        obs = self._leaves(raw)
        if self._mode is not AutoresetMode.SAME_STEP and done.any():  # these rows end their episodes
            for rows, leaf in zip(obs, self.spec.observation.leaves, strict=True):
                rows[done] = leaf.nearest(rows[done])
                rows[terminated] = np.nan_to_num(rows[terminated], posinf=0, neginf=0)  # nothing reads them
        masks = self._masks(raw, info)
        final = [
            self._final(n, obs if masks is None else [*obs, masks], info)
            for n in np.flatnonzero(truncated).tolist()
        ]
        for n in np.flatnonzero(valid).tolist() if self.info.fields else ():
            last = done[n] and self._mode is AutoresetMode.SAME_STEP
            self.info.add(_row(info.get("final_info", info) if last else info, n))

        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = done
        elif self._mode is AutoresetMode.DISABLED and done.any():
            raw, info = self._env.reset(options={"reset_mask": done.copy()})
            for rows, fresh in zip(obs, self._leaves(raw), strict=True):
                rows[done] = fresh[done]
            if masks is not None:
                masks[done] = self._masks(raw, info)[done]  # type: ignore[index]
        return Step(obs, self._checked(masks), reward, terminated, truncated, valid, final)

    def render(self) -> Any:
        pictures = self._env.render()
        return None if pictures is None else pictures[0]

    def close(self) -> None:
        self._env.close()

    def _leaves(self, obs: Any) -> list[np.ndarray]:
        return [leaf_value(leaf, obs, (self.count,)) for leaf in self.spec.observation.leaves]

    def _final(self, n: int, obs: list[np.ndarray], info: dict[str, Any]) -> list[np.ndarray]:
        if self._mode is not AutoresetMode.SAME_STEP:
            return [rows[n].copy() for rows in obs]
        if "final_obs" not in info:
            raise Misbehaved('In same-step mode, a step that truncates must give info["final_obs"].')
        last = _row(info["final_obs"], n)
        leaves = last_leaves(self.spec, last)
        return (
            [*leaves, read_mask(self.spec, last, _row(info.get("final_info", {}), n))]
            if self.spec.mask_in
            else leaves
        )

    def _masks(self, obs: Any, info: dict[str, Any]) -> np.ndarray | None:
        if not self.spec.mask_in:
            if self.spec.logits:
                self._finder.refuse_late(info)
            return None
        name, source = self.spec.mask_name, obs if self.spec.mask_in == "observation" else info
        source = {name: list(self._ask())} if self._ask else source
        given = {key: source[key] for key in (name, f"_{name}") if key in source}
        rows = [_row(given, n) for n in range(self.count)]
        return np.stack([read_mask(self.spec, row, row) for row in rows])

    def _method(self, name: str) -> Callable[[], Any] | None:
        """What gives a mask for each copy: a method of the vector environment, or of each of its copies."""
        layer: Any = self._env
        while not hasattr(layer, name) and isinstance(layer, gym.vector.VectorWrapper):
            layer = layer.env
        if is_mask_source(getattr(layer, name, None)):
            return lambda: called(getattr(layer, name))
        if isinstance(layer, gym.vector.SyncVectorEnv) and has_mask_method(layer.envs[0], name):
            return lambda: layer.call(name)
        # In another process, only sb3-contrib's method is known to take nothing, and a wrong call is fatal.
        if isinstance(layer, gym.vector.AsyncVectorEnv) and name not in METHODS[1:]:
            return (lambda: layer.call(name)) if all(layer.call("has_wrapper_attr", name)) else None
        return None

    def _checked(self, masks: np.ndarray | None) -> np.ndarray | None:
        if masks is not None:
            masks[self._resetting] = True  # the next action is ignored, and a last mask may be empty
            require_legal_actions(self.spec, masks)
        return masks


def _row(batched: Any, n: int) -> Any:
    """Environment n's share of a batched value. In an info, `_key` says which environments gave `key`."""
    if isinstance(batched, Mapping):
        given = (key for key in batched if f"_{key}" not in batched or batched[f"_{key}"][n])
        return {key: _row(batched[key], n) for key in given}
    if isinstance(batched, tuple):
        return tuple(_row(item, n) for item in batched)
    return (
        batched[n]
        if isinstance(batched, list) or (isinstance(batched, np.ndarray) and batched.ndim)
        else None
    )
