"""A whole policy as one ONNX graph: raw observations in, the environment's actions out.

Exports the graphs that collectors run without torch.
"""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from mqrl.acting.actions import LeafAction, leaf_actions
from mqrl.acting.forward import WEIGHT, Graph, Graphs, OnnxForward, input_types, open_session
from mqrl.acting.network_spec import NetworkSpec
from mqrl.errors import BadInput, MqrlError
from mqrl.nets.network import ActingNetwork, TorchForward
from mqrl.wire.spaces import MASK_KEY, Leaf

FORMAT = 1  # of the names and meanings of the inputs, outputs and metadata
OPSET = 18


@dataclass(frozen=True)
class Port:
    """An input or output of the graph. `shape` leaves out the batch, which comes first."""

    name: str
    dtype: str
    shape: tuple[int, ...]


def ports(net_spec: NetworkSpec) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs, in order."""

    def of_leaf(prefix: str, leaf: Leaf) -> Port:
        return Port(f"{prefix}.{leaf.name}" if leaf.path else prefix, leaf.dtype.name, leaf.shape)

    inputs = [of_leaf("obs", leaf) for leaf in net_spec.env.observation.leaves]
    outputs = [of_leaf("action", leaf) for leaf in net_spec.env.action.leaves]
    if net_spec.env.mask_in:
        inputs.append(Port(MASK_KEY, "bool", (net_spec.env.logits,)))
    if net_spec.state_size:
        inputs.append(Port("state", "float32", (net_spec.state_size,)))
        outputs.append(Port("next_state", "float32", (net_spec.state_size,)))
    names = [port.name for port in [*inputs, *outputs]]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadInput(f"Two parts of a space would both be named {twice[0]!r}. Rename one of their keys.")
    return inputs, outputs


def to_onnx(net_spec: NetworkSpec, network: ActingNetwork, about: Mapping[str, str]) -> bytes:
    """`about` becomes the model's metadata. The model has been run once it is returned."""
    inputs, outputs = ports(net_spec)
    try:
        with quietly():
            model = _convert(_Shipped(net_spec, network).eval(), inputs, outputs)
            for key, value in {"mqrl.format": str(FORMAT), **about}.items():
                model.metadata_props.add(key=key, value=value)
            data: bytes = model.SerializeToString()
            _try_out(data, inputs, outputs)
    except Exception as error:
        if not net_spec.custom:
            raise MqrlError(f"torch {torch.__version__} cannot export this network: {gist(error)}") from None
        raise BadInput(
            f"The encoder {net_spec.settings.encoder} cannot be exported: {gist(error)}\n"
            "Its forward must use only torch operations that ONNX has, and must not branch on a tensor's "
            "values, convert one to NumPy, or fix the batch size (write x.shape[0], not len(x)). "
            "mqrl.load runs it as it is."
        ) from None
    return data


class _Shipped(nn.Module):
    """What `Policy.act` does deterministically, for a batch."""

    def __init__(self, net_spec: NetworkSpec, network: ActingNetwork) -> None:
        super().__init__()
        self.network = network
        self.actions = nn.ModuleList(_ToEnv(action) for action in leaf_actions(net_spec.env, net_spec.bounds))
        self._leaves = len(net_spec.env.observation.leaves)
        self._masked, self._remembers = bool(net_spec.env.mask_in), bool(net_spec.state_size)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        out, state = self.network(inputs[: self._leaves], inputs[-1] if self._remembers else torch.empty(0))
        mask = inputs[self._leaves] if self._masked else None
        discrete, continuous = self.network.greedy(out, mask)
        actions = [to_env(discrete, continuous) for to_env in self.actions]
        return [*actions, state] if self._remembers else actions


class _ToEnv(nn.Module):
    """`to_env`, for one leaf."""

    offset: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, action: LeafAction) -> None:
        super().__init__()
        leaf = action.leaf
        self._columns, self._shape, self._is_box = action.columns, leaf.shape, leaf.kind == "box"
        self._dtype: torch.dtype = getattr(torch, leaf.dtype.name)
        # Some runtimes have no float64, so it is used only where float32 would not do.
        working = torch.float32 if leaf.dtype.kind == "f" and leaf.dtype.itemsize <= 4 else torch.float64
        self.register_buffer(
            "offset", torch.tensor(action.offset).to(working if self._is_box else torch.int64)
        )
        for name, values in (("scale", action.scale), ("low", leaf.low), ("high", leaf.high)):
            self.register_buffer(name, torch.tensor(np.array(values), dtype=working))

    def forward(self, discrete: Tensor, continuous: Tensor) -> Tensor:
        if self._is_box:
            values = self.offset + self.scale * continuous[:, self._columns].to(self.scale.dtype)
            values = values if self._dtype.is_floating_point else values.round()
            values = values.maximum(self.low).minimum(self.high)
        else:
            values = discrete[:, self._columns] + self.offset
        return values.to(self._dtype).reshape(-1, *self._shape)


def _convert(shipped: _Shipped, inputs: list[Port], outputs: list[Port]) -> Any:
    # Traced here, because the ONNX exporter's own fall-backs would settle for a fixed batch size.
    batch = torch.export.Dim("batch")
    program = torch.export.export(
        shipped,
        ([torch.from_numpy(zeros) for zeros in _zeros(inputs, 2).values()],),
        dynamic_shapes=([{0: batch}] * len(inputs),),
        strict=False,
    )
    converted = torch.onnx.export(
        program,
        input_names=[port.name for port in inputs],
        output_names=[port.name for port in outputs],
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    model = converted.model_proto
    graph = model.graph
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in [*graph.input, *graph.output, *graph.value_info]:
        for dimension in value.type.tensor_type.shape.dim:
            if symbol and dimension.dim_param == symbol:
                dimension.dim_param = "batch"
    for part in [graph, *graph.node]:
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return model


def _try_out(data: bytes, inputs: list[Port], outputs: list[Port]) -> None:
    session = open_session(data)
    for count in (1, 3):
        found = session.run([port.name for port in outputs], _zeros(inputs, count))
        if [array.shape for array in found] != [(count, *port.shape) for port in outputs]:
            raise ValueError(f"a batch of {count} gives outputs of shapes {[a.shape for a in found]}")


def _zeros(inputs: list[Port], count: int) -> dict[str, np.ndarray]:
    return {port.name: np.zeros((count, *port.shape), port.dtype) for port in inputs}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter talks about packages that we do not use, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def gist(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:400]}"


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
    for leaf, (shape, dtype) in zip(net_spec.env.observation.leaves, input_types(net_spec), strict=True):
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
