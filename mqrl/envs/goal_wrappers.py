"""Follows the wrappers above the layer that has the goals, to repeat their changes under another goal."""

import copy
import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from mqrl.envs.batch import as_number, leaf_value
from mqrl.envs.goals import ACHIEVED, DESIRED, Obstacle, Rule, layers_of, no_goal
from mqrl.wire.spaces import Space

OWN_REWARD = (
    "Make it a gymnasium.RewardWrapper that keeps no state, give it a compute_reward of its own, or remove it"
)
_OWN_OBSERVATION = (
    "Change what depends on the goal in a gymnasium.ObservationWrapper with no state and no noise, and all "
    "else in the step and reset of a plain gymnasium.Wrapper; or remove it"
)


class Outcome(NamedTuple):
    """A step's result as the layer that has the goals gave it, under any wrappers."""

    obs: dict[str, Any]
    reward: float
    terminated: bool
    info: dict[str, Any]


class GoalWrappers:
    """The wrappers from `env` down to its goal layer: what goes into them, and what they make of it."""

    inner: Outcome  # of the latest step or reset

    def __init__(self, env: gym.Env, layer: gym.Env) -> None:
        layers = layers_of(env)
        above = layers[: layers.index(layer)][::-1]
        self.pretend_with: Rule | None = None  # if set, it pays each step as if that had reached its goal
        self._reward_changes = [own.reward for own in above if isinstance(own, gym.RewardWrapper)]
        self._observation_changes = [change for own in above if (change := _observation_change(own))]
        _intercept(layer, "reset", self._note_reset)
        _intercept(layer, "step", self._note_step)

    @property
    def change_observations(self) -> bool:
        return bool(self._observation_changes)

    def reward(self, reward: float) -> float:
        """Returns what the wrappers make of a reward."""
        for change in self._reward_changes:
            reward = as_number(change(reward))
        return reward

    def views(self, space: Space, inner: list[dict[str, Any]], goal: Any) -> dict[int, np.ndarray]:
        """Returns, by leaf, what the wrappers make of observations with this goal, or else with their own.

        It leaves out leaves that cannot depend on the goal.
        """
        changes, leaves = self._observation_changes, dict(enumerate(space.leaves))
        if not changes:
            leaves = {n: leaf for n, leaf in leaves.items() if leaf.path[:1] == (DESIRED,)}
            inner = inner if goal is None else inner[:1]  # which stands for all
        try:
            views = [obs if goal is None else {**obs, DESIRED: goal} for obs in inner]
            for change in changes:
                views = [change(copied(obs)) for obs in views]
            found = {n: np.stack([leaf_value(leaf, obs) for obs in views]) for n, leaf in leaves.items()}
        except Exception as error:
            if goal is not None:  # the true goals have passed
                raise no_goal(f"{error!s:.200}".partition(". ")[0].rstrip(".")) from None
            raise Obstacle(f"a wrapper reshapes observations ({error!s:.200}). {_OWN_OBSERVATION}") from None
        if not found:
            raise Obstacle(f"a wrapper takes {DESIRED} out of the observation. {_OWN_OBSERVATION}")
        return found

    def _note_reset(self, result: Any) -> Any:
        self.inner = Outcome(copied(result[0]), 0.0, False, {})
        return result

    def _note_step(self, result: Any) -> Any:
        obs, reward, terminated, truncated, info = result
        if self.pretend_with:
            reward = self.pretend_with(obs[ACHIEVED], obs[ACHIEVED], info)
        self.inner = Outcome(copied(obs), as_number(reward), bool(terminated), copied(info))
        return obs, reward, terminated, truncated, info


def patched(seen: np.ndarray, true: np.ndarray, relabelled: np.ndarray) -> np.ndarray:
    """Returns what was seen, with new values only where the goal makes a difference.

    So what a wrapper adds from its own state, such as the time, stays as it was.
    """
    differs = relabelled != true
    if (unlike := differs & (true != seen)).any() and not np.allclose(true[unlike], seen[unlike], 1e-4, 0):
        raise Obstacle(f"a wrapper changes observations in a way that cannot be repeated. {_OWN_OBSERVATION}")
    return np.where(differs, relabelled, seen)


def copied(value: Any) -> Any:
    """Copies the containers and arrays in a value, since an environment may use them again."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        own = copy.copy(value) if isinstance(value, dict) else {}  # a subclass may have defaults or methods
        for key, item in value.items():
            own[key] = copied(item)
        return own
    if hasattr(value, "detach"):  # a tensor of torch's
        return value.detach().clone()
    return type(value)(map(copied, value)) if type(value) in (list, tuple) else value


def _intercept(layer: Any, name: str, then: Callable[[Any], Any]) -> None:
    """Passes a method's results through `then`. A wrapper would hide the layer's attributes from the next."""
    method = getattr(layer, name)

    @functools.wraps(method)
    def call(own: Any, *arguments: Any, **keywords: Any) -> Any:
        if own is not layer:  # a deep copy, such as an environment makes to look ahead
            return getattr(type(own), name)(own, *arguments, **keywords)
        return then(method(*arguments, **keywords))

    setattr(layer, name, MethodType(call, layer))


def _observation_change(wrapper: Any) -> Callable[[Any], Any] | None:
    """Returns the function by which a wrapper changes each observation, if it has one."""
    if isinstance(wrapper, gym.wrappers.FrameStackObservation):  # the goal is the same in every frame
        space, size = wrapper.env.observation_space, wrapper.stack_size
        blank: Any = functools.partial(create_empty_array, space, size)
        return lambda obs: concatenate(space, [obs] * size, blank())
    return wrapper.observation if isinstance(wrapper, gym.ObservationWrapper) else None
