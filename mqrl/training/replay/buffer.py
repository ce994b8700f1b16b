"""The replay buffer, which samples n-step transitions by priority.

It is too large to save whole, so it is stored as increments: what has changed since the last one.
"""

import math
from dataclasses import dataclass

import numpy as np

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.priorities import in_units, learned_rewards, n_step_returns
from mqrl.config.algo import HINDSIGHT_GOALS, ReplaySettings
from mqrl.training.replay.frames import Frames, is_worth_compressing
from mqrl.wire.schema import Layout
from mqrl.wire.tensors import Tensors, under
from mqrl.wire.trajectory import HINDSIGHT, Rows

WIDTH = 16  # children a node
MAX_ROOTS = 8192  # up to here, one running sum over a level is quicker than the levels above it
MAX_STREAMS = 4096  # collectors, or copies at their own pace, whose last steps await their next segment
MIN_ERROR = 1e-3  # so that every step can be sampled again
ASSUMED_SHRINKAGE = 16  # four frames a stack, each to a quarter; Pong's shrink far more


class SumTree:
    """Samples leaves by their values. Parents are always summed afresh, so rounding never builds up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # [nodes, WIDTH] each, from the leaves up
        while size > MAX_ROOTS or not self._levels:
            size = -(-size // WIDTH)
            self._levels.append(np.zeros((size, WIDTH)))
        self._roots = np.zeros(size)
        self._parents = [*(level.reshape(-1) for level in self._levels[1:]), self._roots]
        self.leaves = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._roots.sum())

    def set(self, index: np.ndarray, values: np.ndarray) -> None:
        self.leaves[index] = values
        for children, parents in zip(self._levels, self._parents, strict=True):
            index = index // WIDTH if len(index) < len(children) else np.arange(len(children))
            parents[index] = children.take(index, axis=0).sum(axis=1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns leaves in proportion to their values, spread evenly over the whole."""
        running = self._roots.cumsum()
        shares = (np.arange(count) + rng.random(count)) * (running[-1] / count)
        node = running.searchsorted(np.minimum(shares, np.nextafter(running[-1], 0)), side="right")
        # A fresh draw within each node: what is left of the first could round past its last child.
        draws = rng.random((len(self._levels), count, 1))
        for level, draw in zip(reversed(self._levels), draws, strict=True):
            running = level.take(node, axis=0).cumsum(axis=1)
            node = node * WIDTH + (running > draw * running[:, -1:]).argmax(axis=1)
        return node


@dataclass(frozen=True)
class Sample:
    """A minibatch of N transitions, on the host."""

    row: np.ndarray  # [N]
    obs: list[np.ndarray]
    mask: np.ndarray | None
    discrete: np.ndarray
    continuous: np.ndarray
    reward: np.ndarray  # [N], discounted over up to n steps
    discount: np.ndarray  # [N], 0 after a termination
    next_obs: list[np.ndarray]
    next_mask: np.ndarray | None
    weight: np.ndarray  # [N], at most 1

    def arrays(self) -> Tensors:
        """Returns all but `row` by name, as they go to the device."""
        arrays: Tensors = {}
        for name, value in vars(self).items():
            if isinstance(value, list):
                arrays |= {f"{name}.{n}": leaf for n, leaf in enumerate(value)}
            elif value is not None and name != "row":
                arrays[name] = value
        return arrays


class Replay:
    """A ring of steps. Each points at the row of the observation that it led to, which is a newer row.

    A segment's last steps point at its closing observations, until the same collector's very next segment
    comes and takes their place. So returns run across segments, and never across one that was dropped.

    Relabelled steps are rows like any other. Where no method of the environment's says which of them end an
    episode, those that reach their goal do, unless real episodes were last seen to go on at their own.
    """

    def __init__(self, net_spec: NetworkSpec, settings: ReplaySettings) -> None:
        self.rows = _rows(settings)
        self.head = 0  # rows ever written
        self.steps = 0  # that it holds
        self.goes_on = False
        self.reward_limit, self.reward_unit = math.inf, 1.0  # of samples; the trainer keeps them up to date
        self._settings, self._leaves = settings, len(net_spec.env.observation.leaves)
        arrays, self._frames = _layout(net_spec, settings), {}
        for image in net_spec.images:
            if is_worth_compressing(image, leaf := net_spec.env.observation.leaves[image.index]):
                self._frames[f"obs.{image.index}"] = Frames(self.rows, image, leaf)
        self._columns = {
            n: np.zeros((self.rows, *s), t) for n, (s, t) in arrays.items() if n not in self._frames
        }
        self._tree = SumTree(self.rows)
        self._top_priority = 1.0
        self._streams: dict[int, tuple[int, int]] = {}  # id -> its clock, and the first row of its last steps
        self._saved_head = 0
        self._changed = np.zeros(self.rows, bool)  # in `next` or priority, since the last increment

    @property
    def tail(self) -> int:
        return max(self.head - self.rows, 0)

    def add(self, segment: Tensors) -> None:
        """Adds a segment's steps, and under `algo.hindsight` any relabelled ones that it carries."""
        self._add_trajectory(segment)
        if self._settings.hindsight and (part := under(HINDSIGHT, segment)):
            self.goes_on = bool(part["goes_on"][0] or (self.goes_on and not part["stops"][0]))
            self._add_trajectory(part)

    def _add_trajectory(self, segment: Tensors) -> None:
        flat, (length, envs) = Rows.of(segment), segment["valid"].shape
        (stream, clock), valid = segment["stream"].tolist(), flat.padded(segment["valid"])
        kept: np.ndarray | slice = slice(None)
        if stream < 0:  # much of such a segment is padding
            kept = np.union1d(np.flatnonzero(valid), flat.next[valid])
        places = np.zeros(len(valid), np.int64)  # of the kept rows, counted from the first ever written
        places[kept] = self.head + np.arange(len(places[kept]))
        at = places[kept] % self.rows
        values = {name: flat.padded(segment[name]) for name in ("choice", "terminated", "valid")}
        if self._settings.hindsight:
            values["ends"] = flat.padded(segment["terminated"] | segment.get("reached", False))
        values["reward"] = flat.padded(learned_rewards(segment["reward"], self._settings))
        values |= {"real": flat.padded(segment["real"].clip(-1, 1)), "next": places[flat.next] % self.rows}
        values |= {f"obs.{n}": leaf for n, leaf in enumerate(flat.obs)}
        values |= {} if flat.mask is None else {"mask": flat.mask}
        values = {name: value[kept] for name, value in values.items()}
        if stream < 0:
            values["next"] = np.where(values["valid"], values["next"], at)
        self.steps += int(values["valid"].sum()) - int(self._columns["valid"][at].sum())
        for name, column in self._columns.items():
            column[at] = values[name]
        for name, frames in self._frames.items():
            frames[at] = values[name]
        priority = np.full(len(at), self._top_priority)
        if self._settings.uses_priorities and "priority" in segment:
            priority = self._priority(flat.padded(segment["priority"])[kept])
        self._tree.set(at, priority * values["valid"])

        self.head += len(at)
        grid = places[: length * envs].reshape(length, envs)
        if stream < 0:
            self._link_columns(stream, clock, grid, segment)
        else:
            self._link_rows(stream, clock, grid)
        while len(self._streams) > MAX_STREAMS:
            del self._streams[next(iter(self._streams))]

    def _link_rows(self, stream: int, clock: int, places: np.ndarray) -> None:
        """Points the last steps of the stream's segment before at the first of this one, placed [T, B]."""
        expected, before = self._streams.pop(stream, (-1, 0))
        self._streams[stream], envs = (clock + len(places), int(places[-1, 0])), places.shape[1]
        if clock == expected and before >= self.tail:
            last = (before + np.arange(envs)) % self.rows
            open_ended = self._columns["next"][last] == (last + envs) % self.rows
            self._columns["next"][last[open_ended]] = places[0, open_ended] % self.rows
            self._changed[last] = True

    def _link_columns(self, stream: int, clock: int, places: np.ndarray, segment: Tensors) -> None:
        """Does the same where columns end apart, and may be empty. Column n is kept as `stream - n`."""
        done = segment["terminated"] | segment["truncated"]
        for n, length in enumerate(segment["valid"].sum(axis=0).tolist()):
            expected, last = self._streams.pop(stream - n, (-1, -1))
            last = last if clock == expected and last >= self.tail else -1
            if length:
                if last >= 0:
                    self._columns["next"][last % self.rows] = places[0, n] % self.rows
                    self._changed[last % self.rows] = True
                last = -1 if done[length - 1, n] else int(places[length - 1, n])
            self._streams[stream - n] = clock + 1, last

    def sample(
        self, count: int, rng: np.random.Generator, importance_exponent: float, newest_of: int = 1
    ) -> Sample:
        """With `newest_of` 2, a step's chance also rises evenly from the oldest step to the newest."""
        row = self._tree.sample(count * newest_of, rng)
        if newest_of > 1:
            ages = (self.head - 1 - rng.permutation(row)) % self.rows
            row = (self.head - 1 - ages.reshape(newest_of, count).min(axis=0)) % self.rows
        priority = self._tree.leaves[row]
        return self.at(row, ((priority.min() / priority) ** importance_exponent).astype(np.float32))

    def at(self, row: np.ndarray, weight: np.ndarray) -> Sample:
        """Returns the transitions that start at these rows."""
        c = self._columns
        ends = c["ends" if self._settings.hindsight and not self.goes_on else "terminated"]
        reward, discount, last = n_step_returns(
            row, self._reward_at, ends, c["valid"], c["next"], self._settings
        )
        obs = [self._frames.get(f"obs.{n}") or c[f"obs.{n}"] for n in range(self._leaves)]
        masks = (c["mask"][row], c["mask"][last]) if "mask" in c else (None, None)
        now, then = ([leaf[rows] for leaf in obs] for rows in (row, last))
        return Sample(
            row, now, masks[0], c["choice"][row], c["real"][row], reward, discount, then, masks[1], weight
        )

    def reprioritize(self, row: np.ndarray, error: np.ndarray) -> None:
        self._tree.set(row, self._priority(error))
        self._changed[row] = True

    def take_increment(self) -> Tensors | None:
        """Returns what has changed since the last call. Its size follows from that, not from the ring's."""
        new = np.arange(max(self._saved_head, self.tail), self.head) % self.rows
        self._changed[new] = True
        if not len(changed := np.flatnonzero(self._changed)):
            return None
        self._saved_head, self._changed[changed] = self.head, False
        tensors = {name: column[new] for name, column in self._columns.items() if name != "next"}
        for name, frames in self._frames.items():
            tensors |= {f"{name}.{part}": array for part, array in frames.dump(new).items()}
        tensors |= {"changed": changed, "next": self._columns["next"][changed]}
        return {**tensors, "priority": self._tree.leaves[changed], "head": np.array(self.head)}

    def apply_increment(self, increment: Tensors) -> None:
        """Puts an increment back. They come oldest first, and any number of the oldest may be left out."""
        c, changed = self._columns, increment["changed"]
        self.head = self._saved_head = int(increment["head"])
        new = np.arange(self.head - len(increment["valid"]), self.head) % self.rows
        self.steps += int(increment["valid"].sum()) - int(c["valid"][new].sum())
        for name in c.keys() - {"next"}:
            c[name][new] = increment[name]
        for name, frames in self._frames.items():
            frames.load(new, {part: increment[f"{name}.{part}"] for part in ("index", "ends", "data")})
        c["next"][changed] = increment["next"]
        self._tree.set(changed, increment["priority"] * c["valid"][changed])

    def save(self) -> Tensors:
        """Returns the little that is in no increment."""
        streams = np.array([(stream, *place) for stream, place in self._streams.items()], np.int64)
        top = np.array(self._top_priority)
        saved = {"streams": streams.reshape(-1, 3), "top_priority": top, "head": np.array(self.head)}
        return saved | ({"goes_on": np.array(self.goes_on)} if self._settings.hindsight else {})

    def restore(self, saved: Tensors) -> None:
        self._streams = {stream: (clock, row) for stream, clock, row in saved["streams"].tolist()}
        self._top_priority, self.goes_on = float(saved["top_priority"]), bool(saved.get("goes_on", False))
        self.head = self._saved_head = int(saved["head"])

    def _reward_at(self, row: np.ndarray) -> np.ndarray:
        return in_units(self._columns["reward"][row], self.reward_limit, self.reward_unit)

    def _priority(self, error: np.ndarray) -> np.ndarray:
        error = np.clip(np.nan_to_num(error.astype(np.float64)), MIN_ERROR, 1e6)
        priority: np.ndarray = error**self._settings.priority_exponent
        self._top_priority = max(self._top_priority, float(priority.max()))
        return priority


def estimated_bytes(net_spec: NetworkSpec, settings: ReplaySettings) -> int:
    """Returns the memory that a full `Replay` takes. It is exact but for compressed images."""
    layout = _layout(net_spec, settings)
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in layout.items()}
    for image in net_spec.images:
        if is_worth_compressing(image, net_spec.env.observation.leaves[image.index]):
            name = f"obs.{image.index}"
            sizes[name] = sizes[name] // ASSUMED_SHRINKAGE + 8 * image.shape[0]
    return _rows(settings) * (sum(sizes.values()) + 10)  # with its priority and its flag


def _rows(settings: ReplaySettings) -> int:
    """Returns the ring's size, with an eighth more for the observations that close segments and episodes."""
    steps = settings.replay_steps * (1 + HINDSIGHT_GOALS if settings.hindsight else 1)
    return steps + steps // 8


def _layout(net_spec: NetworkSpec, settings: ReplaySettings) -> Layout:
    spec, f32, flag = net_spec.env, np.dtype(np.float32), np.dtype(bool)
    arrays: Layout = {
        **{f"obs.{n}": (leaf.shape, leaf.wire_dtype) for n, leaf in enumerate(spec.observation.leaves)},
        "choice": ((len(spec.discrete_sizes),), np.dtype(np.int32)),
        "real": ((spec.continuous_size,), f32),
        "reward": ((), f32),
        "terminated": ((), flag),
        "valid": ((), flag),
        "next": ((), np.dtype(np.int64)),
    }
    arrays |= {"ends": ((), flag)} if settings.hindsight else {}
    return arrays | ({"mask": ((spec.logits,), flag)} if spec.mask_in else {})
