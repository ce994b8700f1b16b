"""Turns Gymnasium's spaces into the description that the rest of mqrl works from."""

from typing import Any

import numpy as np
from gymnasium import spaces

from mqrl.errors import BadInput
from mqrl.wire.spaces import MASK_KEY, EnvSpec, Space, Tree, leaf_tree

MAX_OPTIONS = 1_000_000
MAX_LEAVES = 500
MAX_DIMENSIONS = 6

MaskPlace = tuple[str, str]  # "info", "observation" or "method", and the name of the key or method
IN_INFO: MaskPlace = ("info", MASK_KEY)

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def describe(observation: Any, action: Any, mask: MaskPlace | None = None) -> EnvSpec:
    """It leaves out of the observation its mask, and any part that no network can take."""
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
    """The tree without text, graphs, sequences and empty parts, which are added to `left_out`."""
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
