"""The network's forward pass as collectors see it, and its NumPy form for MLPs."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mqrl.acting.network_spec import NORMALIZED_LIMIT, NetworkSpec, one_hot_offsets
from mqrl.wire.tensors import Tensors


class Forward(Protocol):
    def load(self, acting: Tensors) -> None:
        """Takes the acting part of a version."""

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Raw leaves [B, ...] and memory [B, H] -> logits then means [B, logits + reals], and new memory."""

    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        """[B]: the lowest critic's value of whole actions, for a network with such critics."""


class NumpyForward:
    """At these sizes torch spends its time on dispatch, and importing it takes longer than CartPole does."""

    def __init__(self, net_spec: NetworkSpec) -> None:
        self._net_spec = net_spec
        leaves = net_spec.env.observation.leaves
        self._one_hot = {
            n: (one_hot_offsets(leaves[n]), int(leaves[n].counts.sum()))
            for n in net_spec.symbols
            if leaves[n].kind != "multi_binary"
        }

    def load(self, acting: Tensors) -> None:
        def linear(weight: str, bias: str) -> tuple[np.ndarray, np.ndarray]:
            return np.ascontiguousarray(acting[weight].T), acting[bias]

        depth = len(self._net_spec.settings.hidden)
        self._mean, self._scale = acting["inputs.mean"], acting["inputs.scale"]
        self._layers = [
            linear(f"encoder.mlp.{2 * n}.weight", f"encoder.mlp.{2 * n}.bias") for n in range(depth)
        ]
        self._head = linear("policy.weight", "policy.bias")
        if "critic.weights.0" in acting:
            self._critics = [
                (acting[f"critic.weights.{n}"], acting[f"critic.biases.{n}"]) for n in range(depth + 1)
            ]
        if self._net_spec.state_size:
            self._core = [linear(f"core.{side}.weight", f"core.{side}.bias") for side in ("input", "hidden")]

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self._features(obs, len(state))
        for weight, bias in self._layers:
            x = x.dot(weight)
            x += bias
            self._activate(x)
        if self._net_spec.state_size:
            x, state = self._remember(x, state)
        return x.dot(self._head[0]) + self._head[1], state

    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        x = np.concatenate([self._features(obs, len(action)), action], axis=1)
        for n, (weight, bias) in enumerate(self._critics):
            x = (self._activate(x) if n else x) @ weight + bias
        lowest: np.ndarray = x[..., 0].min(axis=0)
        return lowest

    def _activate(self, x: np.ndarray) -> np.ndarray:
        """In place."""
        np.tanh(x, out=x) if self._net_spec.settings.activation == "tanh" else np.maximum(x, 0, out=x)
        return x

    def _features(self, obs: Sequence[np.ndarray], count: int) -> np.ndarray:
        parts = [obs[n].reshape(count, -1).astype(np.float32, copy=False) for n in self._net_spec.vectors]
        if parts and self._net_spec.settings.normalize_obs:
            x = (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)) - self._mean
            with np.errstate(over="ignore"):  # a wild value is cut below
                x *= self._scale
            parts = [np.minimum(np.maximum(x, -NORMALIZED_LIMIT, out=x), NORMALIZED_LIMIT, out=x)]
        for n in self._net_spec.symbols:
            values = obs[n].reshape(count, -1)
            if n in self._one_hot:
                offsets, width = self._one_hot[n]
                columns = np.clip(values.astype(np.int64) + offsets, 0, width - 1)
                values = np.zeros((count, width), np.float32)
                np.put_along_axis(values, columns, 1, axis=1)
            parts.append(values.astype(np.float32, copy=False))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _remember(self, x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = self._net_spec.settings.memory_size
        (w_input, b_input), (w_hidden, b_hidden) = self._core
        new, old = x @ w_input + b_input, state[:, :size] @ w_hidden + b_hidden
        if self._net_spec.settings.memory == "gru":
            gates = _sigmoid(new[:, : 2 * size] + old[:, : 2 * size])
            candidate = np.tanh(new[:, 2 * size :] + gates[:, :size] * old[:, 2 * size :])
            hidden = candidate + gates[:, size:] * (state - candidate)
            return hidden, hidden
        new += old
        admit, keep, show = np.split(_sigmoid(new[:, : 3 * size]), 3, axis=1)
        cell = keep * state[:, size:] + admit * np.tanh(new[:, 3 * size :])
        hidden = show * np.tanh(cell)
        return hidden, np.concatenate([hidden, cell], axis=1)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = 0.5 * np.tanh(0.5 * x) + 0.5  # this form cannot overflow
    return result
