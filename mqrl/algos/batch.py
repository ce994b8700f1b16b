"""Segments side by side, as tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mqrl.algos.team import ALONE, Team
from mqrl.nets.network import as_tensor
from mqrl.wire.trajectory import Rows

Arrays = dict[str, np.ndarray]
Pick = Callable[[Tensor], Tensor]

_PER_STEP = ("choice", "real", "mask", "logp", "reward", "terminated", "truncated", "valid")


@dataclass(frozen=True)
class Batch:
    """T steps of B environments. Resets, and the padding after short segments, are not `valid`.

    Observations are stored once each, as rows, since padding images would cost too much.
    """

    obs: list[Tensor]  # [rows, ...] a leaf
    row: Tensor  # [T, B], where each step's observation is
    next_row: Tensor  # [T, B], where the observation that it led to is
    state: Tensor  # [B, H], the memory before the first step
    choice: Tensor  # [T, B, choices]
    real: Tensor  # [T, B, reals]
    mask: Tensor | None  # [T, B, logits]
    logp: Tensor  # [T, B], under the version that acted
    reward: Tensor  # [T, B]
    terminated: Tensor  # [T, B]
    truncated: Tensor  # [T, B]
    valid: Tensor  # [T, B]
    team: Team = ALONE  # whose other ranks hold the rest of the batch

    @classmethod
    def of(cls, segments: Sequence[Arrays], device: torch.device, team: Team = ALONE) -> "Batch":
        laid = [Rows.of(segment) for segment in segments]
        rows, next_rows, first = [], [], 0
        for segment, own in zip(segments, laid, strict=True):
            cells, shape = segment["valid"].size, segment["valid"].shape
            rows.append(first + np.arange(cells).reshape(shape))
            next_rows.append(first + own.next[:cells].reshape(shape))
            first += len(own.next)
        obs = (
            laid[0].obs
            if len(laid) == 1
            else map(np.concatenate, zip(*(own.obs for own in laid), strict=True))
        )

        def tensor(array: np.ndarray) -> Tensor:
            return as_tensor(array).to(device)

        fields = {
            name: tensor(_side_by_side([s[name] for s in segments]))
            for name in _PER_STEP
            if name in segments[0]
        }
        states = [s.get("state", np.zeros((s["valid"].shape[1], 0), np.float32)) for s in segments]
        return cls(
            obs=[tensor(leaf) for leaf in obs],
            row=tensor(_side_by_side(rows)),
            next_row=tensor(_side_by_side(next_rows)),
            state=tensor(np.concatenate(states)),
            choice=fields.pop("choice").long(),
            mask=fields.pop("mask", None),
            team=team,
            **fields,
        )

    @property
    def continues(self) -> Tensor:
        """[T, B]: whether the step after this one is a valid step of the same episode."""
        valid_next = torch.cat([self.valid[1:], torch.zeros_like(self.valid[:1])])
        return self.valid & valid_next & ~(self.terminated | self.truncated)

    def discount(self, gamma: float) -> Tensor:
        return gamma * ~self.terminated

    def mean(self, values: Tensor) -> Tensor:
        """Over the valid steps."""
        return self.team.mean(values.where(self.valid, 0.0).sum(), self.valid.sum())

    def standardize(self, values: Tensor) -> Tensor:
        centred = values - self.mean(values)
        return centred / (self.mean(centred.square()).sqrt() + 1e-12)

    def split(
        self, parts: int, rng: np.random.Generator, *, sequences: bool
    ) -> Iterator[tuple["Batch", Pick]]:
        """Random minibatches, each with a function that picks its share of any [T, B, ...] tensor.

        Without `sequences`, a minibatch is a [1, N] row of single steps, which has no `next_row`.
        """
        if parts == 1:
            yield self, lambda values: values
            return
        take = self._sequences if sequences else self._steps
        for share in self.team.shares(self.valid.any(0, True) if sequences else self.valid, parts, rng):
            if len(share):
                yield take(share)
            else:  # other ranks have it all, and this one goes through the motions
                part, pick = take(share.new_zeros(1))
                yield replace(part, valid=torch.zeros_like(part.valid)), pick

    def _sequences(self, envs: Tensor) -> tuple["Batch", Pick]:
        def pick(values: Tensor) -> Tensor:
            return values.index_select(1, envs)

        used, rows = torch.stack([pick(self.row), pick(self.next_row)]).unique(return_inverse=True)
        return self._part(pick, used, rows[0], rows[1], self.state[envs]), pick

    def _steps(self, cells: Tensor) -> tuple["Batch", Pick]:
        def pick(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, cells).unsqueeze(0)

        row = torch.arange(len(cells), device=cells.device).unsqueeze(0)
        return self._part(pick, pick(self.row)[0], row, row, self.state), pick

    def _part(self, pick: Pick, used: Tensor, row: Tensor, next_row: Tensor, state: Tensor) -> "Batch":
        fields = {name: pick(getattr(self, name)) for name in _PER_STEP if name != "mask"}
        mask = None if self.mask is None else pick(self.mask)
        obs = [leaf.index_select(0, used) for leaf in self.obs]
        return Batch(obs, row, next_row, state, mask=mask, team=self.team, **fields)


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    """[T_i, B_i, ...] each -> [max T, sum B, ...], padded with zeros."""
    shape = (max(map(len, arrays)), sum(array.shape[1] for array in arrays), *arrays[0].shape[2:])
    joined, column = np.zeros(shape, arrays[0].dtype), 0
    for array in arrays:
        joined[: len(array), column : column + array.shape[1]] = array
        column += array.shape[1]
    return joined
