"""The network's forward pass without torch: in NumPy for MLPs, and on ONNX Runtime for any network."""

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.acting.blas import warm_up_products
from mqrl.acting.network_spec import NORM_EPSILON, NORMALIZED_LIMIT, NetworkSpec, one_hot_offsets
from mqrl.wire.tensors import Tensors


class Forward(Protocol):
    """A network as an actor calls it, on NumPy's arrays."""

    def load(self, acting: Tensors) -> None:
        """Takes the acting part of a version."""

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the head's output [B, outputs] and the next memory, from raw leaves and memory [B, H]."""

    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        """Returns the lowest critic's value [B] of whole actions, for a network with such critics."""


class NumpyForward:
    """The forward pass of an MLP, with or without a memory.

    At these sizes torch spends its time on dispatch, and importing it takes longer than solving CartPole.
    """

    def __init__(self, net_spec: NetworkSpec) -> None:
        warm_up_products()
        self._net_spec = net_spec
        leaves = net_spec.env.observation.leaves
        self._one_hot = {
            n: (one_hot_offsets(leaves[n]), int(leaves[n].counts.sum()))
            for n in net_spec.categoricals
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
            self._support = acting.get("critic.support")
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
        lowest: np.ndarray = (x[..., 0] if self._support is None else expected(x, self._support)).min(axis=0)
        return lowest

    def _activate(self, x: np.ndarray) -> np.ndarray:
        """Applies the activation in place, after any layer normalisation."""
        if self._net_spec.settings.layer_norm:
            standardize(x)
        np.tanh(x, out=x) if self._net_spec.settings.activation == "tanh" else np.maximum(x, 0, out=x)
        return x

    def _features(self, obs: Sequence[np.ndarray], count: int) -> np.ndarray:
        """Returns the MLP's input [B, width], as `nets.inputs.Inputs` makes it."""
        parts = [obs[n].reshape(count, -1).astype(np.float32, copy=False) for n in self._net_spec.vectors]
        if parts and self._net_spec.settings.normalize_obs:
            x = (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)) - self._mean
            with np.errstate(over="ignore"):  # a wild value is cut below
                x *= self._scale
            parts = [np.minimum(np.maximum(x, -NORMALIZED_LIMIT, out=x), NORMALIZED_LIMIT, out=x)]
        for n in self._net_spec.categoricals:
            values = obs[n].reshape(count, -1)
            if n in self._one_hot:
                offsets, width = self._one_hot[n]
                columns = np.clip(values.astype(np.int64) + offsets, 0, width - 1)
                values = np.zeros((count, width), np.float32)
                np.put_along_axis(values, columns, 1, axis=1)
            parts.append(values.astype(np.float32, copy=False))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _remember(self, x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Advances the GRU or LSTM by one step. Returns its output and its next state."""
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


def expected(logits: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Returns the means [...] of distributions over the values in `support`, from logits [..., atoms]."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    means: np.ndarray = odds @ support / odds.sum(axis=-1)
    return means


def standardize(x: np.ndarray) -> None:
    """Gives each row a mean of 0 and a variance of 1, in place (Ba et al. 2016, "Layer normalization")."""
    x -= np.add.reduce(x, -1, keepdims=True) / x.shape[-1]
    x /= np.sqrt(np.add.reduce(x * x, -1, keepdims=True) / x.shape[-1] + NORM_EPSILON)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = 0.5 * np.tanh(0.5 * x) + 0.5  # this form cannot overflow
    return result


WEIGHT = "network."  # starts the name that a version's tensor has in a graph

_FIX_AFTER = 2.0  # times the cost of fixing, as fixed weights save up to half of each pass


class Graph(NamedTuple):
    """One forward pass, as two ONNX models that differ only in how they get their weights."""

    fed: bytes  # as inputs, with each call
    fixed: bytes  # as constants, when a session starts
    weights: Sequence[str]
    inputs: Sequence[str]  # those of `obs.N`, `state` and `action` that it reads


class Graphs(NamedTuple):
    """A network's graphs. They hold no weights, so one export serves every version."""

    act: Graph
    q: Graph | None  # where collectors run critics


def input_types(net_spec: NetworkSpec) -> list[tuple[tuple[int, ...], type]]:
    """Returns the shape and dtype in which a graph takes each leaf of the observation.

    Runtimes lack operators for the rarer dtypes, which the network would cast anyway.
    """
    return [
        (
            leaf.shape,
            np.uint8 if leaf.dtype == np.uint8 else np.int64 if "discrete" in leaf.kind else np.float32,
        )
        for leaf in net_spec.env.observation.leaves
    ]


def open_session(model: bytes, constants: Tensors | None = None) -> Any:
    """Returns an ONNX Runtime session with one thread. `constants` must outlive it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its wheels report to their makers
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_mem_pattern = False  # it would keep a plan for each batch size
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (constants or {}).values()]
    if constants:
        options.add_external_initializers(list(constants), values)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxForward:
    """The forward pass on ONNX Runtime. `fix` is as for `GraphSession`."""

    def __init__(self, net_spec: NetworkSpec, graphs: Graphs, *, fix: bool | None = None) -> None:
        self._types = [
            (f"obs.{n}", (-1, *shape), dtype) for n, (shape, dtype) in enumerate(input_types(net_spec))
        ]
        self._act = GraphSession(graphs.act, fix)
        self._q = graphs.q and GraphSession(graphs.q, fix)

    def load(self, acting: Tensors) -> None:
        self._act.load(acting)
        if self._q:
            self._q.load(acting)

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out, *new_state = self._act(self._inputs(obs, state=state))
        return out, new_state[0] if new_state else state

    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        assert self._q
        return self._q(self._inputs(obs, action=action))[0]

    def _inputs(self, obs: Sequence[np.ndarray], **others: np.ndarray) -> Tensors:
        inputs = {name: array.astype(np.float32, copy=False) for name, array in others.items()}
        for (name, shape, dtype), leaf in zip(self._types, obs, strict=True):
            inputs[name] = leaf.astype(dtype, copy=False).reshape(shape)
        return inputs


class GraphSession:
    """Runs one graph, with its weights either fed with each call or fixed as the session's constants.

    Feeding makes `load` free. Fixing takes a new session, and so milliseconds, but only then can ONNX Runtime
    lay weights out for its fast kernels. If `fix` is None, weights are fixed once they have lasted long
    enough to repay that. The last bit of a result then depends on timing.
    """

    def __init__(self, graph: Graph, fix: bool | None) -> None:
        self._graph, self._fix = graph, fix
        self._fixed: Any = None
        self._weights: Tensors = {}
        self._fed = open_session(graph.fed)
        self._fixing_s = 0.002  # until it has been measured
        self._used_s = self._last_used_s = 0.0  # in passes with these weights, and with those before

    def load(self, acting: Tensors) -> None:
        self._fixed = None
        self._weights = {WEIGHT + name: np.asarray(acting[name], order="C") for name in self._graph.weights}
        if self._used_s:
            self._last_used_s, self._used_s = self._used_s, 0.0

    def __call__(self, inputs: Tensors) -> list[np.ndarray]:
        inputs = {name: inputs[name] for name in self._graph.inputs}
        if not self._fixed and (self._worth_fixing() if self._fix is None else self._fix):
            started = time.thread_time()
            self._fixed = open_session(self._graph.fixed, self._weights)
            self._fixing_s = time.thread_time() - started
        started = time.thread_time()
        outputs: list[np.ndarray] = (
            self._fixed.run(None, inputs) if self._fixed else self._fed.run(None, inputs | self._weights)
        )
        self._used_s += time.thread_time() - started
        return outputs

    def _worth_fixing(self) -> bool:
        return max(self._used_s, self._last_used_s) > _FIX_AFTER * self._fixing_s
