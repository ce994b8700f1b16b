"""Finds the layer of an environment that has goals, and asks it what a step pays under any goal."""

import contextlib
import inspect
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.envs.batch import as_number
from mqrl.envs.describe import takes

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

IGNORES_GOAL = f"compute_reward paid the same whatever its {DESIRED} was. Have it use that, not self.goal"


class Obstacle(Exception):
    """Why steps cannot be relabelled: a clause, and then any fix, with no full stop at the end."""


class Disagreement(Obstacle):
    """The environment's own methods contradict its steps."""


def no_goal(why: str) -> Disagreement:
    return Disagreement(f"an {ACHIEVED} cannot stand in for {DESIRED} ({why}). Give them the same space")


def has_goals(space: Any) -> bool:
    return isinstance(space, gym.spaces.Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()


def layers_of(env: gym.Env) -> list[gym.Env]:
    """Returns the wrappers from the outermost in, and then the environment."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def goal_layer(env: gym.Env) -> gym.Env:
    """Returns the layer whose observations `compute_reward` takes and whose rewards it gives."""
    found = [
        layer
        for layer in layers_of(env)
        if has_goals(layer.observation_space) and _method(layer, "compute_reward")
    ]
    if not found:
        raise Obstacle(
            f"the environment lacks {ACHIEVED} and {DESIRED} in a Dict observation, "
            f"or the method compute_reward({ACHIEVED}, {DESIRED}, info)"
        )
    # A wrapper that only passes the name on, by `__getattr__`, does not count.
    layer = next((own for own in found if inspect.getattr_static(own, "compute_reward", None)), found[-1])
    space: Any = layer.observation_space
    if space[ACHIEVED].shape != space[DESIRED].shape:
        raise Disagreement(
            f"{ACHIEVED} has shape {space[ACHIEVED].shape} and {DESIRED} {space[DESIRED].shape}, so the one "
            "cannot stand in for the other. Give them the same shape"
        )
    return layer


class Rule:
    """`compute_reward` or `compute_terminated`, asked about one step at a time, as `step` itself asks.

    A batch would be quicker, but a method that is not written for one may give wrong numbers and no error.
    """

    def __init__(self, layer: gym.Env, name: str) -> None:
        self._method, self._name, self._needs_batch = _method(layer, name), name, False
        self.exists = self._method is not None

    def __call__(self, achieved: Any, goal: Any, info: Any) -> float:
        """Returns 0 if there is no such method."""
        if not self.exists:
            return 0.0
        try:
            number = self._ask(achieved, goal, info, self._needs_batch)
        except Exception as error:
            if isinstance(error, NotImplementedError) and self._name == "compute_terminated":
                self.exists = False  # it is the abstract method of a parent class
                return 0.0
            try:
                number = self._ask(achieved, goal, info, not self._needs_batch)
            except Exception:
                raise Disagreement(
                    f"{self._name}({ACHIEVED}, {DESIRED}, info) failed with {error!r:.200}. "
                    "Have it return one number for one step"
                ) from None
            self._needs_batch = not self._needs_batch
        if not abs(number) < 1e38:
            raise Disagreement(f"{self._name} gives {number} for a goal that was achieved. Keep it finite")
        return number

    def _ask(self, achieved: Any, goal: Any, info: Any, as_batch: bool) -> float:
        assert self._method
        if as_batch:
            return as_number(self._method(np.array([achieved]), np.array([goal]), np.array([info])))
        return as_number(self._method(achieved, goal, info))


def _method(layer: gym.Env, name: str) -> Any:
    """Returns the method of that name, if there is one that takes two goals and an `info`."""
    found = layer.get_wrapper_attr(name) if layer.has_wrapper_attr(name) else None
    with contextlib.suppress(ValueError):  # it is written in C, and has no signature
        return found if callable(found) and takes(found, ACHIEVED, DESIRED, {}) else None
    return found
