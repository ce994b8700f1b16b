"""Converts between the network's action (options from 0, floats around [-1, 1]) and the environment's."""

from dataclasses import dataclass, replace

import numpy as np

from mqrl.wire.spaces import EnvSpec, Leaf


@dataclass(frozen=True)
class LeafAction:
    """How one leaf of the environment's action is made: `offset + scale * x`, clipped to its bounds.

    Here x is `columns` of the network's floats for a Box, and otherwise of its discrete parts.
    """

    leaf: Leaf
    columns: slice
    offset: np.ndarray
    scale: np.ndarray


def leaf_actions(spec: EnvSpec, bounds: tuple[float, float] | None = None) -> list[LeafAction]:
    """Returns the conversion of each leaf of the action. `bounds` stand in for those that the space lacks."""
    actions, used = [], {True: 0, False: 0}
    for leaf in spec.action.leaves:
        continuous = leaf.kind == "box"
        columns = slice(used[continuous], used[continuous] + leaf.size)
        used[continuous] += leaf.size
        if not continuous:
            actions.append(LeafAction(leaf, columns, leaf.low.astype(np.int64), np.ones(leaf.size, np.int64)))
            continue
        if bounds:
            low, high = (
                np.where(leaf.bounded, own, np.clip(given, leaf.low, leaf.high))
                for own, given in zip((leaf.low, leaf.high), bounds, strict=True)
            )
            leaf = replace(leaf, low=low, high=high)
        bounded = leaf.bounded
        low, high = np.where(bounded, leaf.low, -1.0), np.where(bounded, leaf.high, 1.0)
        # With one bound, start just inside it, where the noise is not all cut away.
        unbounded_centre = np.clip(0.0, leaf.low + 1, np.maximum(leaf.high - 1, leaf.low + 1))
        actions.append(
            LeafAction(leaf, columns, np.where(bounded, (low + high) / 2, unbounded_centre), (high - low) / 2)
        )
    return actions


def to_env(actions: list[LeafAction], discrete: np.ndarray, continuous: np.ndarray) -> list[np.ndarray]:
    """Returns a new array [B, ...] for each leaf, in the declared shape, dtype and bounds."""
    arrays = []
    for action in actions:
        leaf = action.leaf
        if leaf.kind == "box":
            values = action.offset + action.scale * continuous[:, action.columns]
            values = np.minimum(
                np.maximum(values if leaf.dtype.kind == "f" else np.rint(values), leaf.low), leaf.high
            )
        else:
            values = discrete[:, action.columns] + action.offset
        arrays.append(values.astype(leaf.dtype, copy=False).reshape(-1, *leaf.shape))
    return arrays


def from_env(actions: list[LeafAction], values: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Undoes `to_env`. Returns the discrete parts and the floats."""
    discrete, continuous = ([np.zeros((len(values[0]), 0), dtype)] for dtype in (np.int64, np.float32))
    for action, value in zip(actions, values, strict=True):
        shifted = value.reshape(len(value), -1) - action.offset
        if action.leaf.kind == "box":
            continuous.append(shifted / np.where(action.scale > 0, action.scale, 1))
        else:
            discrete.append(shifted.astype(np.int64))
    return np.concatenate(discrete, axis=1), np.concatenate(continuous, axis=1, dtype=np.float32)
