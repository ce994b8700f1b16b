"""Adapts a Gymnasium vector environment to `EnvBatch`."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from mqrl.config.sections import EnvSettings
from mqrl.envs.arguments import Arguments, next_seed
from mqrl.envs.batch import (
    InfoTotals,
    Misbehaved,
    OnStretch,
    Step,
    Stretch,
    as_numbers,
    last_leaves,
    leaf_value,
    read_mask,
    require_legal_actions,
)
from mqrl.envs.describe import MASK_METHODS, MaskFinder, called, describe, has_mask_method, is_mask_source
from mqrl.envs.metrics import Numbers
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

NO_COPIES = "a vector environment hides its copies. Name a factory of one, or set collector.vector=python"


class VectorBatch:
    """Steps a vector environment, in any of Gymnasium's autoreset modes.

    Its copies get new arguments all at once. So each idles from its episode's end until the last one's.
    """

    spec: EnvSpec
    _on_stretch: OnStretch | None = None

    def __init__(
        self, env: gym.vector.VectorEnv, settings: EnvSettings, on_progress: Callable[[], None]
    ) -> None:
        self.count, self.arguments = env.num_envs, Arguments(settings.kwargs, 1)
        self.info, self._finder = InfoTotals(settings), MaskFinder(settings.mask)
        self.metadata: Mapping[str, Any] = env.metadata
        self._on_progress = on_progress
        self._use(env)
        self._resetting = np.zeros(self.count, bool)
        self._idle: np.ndarray | None = None  # the copies that wait for new arguments, while any do
        self._steps = np.zeros(self.count, np.int64)  # each copy's valid ones

    def reset(self, seed: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        if self.arguments.behind:
            self._use(self.arguments.renew(0))
        self._idle, self.arguments.seeds = None, [seed]
        obs, info = self._env.reset(seed=seed)
        both = self._env.single_observation_space, self._env.single_action_space
        self.spec = describe(*both, self._finder.find(*both, info, lambda name: bool(self._method(name))))
        self._mask_method = self._method(self.spec.mask_name) if self.spec.mask_in == "method" else None
        self._resetting = np.zeros(self.count, bool)
        return self._leaves(obs), self._checked(self._masks(obs, info))

    def step(self, actions: Sequence[np.ndarray]) -> Step:
        if self._idle is None and not self.arguments.behind:
            return self._step(actions)
        idle = self._resetting if self._idle is None else self._idle
        step = self._step(actions)
        step = step._replace(
            reward=np.where(idle, 0.0, step.reward),
            final=list(itertools.compress(step.final, ~idle[step.truncated])),
            info={n: numbers for n, numbers in step.info.items() if not idle[n]},
            **{name: getattr(step, name) & ~idle for name in ("terminated", "truncated", "valid")},
        )
        self._idle = idle | step.terminated | step.truncated
        if not self._idle.all():
            return step
        obs, mask = self.reset(next_seed(self.arguments.seeds[0]))
        return step._replace(obs=obs, mask=mask)

    def _use(self, env: gym.vector.VectorEnv) -> None:
        # Instances may share their metadata, so the attribute is more reliable.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._env, self._mode = env, AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if self._on_stretch:
            if not isinstance(env, gym.vector.SyncVectorEnv):
                raise BadInput(f"The run has algo.hindsight, but {NO_COPIES}.")
            from mqrl.envs.relabelling import relabelling

            for n, copy in enumerate(env.envs):
                env.envs[n] = relabelling(copy, self, functools.partial(self._pass_on, n))

    def _pass_on(self, n: int, stretch: Stretch) -> None:
        """Is called from within a step, which is not counted yet. An idle copy's steps are in no segment."""
        if self._on_stretch and (self._idle is None or not self._idle[n]):
            self._on_stretch(n, int(self._steps[n]) + 1, stretch)

    def _step(self, actions: Sequence[np.ndarray]) -> Step:
        raw, reward, ended, cut, info = self._env.step(self.spec.action.join(actions))
        self._on_progress()
        valid = ~self._resetting
        self._steps += valid if self._idle is None else valid & ~self._idle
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
        numbers = self._read_info(info, valid, done) if info else {}

        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = done
        elif self._mode is AutoresetMode.DISABLED and done.any():
            raw, info = self._env.reset(options={"reset_mask": done.copy()})
            for rows, fresh in zip(obs, self._leaves(raw), strict=True):
                rows[done] = fresh[done]
            if masks is not None and (fresh_masks := self._masks(raw, info)) is not None:
                masks[done] = fresh_masks[done]
        return Step(obs, self._checked(masks), reward, terminated, truncated, valid, final, numbers)

    @property
    def first_copy(self) -> gym.Env | gym.vector.VectorEnv:
        """Or the whole vector environment, unless its copies are plain ones in this process."""
        return self._env.envs[0] if isinstance(self._env, gym.vector.SyncVectorEnv) else self._env

    def relabel(self, on_stretch: OnStretch) -> None:
        self._on_stretch, self._steps[:] = on_stretch, 0
        self._use(self._env)

    def render(self) -> Any:
        pictures = self._env.render()
        return None if pictures is None else pictures[0]

    def close(self) -> None:
        self._env.close()

    def _leaves(self, obs: Any) -> list[np.ndarray]:
        return [leaf_value(leaf, obs, (self.count,)) for leaf in self.spec.observation.leaves]

    def _read_info(self, info: Any, valid: np.ndarray, done: np.ndarray) -> dict[int, Numbers]:
        """Counts the `info` of each copy that took a step. Returns their numbers for episode metrics."""
        usual = last = self.info.charted_part(info)
        if self._mode is AutoresetMode.SAME_STEP and "final_info" in info:
            last = self.info.charted_part(info["final_info"])
        copies = np.flatnonzero(valid).tolist() if len(usual) or len(last) else ()
        return {n: given for n in copies if (given := self.info.add(_row(last if done[n] else usual, n)))}

    def _final(self, n: int, obs: list[np.ndarray], info: dict[str, Any]) -> list[np.ndarray]:
        """Returns the last observation of copy n's truncated episode, and then any mask."""
        if self._mode is not AutoresetMode.SAME_STEP:
            return [rows[n].copy() for rows in obs]
        if "final_obs" not in info:
            raise Misbehaved('In same-step mode, a step that truncates must give info["final_obs"].')
        last = _row(info["final_obs"], n)
        leaves = last_leaves(self.spec, last)
        if self.spec.mask_in:
            leaves.append(read_mask(self.spec, last, _row(info.get("final_info", {}), n)))
        return leaves

    def _masks(self, obs: Any, info: dict[str, Any]) -> np.ndarray | None:
        if not self.spec.mask_in:
            if self.spec.logits:
                self._finder.refuse_late(info)
            return None
        name, source = self.spec.mask_name, obs if self.spec.mask_in == "observation" else info
        source = {name: list(self._mask_method())} if self._mask_method else source
        given = {key: source[key] for key in (name, f"_{name}") if key in source}
        rows = [_row(given, n) for n in range(self.count)]
        return np.stack([read_mask(self.spec, row, row) for row in rows])

    def _method(self, name: str) -> Callable[[], Any] | None:
        """Returns a function that gives all masks, by the vector environment's method or by each copy's."""
        layer: Any = self._env
        while not hasattr(layer, name) and isinstance(layer, gym.vector.VectorWrapper):
            layer = layer.env
        if is_mask_source(getattr(layer, name, None)):
            return lambda: called(getattr(layer, name))
        if isinstance(layer, gym.vector.SyncVectorEnv) and has_mask_method(layer.envs[0], name):
            return lambda: layer.call(name)
        # In another process, only sb3-contrib's method is known to take nothing, and a wrong call is fatal.
        if isinstance(layer, gym.vector.AsyncVectorEnv) and name not in MASK_METHODS[1:]:
            return (lambda: layer.call(name)) if all(layer.call("has_wrapper_attr", name)) else None
        return None

    def _checked(self, masks: np.ndarray | None) -> np.ndarray | None:
        """Returns the masks, once sure that every copy has a legal action."""
        if masks is not None:
            masks[self._resetting] = True  # the next action is ignored, and a last mask may be empty
            require_legal_actions(self.spec, masks)
        return masks


def _row(batched: Any, n: int) -> Any:
    """Returns copy n's share of a batched value. In an info, `_key` says which copies gave `key`."""
    if isinstance(batched, Mapping):
        given = (key for key in batched if f"_{key}" not in batched or batched[f"_{key}"][n])
        return {key: _row(batched[key], n) for key in given}
    if isinstance(batched, tuple):
        return tuple(_row(item, n) for item in batched)
    has_rows = isinstance(batched, list) or (isinstance(batched, np.ndarray) and batched.ndim)
    return batched[n] if has_rows else None
