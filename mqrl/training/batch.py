"""The batch of an on-policy update: segments side by side as tensors, and their minibatches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mqrl.training.gpu.runner import Runner, Sources
from mqrl.training.gpu.transfer import LazyConcat, Source
from mqrl.training.process_group import ProcessGroup
from mqrl.wire.trajectory import Rows

Arrays = dict[str, np.ndarray]
Pick = Callable[[Tensor], Tensor]

_PER_STEP = ("discrete", "continuous", "mask", "logp", "reward", "terminated", "truncated", "valid")
_SENT_AS = {"discrete": "choice", "continuous": "real"}  # the names of these arrays in a segment
_LEAST_SPARE_ROWS = 8


@dataclass(frozen=True)
class Batch:
    """T steps of B environments. Resets, and the padding after short segments, are not `valid`.

    Observations are stored once each, as rows, since padding images would cost too much.
    """

    obs: list[Tensor]  # [rows, ...] for each leaf
    row: Tensor  # [T, B], where each step's observation is
    next_row: Tensor  # [T, B], where the observation that it led to is
    state: Tensor  # [B, H], the memory before the first step
    discrete: Tensor  # [T, B, discrete parts of the action]
    continuous: Tensor  # [T, B, floats of the action]
    mask: Tensor | None  # [T, B, logits]
    logp: Tensor  # [T, B], under the version that acted
    reward: Tensor  # [T, B]
    terminated: Tensor  # [T, B]
    truncated: Tensor  # [T, B]
    valid: Tensor  # [T, B]
    _least_spread: Tensor | None
    ranks: ProcessGroup  # whose other ranks hold the rest of the batch
    _runner: Runner
    _on_host: Sources | None  # what it was made of, so that `split` need not ask the device

    @classmethod
    def named(
        cls, tensors: dict[str, Tensor], ranks: ProcessGroup, runner: Runner, on_host: Sources
    ) -> "Batch":
        """Takes the arrays of `batch_arrays`, once they are on the device."""
        obs = [tensor for name, tensor in tensors.items() if name.startswith("obs.")]
        fields: dict[str, Any] = {
            name: tensors.get(name) for name in ("row", "next_row", "state", *_PER_STEP)
        }
        fields["discrete"], fields["_least_spread"] = fields["discrete"].long(), tensors.get("least_spread")
        return cls(obs, **fields, ranks=ranks, _runner=runner, _on_host=on_host)

    @functools.cached_property
    def continues(self) -> Tensor:
        """Whether the step after each [T, B] is a valid step of the same episode."""
        valid_next = torch.cat([self.valid[1:], torch.zeros_like(self.valid[:1])])
        return self.valid & valid_next & ~(self.terminated | self.truncated)

    def discount(self, gamma: float) -> Tensor:
        """Returns each step's discount [T, B], which is 0 after a termination."""
        return gamma * ~self.terminated

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean of [T, B] values over the valid steps."""
        return self.ranks.mean(values.where(self.valid, 0.0).sum(), self._count)

    def standardize(self, values: Tensor) -> Tensor:
        """Returns advantages [T, B] with a mean of 0 and a deviation of at most 1.

        A batch that lacks a rare, large reward is scaled as if it had its share. Otherwise the batches in
        which a gamble paid would outweigh the few in which it failed.
        """
        centred = values - self.mean(values)
        spread = self.mean(centred.square()).sqrt() + 1e-12
        return centred / (spread if self._least_spread is None else spread.maximum(self._least_spread))

    def split(
        self, parts: int, rng: np.random.Generator, *, sequences: bool
    ) -> Iterator[tuple["Batch", Pick]]:
        """Yields random minibatches, each with a function that picks its share of any [T, B, ...] tensor.

        Without `sequences`, a minibatch is a [1, N] row of single steps, which has no `next_row`.
        """
        if parts == 1:
            yield self, lambda values: values
            return
        on_host = self._on_host or {n: getattr(self, n).cpu().numpy() for n in ("valid", "row", "next_row")}
        padded = self._on_host is not None and self._runner.graphs is not None
        draw = functools.partial(_minibatch_indices, parts, self.ranks, sequences=sequences, padded=padded)
        indices = self._runner.draw(draw, rng, on_host)
        for first in range(0, len(indices), 4):
            yield self._minibatch(*indices[first : first + 4], sequences=sequences)

    @functools.cached_property
    def _count(self) -> Tensor:
        return self.valid.sum()

    def _minibatch(
        self, members: Tensor, kept: Tensor, used: Tensor, rows: Tensor, *, sequences: bool
    ) -> tuple["Batch", Pick]:
        """Builds a minibatch from its four arrays of `_minibatch_indices`."""

        def pick(values: Tensor) -> Tensor:
            if sequences:
                return values.index_select(1, members)
            return values.flatten(0, 1).index_select(0, members).unsqueeze(0)

        fields: dict[str, Any] = {n: v if (v := getattr(self, n)) is None else pick(v) for n in _PER_STEP}
        fields["valid"] &= kept
        fields["_least_spread"] = self._least_spread
        obs = [leaf.index_select(0, used) for leaf in self.obs]
        state = self.state.index_select(0, members) if sequences else self.state
        part = Batch(
            obs, rows[0], rows[1], state, **fields, ranks=self.ranks, _runner=self._runner, _on_host=None
        )
        return part, pick


def batch_arrays(segments: Sequence[Arrays], *, padded: bool = False) -> dict[str, Source]:
    """Returns a batch's arrays by name.

    A CUDA graph serves one shape, so for graphs the rows of observations are `padded` to a round count.
    """
    rows, next_rows, count = [], [], 0
    for segment in segments:
        after = Rows.of({name: segment[name] for name in ("valid", "truncated", "final.0")}).next
        cells, shape = segment["valid"].size, segment["valid"].shape
        rows.append(np.arange(count, count + cells).reshape(shape))
        next_rows.append(count + after[:cells].reshape(shape))
        count += len(after)
    arrays: dict[str, Source] = {"row": _side_by_side(rows), "next_row": _side_by_side(next_rows)}
    for name in _PER_STEP:
        if (sent := _SENT_AS.get(name, name)) in segments[0]:
            arrays[name] = _side_by_side([segment[sent] for segment in segments])
    length, envs = arrays["valid"].shape
    states = [segment["state"] for segment in segments if "state" in segment]
    arrays["state"] = np.concatenate(states) if states else np.zeros((envs, 0), np.float32)
    if padded:
        finals = sum(len(segment["final.0"]) for segment in segments)
        count = (length + 1) * envs + max(1 << finals.bit_length(), _LEAST_SPARE_ROWS)
    for n in range(sum(name.startswith("obs.") for name in segments[0])):
        leaves = [(segment[f"obs.{n}"], segment[f"final.{n}"]) for segment in segments]
        pieces = [piece for grid, final in leaves for piece in (grid.reshape(-1, *final.shape[1:]), final)]
        arrays[f"obs.{n}"] = LazyConcat(pieces, count)
    return arrays


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    """Joins arrays [T_i, B_i, ...] into one [max T, sum B, ...], padded with zeros."""
    if len(arrays) == 1:
        return arrays[0]
    shape = (max(map(len, arrays)), sum(array.shape[1] for array in arrays), *arrays[0].shape[2:])
    joined, column = np.zeros(shape, arrays[0].dtype), 0
    for array in arrays:
        joined[: len(array), column : column + array.shape[1]] = array
        column += array.shape[1]
    return joined


def _minibatch_indices(
    parts: int, ranks: ProcessGroup, arrays: Any, rng: np.random.Generator, *, sequences: bool, padded: bool
) -> list[np.ndarray]:
    """Draws the minibatches, and returns four arrays for each, in one flat list.

    They are its steps or environments; which of those are not padding; the rows of observations that it uses;
    and [2, T, N], where among those its `row` and `next_row` are.
    """
    valid, (length, envs) = arrays["valid"], arrays["valid"].shape
    among = valid.any(0, keepdims=True) if sequences else valid
    shares, indices = ranks.partition(among, parts, rng), []
    for share in shares:
        # A rank with no part of a minibatch still takes the step, on padding, as all ranks must.
        size = -(-among.size // len(shares)) if padded else max(len(share), 1)
        members = _padded(share, size)
        if sequences:
            rows = np.stack([arrays["row"][:, members], arrays["next_row"][:, members]])
            used, inverse = np.unique(rows, return_inverse=True)
            inverse = inverse.reshape(rows.shape)
            if padded:
                used = _padded(used, arrays["obs.0"].shape[0] - (length + 1) * (envs - size))
        else:
            used, inverse = arrays["row"].ravel()[members], np.tile(np.arange(size), (2, 1, 1))
        indices += [members, np.arange(size) < len(share), used, inverse]
    return indices


def _padded(indices: np.ndarray, size: int) -> np.ndarray:
    """Pads indices with copies of the first, so that padding names no row that is not used already."""
    return np.concatenate([indices, np.full(size - len(indices), indices[0] if len(indices) else 0)])
