"""Finds where an environment keeps its action mask."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from mqrl.envs.batch import Misbehaved
from mqrl.envs.describe import MaskPlace, describe
from mqrl.errors import BadInput
from mqrl.wire.spaces import MASK_KEY

# The names that Gymnasium, PettingZoo, RLlib, sb3-contrib, Pgx and their tutorials use, in the order tried.
KEYS = (MASK_KEY, "action_masks", "legal_action_mask", "legal_actions_mask", "valid_action_mask")
METHODS = ("action_masks", "action_mask", "valid_action_mask", "get_action_mask")


class MaskFinder:
    """Looks where `env.mask` says."""

    def __init__(self, setting: str) -> None:
        self._setting = setting = setting.strip()
        self._auto, none = setting.lower() == "auto", setting.lower() == "none"
        self._keys = KEYS if self._auto else () if none or setting.endswith("()") else (setting,)
        self._named = not (self._auto or none or setting == MASK_KEY)
        self._methods = METHODS if self._auto else (setting.removesuffix("()"),) if self._named else ()

    def find(self, observation: Any, action: Any, info: Any, has: Callable[[str], bool]) -> MaskPlace | None:
        """`info` is that of a reset, and `has` says whether the environment has a method of some name."""
        parts = observation.spaces if isinstance(observation, spaces.Dict) else {}
        logits = describe(spaces.Discrete(1), action).logits
        places = [("observation", key) for key in self._keys if key in parts]
        places += [("info", key) for key in self._keys if isinstance(info, Mapping) and key in info]
        # Tianshou's name, which elsewhere often marks padding.
        if self._auto and {"obs", "mask"} <= parts.keys() and parts["mask"].shape == (logits,):
            places.append(("observation", "mask"))
        if not logits:
            return next((place for place in places if place[1] == MASK_KEY), None)
        methods = (("method", name) for name in self._methods if has(name))
        if (place := next(itertools.chain(places, methods), None)) is None and self._named:
            raise BadInput(
                f"env.mask is {self._setting!r}, which the environment does not have after reset()."
            )
        return place

    def refuse_late(self, info: Any) -> None:
        """For a step of an environment that gave no mask from its reset."""
        for key in self._keys if isinstance(info, Mapping) else ():
            if key in info:
                raise Misbehaved(
                    f"step() gave info[{key!r}], but reset() did not. Give it from both, "
                    "or set env.mask=none."
                )


def takes(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def is_mask_source(found: Any) -> bool:
    """Whether an environment's attribute is a mask, or gives one when it is called with nothing."""
    return takes(found) if callable(found) else found is not None


def has_mask_method(env: gym.Env, name: str) -> bool:
    """One under a wrapper that changes the actions is no mask of the actions that mqrl takes."""
    layer = env
    while not hasattr(layer, name) and isinstance(layer, gym.Wrapper):
        layer = layer.env
    return is_mask_source(getattr(layer, name, None)) and layer.action_space == env.action_space


def called(found: Any) -> Any:
    return found() if callable(found) else found
