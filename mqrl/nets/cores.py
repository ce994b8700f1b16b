"""Recurrent cores that can forget in the middle of a sequence, which torch's own cannot."""

import torch
from torch import Tensor, nn

from mqrl.nets.encoders import initialize


class Core(nn.Module):
    """A GRU, or an LSTM whose state is its hidden and cell vectors side by side."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.kind, self.size = kind, size
        gates = 3 if kind == "gru" else 4
        self.input = nn.Linear(inputs, gates * size)
        self.hidden = nn.Linear(size, gates * size)
        initialize(self.input, 1.0)
        initialize(self.hidden, 1.0)
        nn.init.ones_(self.hidden.bias[size : 2 * size])  # the gate that keeps: start out remembering

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """[N, inputs], [N, H] -> the next state. Its first `size` columns are the output."""
        return self._advance(self.input(x), state)

    def unroll(self, x: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        """[T, B, inputs], [B, H], [T, B] -> each step's state [T, B, H]. It is zeroed after one not kept."""
        states = []
        for new, kept in zip(self.input(x).unbind(), keep.unsqueeze(-1).float().unbind(), strict=True):
            states.append(self._advance(new, state))
            state = states[-1] * kept
        return torch.stack(states)

    def _advance(self, new: Tensor, state: Tensor) -> Tensor:
        size = self.size
        if self.kind == "gru":
            (new_gates, new), (old_gates, old) = (
                x.split([2 * size, size], dim=1) for x in (new, self.hidden(state))
            )
            reset, keep = (new_gates + old_gates).sigmoid().split([size, size], dim=1)
            return torch.lerp(torch.addcmul(new, reset, old).tanh(), state, keep)
        hidden, cell = state.split([size, size], dim=1)
        gates, candidate = (new + self.hidden(hidden)).split([3 * size, size], dim=1)
        admit, keep, show = gates.sigmoid().split([size, size, size], dim=1)
        cell = torch.addcmul(keep * cell, admit, candidate.tanh())
        return torch.cat([show * cell.tanh(), cell], dim=1)
