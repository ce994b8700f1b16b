"""Action masks: where an environment keeps them, and from their forms to one row of legal options."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from mqrl.envs.batch import Misbehaved
from mqrl.envs.describe import MaskPlace, describe
from mqrl.errors import BadInput
from mqrl.wire.spaces import MASK_KEY, EnvSpec

# The names that Gymnasium, PettingZoo, RLlib, sb3-contrib, Pgx and their tutorials use, in the order tried.
KEYS = (MASK_KEY, "action_masks", "legal_action_mask", "legal_actions_mask", "valid_action_mask")
METHODS = ("action_masks", "action_mask", "valid_action_mask", "get_action_mask")


class MaskFinder:
    """Looks where `env.mask` says."""

    def __init__(self, setting: str) -> None:
        self._setting = setting = setting.strip()
        self._auto, none = setting.lower() == "auto", setting.lower() == "none"
        self._keys = KEYS if self._auto else () if none or setting.endswith("()") else (setting,)
        self._methods = METHODS if self._auto else (setting[:-2],) if setting.endswith("()") else ()
        self._named = not (self._auto or none or setting == MASK_KEY)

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
                raise Misbehaved(f"step() gave info[{key!r}], but reset() did not. Give it from both.")


def takes(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def is_mask_source(found: Any) -> bool:
    """Whether an environment's attribute is a mask, or gives one when it is called with nothing."""
    return takes(found) if callable(found) else found is not None


def called(found: Any) -> Any:
    return found() if callable(found) else found


def read_mask(spec: EnvSpec, obs: Any, info: Any) -> np.ndarray:
    """[logits]. A method's answer comes in `info`. Where that has no mask this time, everything is legal."""
    mask = obs[spec.mask_name] if spec.mask_in == "observation" else info.get(spec.mask_name)
    return np.ones(spec.logits, bool) if mask is None else flat_mask(spec, mask)


def flat_mask(spec: EnvSpec, mask: Any) -> np.ndarray:
    """Takes one flat array, or arrays nested as the action space is, with None for a part with no mask."""
    if isinstance(mask, np.ndarray) and mask.dtype != object and mask.size == spec.logits:
        return _flags(mask.reshape(-1))
    try:
        flat = _flatten(mask) if not isinstance(mask, Mapping) else None
    except (TypeError, ValueError):
        flat = None
    if flat is None or flat.size != spec.logits:
        try:
            flat = np.concatenate([_of_leaf(leaf, mask) for leaf in spec.action.leaves if leaf.kind != "box"])
        except (LookupError, TypeError, ValueError):
            flat = None
    if flat is None or flat.size != spec.logits:
        raise Misbehaved(
            f"The {spec.mask_name} {mask!r:.80} does not fit the actions {spec.action}. "
            f"It needs {spec.logits} flags: one for each option, and two for each bit of a MultiBinary. "
            "If it is no mask of these actions, set env.mask=none."
        )
    return flat


def require_legal_actions(spec: EnvSpec, masks: np.ndarray) -> None:
    if len(spec.choices) == 1:
        legal = masks.any(axis=1)
    else:
        legal = np.logical_or.reduceat(masks, spec.choice_columns[:, 0], axis=1)
    if not legal.all():
        raise Misbehaved(
            f"The {spec.mask_name} is empty, but the episode has not ended. "
            "Allow at least one action, such as a pass, or end the episode."
        )


def _of_leaf(leaf: Any, mask: Any) -> np.ndarray:
    part = leaf.pick(mask)
    return np.ones(leaf.counts.sum(), bool) if part is None else _flatten(part)


def _flatten(mask: Any) -> np.ndarray:
    if mask is None or isinstance(mask, Mapping | str):
        raise TypeError("not an array")
    if isinstance(mask, tuple | list) and not all(np.isscalar(item) for item in mask[:1]):
        return np.concatenate([_flatten(item) for item in mask])
    return _flags(np.asarray(mask, np.float64).reshape(-1))


def _flags(values: np.ndarray) -> np.ndarray:
    flags: np.ndarray = values != 0
    # A list of legal actions, or a mask that is added to logits, would be read as something else.
    if values.dtype != bool and np.count_nonzero(flags != values):
        raise Misbehaved(
            f"The {MASK_KEY} has the value {values[flags != values][0]}. "
            "It needs 1 or True for each legal option, and 0 or False for each other."
        )
    return flags
