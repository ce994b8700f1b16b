"""Turns Gymnasium's spaces into the description that the rest of mqrl works from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from mqrl.errors import BadInput
from mqrl.wire.spaces import MASK_KEY, EnvSpec, Space, Tree, leaf_tree

MAX_OPTIONS = 1_000_000
MAX_LEAVES = 500
MAX_DIMENSIONS = 6


def describe(observation: Any, action: Any, reset_info: Any) -> EnvSpec:
    mask_in = "info" if isinstance(reset_info, Mapping) and MASK_KEY in reset_info else None
    if isinstance(observation, spaces.Dict) and MASK_KEY in observation.spaces:
        observation = spaces.Dict([item for item in observation.spaces.items() if item[0] != MASK_KEY])
        mask_in = "observation"
    spec = EnvSpec(Space(_tree(observation, "observation")), Space(_tree(action, "action")), mask_in)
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
        raise BadInput(
            f"The environment gives an {MASK_KEY}, but its actions ({spec.action}) have no choices."
        )
    return spec


def _tree(space: Any, where: str) -> Tree:
    if isinstance(space, spaces.Dict):
        if not all(type(key) in (str, int) for key in space.spaces):
            raise BadInput(f"The Dict space at {where} has a key that is neither a string nor an integer.")
        keys = sorted(space.spaces, key=str)  # so that the order of declaration does not matter
        return {"kind": "dict", "items": [[key, _tree(space[key], f"{where}.{key}")] for key in keys]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "tuple", "items": [[n, _tree(item, f"{where}.{n}")] for n, item in enumerate(space)]}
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
