"""A description of an environment's spaces that needs no Gymnasium to read.

A space is a JSON tree. Its branches are `{"kind": "dict" | "tuple", "items": [[key, space], ...]}`, and
its leaves `{"kind", "shape", "dtype", "low", "high"}`. Bounds are inclusive, and null where infinite.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

MASK_KEY = "action_mask"
Tree = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a space. `kind` is box, discrete, multi_discrete or multi_binary."""

    path: tuple[str | int, ...]
    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray  # [size]
    high: np.ndarray  # [size]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def wire_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.dtype.kind == "f" else self.dtype

    @property
    def counts(self) -> np.ndarray:
        """The number of values that each element of a discrete leaf can take."""
        return (self.high - self.low + 1).astype(np.int64)

    @property
    def bounded(self) -> np.ndarray:
        """Whether each element [size] has real bounds.

        "No bound" is often written as the largest float, and always as the largest integer.
        """
        limit = 1e30 if self.dtype.kind == "f" else 2**31 - 1
        bounded: np.ndarray = (self.low > -limit) & (self.high < limit)
        return bounded

    def label(self, element: int | None = None) -> str:
        """Names the leaf, or one `element` of its flat array, as in `observation['arm'][2]`."""
        label = "observation" + "".join(f"[{key!r}]" for key in self.path)
        if element is None or not self.shape:
            return label
        return label + str([int(n) for n in np.unravel_index(element, self.shape)])

    def misfit(self, values: np.ndarray, *, box_bounds: bool = False) -> str | None:
        """Names the first of [..., *shape] values that is not finite or is out of bounds, with the bounds.

        A network takes a Box's values beyond its bounds as well as any, so those count only if asked for.
        """
        rows, low, high = values.reshape(-1, self.size), self.low, self.high
        bad = ~np.isfinite(rows)
        if self.kind != "box" or box_bounds:
            if rows.dtype.kind == "f":  # rounded as the values were, or one on the edge would fall out
                with np.errstate(over="ignore"):
                    low, high = low.astype(rows.dtype), high.astype(rows.dtype)
            bad |= (rows < low) | (rows > high)
        if not bad.any():
            return None
        row, n = np.argwhere(bad)[0]
        found = f"{self.label(n)} is {float(rows[row, n]):g}"
        return f"{found}, outside [{low[n]:g}, {high[n]:g}]" if np.isfinite(rows[row, n]) else found

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """Clips discrete values to their bounds, since at an episode's end a counter is often one over."""
        if self.kind == "box":
            return values
        inside = values.reshape(-1, self.size).clip(self.low, self.high)
        return inside.astype(values.dtype).reshape(values.shape)

    def pick(self, value: Any) -> Any:
        """Returns this leaf's part of a nested value."""
        for key in self.path:
            value = value[key]
        return value


@dataclass(frozen=True)
class Space:
    """An observation or action space, as its JSON tree."""

    tree: Tree

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(_leaves(self.tree, ()))

    def join(self, values: Sequence[Any]) -> Any:
        """Nests one value for each leaf into the dicts and tuples that the environment expects."""
        return _join(self.tree, iter(values))

    def each(self, arrays: Sequence[np.ndarray]) -> Sequence[Any]:
        """Splits one [B, ...] array for each leaf into B values, each in the form that the space declares."""
        columns = []
        for leaf, array in zip(self.leaves, arrays, strict=True):
            if leaf.kind == "discrete":
                columns.append(list(array))  # as `sample` gives them, and quicker for `contains` than ints
            else:
                columns.append([array[n, ...] for n in range(len(array))])
        return [self.join(row) for row in zip(*columns, strict=True)] if self.leaves[0].path else columns[0]

    def __str__(self) -> str:
        return _show(self.tree)


@dataclass(frozen=True)
class EnvSpec:
    """All that the learner knows of the environment. `observation` leaves the action mask out.

    With several `agents`, the spaces are the first one's. `game` has the `name`, `max_moves` and `max_return`
    of a game of OpenSpiel's, and why it is `unsearchable`, if it is.
    """

    observation: Space
    action: Space
    mask_in: str | None = None  # "info", "observation" or "method"
    agents: dict[str, "EnvSpec"] = field(default_factory=dict)
    turn_based: bool = False
    game: Tree | None = None
    mask_name: str = MASK_KEY  # of that key or method
    left_out: tuple[str, ...] = field(default=(), compare=False)  # parts that no network can take
    probed: Tree | None = field(default=None, compare=False)  # what the probe measured and chose

    @property
    def mask_source(self) -> str:
        """Where the mask comes from, written as a user's code would get it."""
        if self.mask_in == "method":
            return f"{self.mask_name}()"
        return f"{self.mask_in}[{self.mask_name!r}]" if self.mask_in else "none"

    @cached_property
    def discrete_sizes(self) -> np.ndarray:
        """The sizes of the categorical choices that make up an action. A MultiBinary bit is one of two."""
        counts = [leaf.counts for leaf in self.action.leaves if leaf.kind != "box"]
        return np.concatenate([np.zeros(0, np.int64), *counts])

    @cached_property
    def logits(self) -> int:
        """The number of options in all the discrete parts of an action together."""
        return int(self.discrete_sizes.sum())

    @cached_property
    def continuous_size(self) -> int:
        """The number of continuous values in an action."""
        return sum(leaf.size for leaf in self.action.leaves if leaf.kind == "box")

    @cached_property
    def discrete_columns(self) -> np.ndarray:
        """Each option's column among the logits, as [parts, widest part]. Unused places hold `logits`."""
        options = np.arange(self.discrete_sizes.max(initial=1))
        starts = np.cumsum(self.discrete_sizes) - self.discrete_sizes
        return np.where(options < self.discrete_sizes[:, None], starts[:, None] + options, self.logits)

    def to_json(self) -> Tree:
        data: Tree = {
            "observation": self.observation.tree,
            "action": self.action.tree,
            "mask_in": self.mask_in,
        }
        data |= {"mask_name": self.mask_name} if self.mask_name != MASK_KEY else {}
        data |= {"left_out": list(self.left_out)} if self.left_out else {}
        data |= {"probed": self.probed} if self.probed else {}
        if not self.agents:
            return data
        agents = [[name, own.to_json()] for name, own in self.agents.items()]
        return {**data, "agents": agents, "turn_based": self.turn_based, "game": self.game}

    @classmethod
    def from_json(cls, data: Tree) -> "EnvSpec":
        agents = {name: cls.from_json(own) for name, own in data.get("agents", ())}
        spaces = Space(data["observation"]), Space(data["action"]), data["mask_in"]
        found = data.get("mask_name", MASK_KEY), tuple(data.get("left_out", ())), data.get("probed")
        return cls(*spaces, agents, data.get("turn_based", False), data.get("game"), *found)

    def differences(self, other: "EnvSpec") -> list[str]:
        """Returns a line of text for each way in which the other description differs."""
        if list(self.agents) != list(other.agents):
            return [f"agents: {', '.join(self.agents) or 'one'} -> {', '.join(other.agents) or 'one'}"]
        if (self.turn_based, self.game) != (other.turn_based, other.game):
            return [f"kind: {self._kind} -> {other._kind}"]
        if self.agents:
            specs = zip(self.agents.items(), other.agents.values(), strict=True)
            return [f"{name}'s {line}" for (name, a), b in specs for line in a.differences(b)]
        pairs = {
            "observations": (self.observation, other.observation),
            "actions": (self.action, other.action),
        }
        lines = [
            f"{what}: {a} -> {b}"
            if str(a) != str(b)
            else f"{what}: {json.dumps(a.tree)} -> {json.dumps(b.tree)}"
            for what, (a, b) in pairs.items()
            if a != b
        ]
        if self.mask_source != other.mask_source:
            lines.append(f"action mask: {self.mask_source} -> {other.mask_source}")
        return lines

    @property
    def _kind(self) -> str:
        return json.dumps(self.game) if self.game else "turn-based" if self.turn_based else "parallel"


def leaf_tree(kind: str, shape: Sequence[int], dtype: Any, low: Any, high: Any) -> Tree:
    """Returns the JSON tree of one leaf. A bound that all its elements share is written once."""
    bounds = {}
    for key, bound in (("low", low), ("high", high)):
        flat = np.asarray(bound, np.float64).ravel()
        uniform = flat.size > 0 and (flat == flat[0]).all()
        values = [x if math.isfinite(x) else None for x in (flat[:1] if uniform else flat).tolist()]
        bounds[key] = values[0] if uniform else values
    return {"kind": kind, "shape": [int(n) for n in shape], "dtype": np.dtype(dtype).name, **bounds}


def _leaves(tree: Tree, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if "items" in tree:
        for key, item in tree["items"]:
            yield from _leaves(item, (*path, key))
        return
    shape = tuple(tree["shape"])
    low, high = _bound(tree["low"], -np.inf, shape), _bound(tree["high"], np.inf, shape)
    yield Leaf(path, tree["kind"], shape, np.dtype(tree["dtype"]), low, high)


def _bound(stored: Any, infinity: float, shape: tuple[int, ...]) -> np.ndarray:
    values = np.array(stored, np.float64)  # null reads as NaN
    return np.broadcast_to(np.where(np.isnan(values), infinity, values), math.prod(shape))


def _join(tree: Tree, values: Iterator[Any]) -> Any:
    if tree["kind"] == "dict":
        return {key: _join(item, values) for key, item in tree["items"]}
    if tree["kind"] == "tuple":
        return tuple([_join(item, values) for _, item in tree["items"]])
    return next(values)


def _show(tree: Tree) -> str:
    if tree["kind"] == "dict":
        return "Dict(" + ", ".join(f"{key}: {_show(item)}" for key, item in tree["items"]) + ")"
    if tree["kind"] == "tuple":
        return "Tuple(" + ", ".join(_show(item) for _, item in tree["items"]) + ")"
    if tree["kind"] == "discrete":
        start = f", start={tree['low']:.0f}" if tree["low"] else ""
        return f"Discrete({tree['high'] - tree['low'] + 1:.0f}{start})"
    name = tree["kind"].title().replace("_", "")
    dtype = f", {tree['dtype']}" if tree["kind"] == "box" else ""
    return f"{name}({'x'.join(map(str, tree['shape'])) or '()'}{dtype})"
