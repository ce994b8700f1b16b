"""Describes an environment as an `EnvSpec`: its spaces, and where it keeps its action mask.

The spaces come from Gymnasium's objects, or from a config that declares them. Both give the same description.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mqrl.config import spaces as written
from mqrl.config.settings import Config
from mqrl.envs.batch import Misbehaved
from mqrl.errors import BadInput
from mqrl.wire.spaces import MASK_KEY, EnvSpec, Space, Tree, leaf_tree

MAX_OPTIONS = 1_000_000
MAX_LEAVES = 500
MAX_DIMENSIONS = 6
MAX_SIZE = 10**7  # of any number or shape in a space that a config declares

MaskPlace = tuple[str, str]  # "info", "observation" or "method", and the name of the key or method
IN_INFO: MaskPlace = ("info", MASK_KEY)

# The names of masks that Gymnasium, PettingZoo, RLlib, sb3-contrib, Pgx and their tutorials use, in order.
MASK_KEYS = (MASK_KEY, "action_masks", "legal_action_mask", "legal_actions_mask", "valid_action_mask")
MASK_METHODS = ("action_masks", "action_mask", "valid_action_mask", "get_action_mask")

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def describe(observation: Any, action: Any, mask: MaskPlace | None = None) -> EnvSpec:
    """Returns the description of these spaces, or raises BadInput if mqrl cannot learn with them.

    The observation's description leaves out its mask, and any part that no network can take.
    """
    mask_in, name = mask or (None, MASK_KEY)
    if mask_in == "observation":
        observation = spaces.Dict([item for item in observation.spaces.items() if item[0] != name])
    left_out: list[str] = []
    seen = _usable(observation, "observation", left_out)
    if seen is None:
        _tree(observation, "observation")  # which names a kind of space that is not supported
        raise BadInput(
            f"The observation space needs 1 to {MAX_LEAVES} parts, none empty. It is {observation!s:.300}."
        )
    spec = EnvSpec(
        Space(seen), Space(_tree(action, "action")), mask_in, mask_name=name, left_out=tuple(left_out)
    )
    for what, space in (("observation", spec.observation), ("action", spec.action)):
        options = sum(float((leaf.high - leaf.low + 1).sum()) for leaf in space.leaves if leaf.kind != "box")
        if not 0 < len(space.leaves) <= MAX_LEAVES or not all(leaf.size for leaf in space.leaves):
            raise BadInput(
                f"The {what} space needs 1 to {MAX_LEAVES} parts, none empty. It is {space!s:.300}."
            )
        if options > MAX_OPTIONS:
            raise BadInput(
                f"The {what} space has {options:,.0f} discrete options, over the limit of {MAX_OPTIONS:,}. "
                "Declare large ranges as a Box."
            )
    if mask_in and not spec.logits:
        raise BadInput(f"The environment gives an {name}, but its actions ({spec.action}) have no choices.")
    return spec


def _usable(space: Any, label: str, left_out: list[str]) -> Tree | None:
    """Returns the space's tree without text, graphs, sequences and empty parts. Those go to `left_out`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = [[key, _usable(space[key], f"{label}[{key!r}]", left_out)] for key in _keys(space, label)]
        kept = [item for item in items if item[1]]
        return (
            {"kind": "dict" if isinstance(space, spaces.Dict) else "tuple", "items": kept} if kept else None
        )
    if isinstance(space, _ARRAYS) and all(space.shape or ()):
        return _tree(space, label)
    left_out.append(f"{label} ({'empty' if isinstance(space, _ARRAYS) else type(space).__name__})")
    return None


def _keys(space: spaces.Dict | spaces.Tuple, where: str) -> list[Any]:
    if isinstance(space, spaces.Tuple):
        return list(range(len(space)))
    if not all(type(key) in (str, int) for key in space.spaces):
        raise BadInput(f"The Dict space at {where} has a key that is neither a string nor an integer.")
    return sorted(space.spaces, key=str)  # so that the order of declaration does not matter


def _tree(space: Any, where: str) -> Tree:
    """Returns the space as the JSON tree that `mqrl.wire.spaces` defines."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = [[key, _tree(space[key], f"{where}.{key}")] for key in _keys(space, where)]
        return {"kind": "dict" if isinstance(space, spaces.Dict) else "tuple", "items": items}
    if isinstance(space, spaces.Discrete):
        return leaf_tree("discrete", (), space.dtype, space.start, int(space.start) + int(space.n) - 1)
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        if len(space.shape) > MAX_DIMENSIONS:
            raise BadInput(f"The space at {where} has more than {MAX_DIMENSIONS} dimensions. Reshape it.")
        if isinstance(space, spaces.Box):
            return leaf_tree("box", space.shape, space.dtype, space.low, space.high)
        if isinstance(space, spaces.MultiBinary):
            return leaf_tree("multi_binary", space.shape, space.dtype, 0, 1)
        last = space.start.astype(np.int64) + space.nvec.astype(np.int64) - 1
        return leaf_tree("multi_discrete", space.shape, space.dtype, space.start, last)
    raise BadInput(
        f"The space at {where} is {type(space).__name__}, which mqrl does not support. Use Gymnasium's Box, "
        "Discrete, MultiDiscrete, MultiBinary, Dict or Tuple; a wrapper in env.wrappers can convert it."
    )


def declared_spec(config: Config) -> EnvSpec:
    """Returns the description of the spaces in `env.observation` and `env.action`."""
    env = config.env
    observation, action = _space(env.observation, "env.observation"), _space(env.action, "env.action")
    if isinstance(observation, spaces.Dict) and MASK_KEY in observation.spaces:
        raise BadInput(f"Leave {MASK_KEY} out of env.observation, and set env.masked = true.")
    return describe(observation, action, IN_INFO if env.masked else None)


def _space(table: Any, where: str) -> spaces.Space:
    """Builds Gymnasium's space from a config's table. `where` is its key, for messages."""
    match written.read_space(table, where):
        case written.Dict(spaces=items):
            return spaces.Dict({key: _space(item, f"{where}.spaces.{key}") for key, item in items.items()})
        case written.Tuple(spaces=parts):
            return spaces.Tuple([_space(item, f"{where}.spaces.{n}") for n, item in enumerate(parts)])
        case written.Discrete(n=n, start=start):
            return spaces.Discrete(n, start=start)
        case written.MultiDiscrete(nvec=nvec, start=start):
            counts = _whole(nvec, f"{where}.nvec", 1)
            if not counts.ndim:
                raise BadInput(f"{where}.nvec should be a list, such as [3, 5].")
            first = _shaped(_whole(start, f"{where}.start", -MAX_SIZE), counts.shape, f"{where}.start")
            return spaces.MultiDiscrete(counts, start=first)
        case written.MultiBinary(n=n):
            return spaces.MultiBinary(_small(_whole(n, f"{where}.n", 1).ravel().tolist(), f"{where}.n"))
        case box:
            assert isinstance(box, written.Box)
            return _box(box, where)


def _box(box: written.Box, where: str) -> spaces.Box:
    dtype = np.dtype(box.dtype)
    if dtype.kind == "f":
        least, most = -math.inf, math.inf
    else:  # bounds are kept as floats, which cannot tell the largest int64 from one more
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**62))
    low = _numbers(least if box.low is None else box.low, f"{where}.low")
    high = _numbers(most if box.high is None else box.high, f"{where}.high")
    if box.shape is None and not (low.ndim or high.ndim):
        raise BadInput(f"{where} needs a shape, such as shape = [4], or lists as its bounds.")
    shape = _small(list(low.shape or high.shape) if box.shape is None else box.shape, f"{where}.shape")
    low, high = _shaped(low, shape, f"{where}.low"), _shaped(high, shape, f"{where}.high")
    if (low > high).any() or np.isposinf(low).any() or np.isneginf(high).any():
        raise BadInput(f"{where}.low is above {where}.high, or a bound is infinite on the wrong side.")
    if dtype.kind != "f" and any(((x < least) | (x > most) | (x != np.floor(x))).any() for x in (low, high)):
        raise BadInput(f"The bounds of {where} should be whole numbers from {least} to {most}, for {dtype}.")
    with np.errstate(over="ignore"):
        return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)


def _numbers(value: Any, where: str) -> np.ndarray:
    try:
        if not np.isnan(numbers := np.array(value, np.float64)).any():
            return numbers
    except (ValueError, TypeError, OverflowError):
        pass
    raise BadInput(f"{where} = {value!r:.80}: should be a number, or lists of numbers of equal lengths.")


def _whole(value: Any, where: str, least: int) -> np.ndarray:
    """Returns the value as an array of whole numbers from `least` to MAX_SIZE, or refuses it."""
    numbers = _numbers(value, where)
    if not numbers.size or ((numbers < least) | (numbers > MAX_SIZE) | (numbers != np.floor(numbers))).any():
        raise BadInput(f"{where} = {value!r:.80}: should be whole numbers from {least:,} to {MAX_SIZE:,}.")
    return numbers.astype(np.int64)


def _small(shape: list[int], where: str) -> tuple[int, ...]:
    """Returns the shape, or refuses it if it is too large."""
    if len(shape) > MAX_DIMENSIONS or math.prod(shape) > MAX_SIZE:
        raise BadInput(f"{where} is over the limit of {MAX_DIMENSIONS} dimensions and {MAX_SIZE:,} numbers.")
    return tuple(shape)


def _shaped(values: np.ndarray, shape: tuple[int, ...], where: str) -> np.ndarray:
    """Returns one number spread over the shape, or an array that has the shape already."""
    if values.ndim and values.shape != shape:
        raise BadInput(f"{where} has shape {list(values.shape)}. Give one number, or shape {list(shape)}.")
    return np.broadcast_to(values, shape).copy()


class MaskFinder:
    """Finds an environment's action mask, in the places that `env.mask` allows."""

    def __init__(self, setting: str) -> None:
        self._setting = setting = setting.strip()
        self._auto, none = setting.lower() == "auto", setting.lower() == "none"
        self._keys = MASK_KEYS if self._auto else () if none or setting.endswith("()") else (setting,)
        self._named = not (self._auto or none or setting == MASK_KEY)
        self._methods = MASK_METHODS if self._auto else (setting.removesuffix("()"),) if self._named else ()

    def find(self, observation: Any, action: Any, info: Any, has: Callable[[str], bool]) -> MaskPlace | None:
        """Returns where the mask is, or None if there is none.

        `info` is that of a reset, and `has` says whether the environment has a method of some name.
        """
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
        """Raises Misbehaved if a step's `info` has a mask, for an environment whose reset gave none."""
        for key in self._keys if isinstance(info, Mapping) else ():
            if key in info:
                raise Misbehaved(
                    f"step() gave info[{key!r}], but reset() did not. Give it from both, "
                    "or set env.mask=none."
                )


def takes(function: Any, *arguments: Any) -> bool:
    """Whether the function can be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def is_mask_source(found: Any) -> bool:
    """Whether an environment's attribute is a mask, or gives one when it is called with nothing."""
    return takes(found) if callable(found) else found is not None


def has_mask_method(env: gym.Env, name: str) -> bool:
    """Whether the environment gives a mask under this name.

    One that lies under a wrapper which changes the actions does not count, since it masks other actions.
    """
    layer = env
    while not hasattr(layer, name) and isinstance(layer, gym.Wrapper):
        layer = layer.env
    return is_mask_source(getattr(layer, name, None)) and layer.action_space == env.action_space


def called(found: Any) -> Any:
    """Returns the result of calling an attribute, or the attribute itself if it is not callable."""
    return found() if callable(found) else found
