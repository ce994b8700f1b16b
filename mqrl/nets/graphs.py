"""Exports the graphs that collectors run without torch."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.onnx_forward import WEIGHT, Graph, Graphs, OnnxForward, input_forms
from mqrl.nets.export import OPSET, quietly
from mqrl.nets.network import ActingNetwork, TorchForward

_IR_VERSION = 10  # the newest that ONNX Runtime 1.20 reads

_Inputs = dict[str, Tensor]


def export_graphs(net_spec: NetworkSpec, network: ActingNetwork) -> Graphs:
    """Spoils the network's weights. The graphs have given torch's results once they are returned."""
    with quietly():
        # Tracing is ten times as fast, but it is deprecated, and blind to a branch on a tensor's values.
        if not net_spec.custom:
            with contextlib.suppress(Exception):
                return _export(net_spec, network.eval(), _by_tracing)
        return _export(net_spec, network.eval(), _by_capture)


class _Pass(nn.Module):
    """The network's `q` if it is given an action, and otherwise one step."""

    def __init__(self, network: Any, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self._names, tensors, strict=True))
        obs = [tensor for name, tensor in inputs.items() if name.startswith("obs.")]
        if "action" in inputs:
            return (self.network.q(obs, inputs["action"]),)
        out, state = self.network(obs, inputs.get("state", torch.empty(0)))
        return (out, state) if "state" in inputs else (out,)


def _export(
    net_spec: NetworkSpec, network: ActingNetwork, convert: Callable[[_Pass, _Inputs], Any]
) -> Graphs:
    rng = np.random.default_rng(0)
    _scramble(network)  # or tracing would take equal tensors, such as fresh biases, for one
    obs, state, action = _samples(net_spec, 2, rng)

    def graph(**others: np.ndarray) -> Graph:
        arrays = {**{f"obs.{n}": leaf for n, leaf in enumerate(obs)}, **others}
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items() if array.size}
        return _both_forms(convert(_Pass(network, list(inputs)).eval(), inputs))

    graphs = Graphs(graph(state=state), graph(action=action) if net_spec.runs_critics else None)
    _scramble(network)
    _compare(net_spec, network, graphs, rng)
    return graphs


def _by_tracing(module: _Pass, inputs: _Inputs) -> Any:
    file: Any = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,
        input_names=list(inputs),
        dynamic_axes={name: {0: "batch"} for name in inputs},
        opset_version=OPSET,
        dynamo=False,
        export_params=False,
        do_constant_folding=False,
    )
    return onnx.load_from_string(file.getvalue())


def _by_capture(module: _Pass, inputs: _Inputs) -> Any:
    owners = dict(module.named_modules())  # a layer with two names is fed once, or it would not be put back
    weights = {
        name: tensor.clone()
        for name, tensor in module.state_dict().items()
        if name.rpartition(".")[0] in owners
    }

    class Fed(nn.Module):
        def forward(self, tensors: list[Tensor], values: list[Tensor]) -> Any:
            fed = dict(zip(weights, values, strict=True))
            return torch.func.functional_call(module, fed, tuple(tensors), tie_weights=False)

    program = torch.export.export(
        Fed(),
        (list(inputs.values()), list(weights.values())),
        dynamic_shapes=([{0: torch.export.Dim("batch")}] * len(inputs), [None] * len(weights)),
        strict=False,
    )
    converted = torch.onnx.export(
        program, input_names=[*inputs, *weights], opset_version=OPSET, dynamo=True, verbose=False
    )
    assert converted is not None
    return converted.model_proto


def _both_forms(model: Any) -> Graph:
    model.ir_version = min(model.ir_version, _IR_VERSION)
    graph = model.graph
    for part in [graph, *graph.node]:
        del part.metadata_props[:]  # stack traces, with this machine's paths
    read = _names_read(graph)
    for port in [port for port in graph.input if port.name not in read]:
        graph.input.remove(port)
    fed = model.SerializeToString()
    for port in [port for port in graph.input if port.name.startswith(WEIGHT)]:
        kind = port.type.tensor_type
        constant = graph.initializer.add(
            name=port.name,
            data_type=kind.elem_type,
            dims=[dimension.dim_value for dimension in kind.shape.dim],
            data_location=onnx.TensorProto.EXTERNAL,
        )
        constant.external_data.add(key="location", value="version")  # given in memory, so never opened
        graph.input.remove(port)
    weights = [c.name.removeprefix(WEIGHT) for c in graph.initializer if c.data_location == c.EXTERNAL]
    return Graph(fed, model.SerializeToString(), weights, [port.name for port in graph.input])


def _names_read(graph: Any) -> set[str]:
    names = {port.name for port in graph.output}
    for node in graph.node:
        names.update(node.input, *(_names_read(a.g) for a in node.attribute if a.HasField("g")))
    return names


def _compare(net_spec: NetworkSpec, network: ActingNetwork, graphs: Graphs, rng: np.random.Generator) -> None:
    torch_forward = TorchForward(network)
    for count, fix in ((1, False), (3, False), (5, True)):
        forward = OnnxForward(net_spec, graphs, fix=fix)
        forward.load(network.arrays())
        obs, state, action = _samples(net_spec, count, rng)
        pairs = list(zip(forward(obs, state), torch_forward(obs, state), strict=True))
        if graphs.q:
            pairs.append((forward.q(obs, action), torch_forward.q(obs, action)))
        for found, expected in pairs:
            tolerance = 1e-4 * np.abs(expected).max(initial=1)
            if found.shape != expected.shape or not np.allclose(found, expected, rtol=0, atol=tolerance):
                raise ValueError(f"on a batch of {count}, the graph and torch give different results")


def _samples(
    net_spec: NetworkSpec, count: int, rng: np.random.Generator
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Observations, states and whole actions."""
    obs: list[np.ndarray] = []
    for leaf, (shape, dtype) in zip(net_spec.env.observation.leaves, input_forms(net_spec), strict=True):
        low, high = np.where(leaf.bounded, [leaf.low, leaf.high], [[0], [1]])
        values = rng.uniform(low, high, (count, leaf.size))
        obs.append(
            (values if leaf.dtype.kind == "f" else values.round()).astype(dtype).reshape(count, *shape)
        )
    widths = (net_spec.state_size, net_spec.env.logits + net_spec.env.continuous_size)
    state, action = (rng.random((count, width), np.float32) for width in widths)
    return obs, state, action


@torch.no_grad()
def _scramble(network: nn.Module) -> None:
    """Vectors only rise, since one may be a variance."""
    for tensor in network.state_dict().values():
        if tensor.is_floating_point() and tensor.numel():
            spread = 0.3 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.1
            tensor += spread * (torch.rand_like(tensor) - 0.5 * (tensor.ndim > 1))
