"""Checks the observations and actions of a demonstrator against the spaces, many steps at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mqrl.wire.spaces import EnvSpec, Leaf

ROUNDING = 1e-3  # of an action's range, by which a logged action may lie outside it


class Mismatch(Exception):
    """A value does not fit its space. The caller knows which episode and step its `row` is."""

    def __init__(self, row: int, text: str) -> None:
        super().__init__(text)
        self.row = row


def numbers(given: Any, shape: Sequence[int], name: str) -> np.ndarray:
    """Returns one value for each step as an array [N, *shape]. Axes of one may be added or left out."""
    values = np.asarray(given)
    if values.dtype.kind not in "fiub":
        raise Mismatch(0, f"the {name} is {values[:1].tolist()[0]!r:.60}, which is not made of numbers")
    if [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise Mismatch(0, f"the {name} has shape {values.shape[1:]}, and should have {tuple(shape)}")
    return values.reshape(len(values), *shape)


def observations(leaf: Leaf, given: Any) -> np.ndarray:
    """Returns one leaf of N observations in its wire dtype.

    Environments often stray a little beyond a Box's bounds. A value that is further out than the Box is wide
    is more likely in other units, or from another column.
    """
    slack = np.where(leaf.bounded, leaf.high - leaf.low, np.inf) if leaf.kind == "box" else 0.0
    return _within(leaf, given, "observation", slack)


def actions(leaf: Leaf, given: Any, *, saturating: bool = False) -> np.ndarray:
    """Returns one leaf of N actions within its bounds. If `saturating`, a Box's may lie anywhere beyond."""
    if leaf.kind != "box":
        return _within(leaf, given, "action", 0.0)
    slack = np.inf if saturating else ROUNDING * np.where(leaf.bounded, leaf.high - leaf.low, 1.0)
    values = _within(leaf, given, "action", slack)
    inside = values.reshape(len(values), -1).clip(leaf.low, leaf.high)
    return inside.astype(values.dtype).reshape(values.shape)


def require_legal(spec: EnvSpec, discrete: np.ndarray, masks: np.ndarray) -> None:
    """Raises Mismatch unless each of the options [N, parts] is one that its mask [N, logits] allows."""
    columns = spec.discrete_columns[:, 0] + discrete
    if not (legal := np.take_along_axis(masks, columns, axis=1).all(axis=1)).all():
        raise Mismatch(int(legal.argmin()), "the action is one that its mask forbids")


def _within(leaf: Leaf, given: Any, what: str, slack: np.ndarray | float) -> np.ndarray:
    def name(element: int | None = None) -> str:
        return leaf.label(element).replace("observation", what, 1)

    raw = numbers(given, leaf.shape, name()).reshape(-1, leaf.size)
    with np.errstate(over="ignore", invalid="ignore"):
        values = raw.astype(leaf.wire_dtype)
    unheld = ~np.isfinite(values) if values.dtype.kind == "f" else values != raw
    outside = (raw < leaf.low - slack) | (raw > leaf.high + slack)
    if (unheld | outside).any():
        row, n = np.argwhere(unheld | outside)[0]
        why = f", outside [{leaf.low[n]:g}, {leaf.high[n]:g}]" if outside[row, n] else ""
        why = why or (f", which {leaf.wire_dtype} cannot hold" if np.isfinite(raw[row, n]) else "")
        raise Mismatch(int(row), f"the {name(n)} is {float(raw[row, n]):g}{why}")
    return values.reshape(-1, *leaf.shape)
