"""A network as ONNX graphs that hold no weights, and their forward pass on ONNX Runtime."""

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.network_spec import NetworkSpec
from mqrl.wire.tensors import Tensors

WEIGHT = "network."  # starts the name that a version's tensor has in a graph

_FIX_AFTER = 2.0  # times the cost of fixing, as fixed weights save up to half of each pass


class Graph(NamedTuple):
    """One pass, as two ONNX models that differ only in how they get their weights."""

    fed: bytes  # as inputs, with each call
    fixed: bytes  # as constants, when a session starts
    weights: Sequence[str]
    inputs: Sequence[str]  # those of `obs.N`, `state` and `action` that it reads


class Graphs(NamedTuple):
    act: Graph
    q: Graph | None  # where collectors run critics


def input_forms(net_spec: NetworkSpec) -> list[tuple[tuple[int, ...], type]]:
    """Each leaf's shape and dtype. Runtimes lack operators for rarer dtypes, which the network would cast."""
    return [
        (
            leaf.shape,
            np.uint8 if leaf.dtype == np.uint8 else np.int64 if "discrete" in leaf.kind else np.float32,
        )
        for leaf in net_spec.env.observation.leaves
    ]


def open_session(model: bytes, constants: Tensors | None = None) -> Any:
    """With one thread. `constants` must outlive it."""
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
    """`fix` says whether to fix the weights. With None that depends on timing, and so does a last bit."""

    def __init__(self, net_spec: NetworkSpec, graphs: Graphs, *, fix: bool | None = None) -> None:
        self._forms = [
            (f"obs.{n}", (-1, *shape), dtype) for n, (shape, dtype) in enumerate(input_forms(net_spec))
        ]
        self._act = _Pass(graphs.act, fix)
        self._q = graphs.q and _Pass(graphs.q, fix)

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
        for (name, shape, dtype), leaf in zip(self._forms, obs, strict=True):
            inputs[name] = leaf.astype(dtype, copy=False).reshape(shape)
        return inputs


class _Pass:
    """Weights are fed while they change often, and fixed once they have lasted long enough to repay it.

    Feeding makes `load` free. Fixing takes a new session, and so milliseconds, but only then can ONNX Runtime
    lay weights out for its fast kernels.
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
