"""Exports a network to ONNX, and checks the result against torch.

`to_onnx` writes a whole policy for `mqrl export`: raw observations in, the environment's actions out.
`export_graphs` writes graphs without weights, which collectors run on each version without torch.
"""

import contextlib
import io
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.actions import LeafAction, leaf_actions
from mqrl.acting.forward import WEIGHT, Graph, Graphs, GraphSession, input_types, open_session
from mqrl.acting.network_spec import NetworkSpec
from mqrl.errors import BadInput, MqrlError
from mqrl.nets.network import ActingNetwork
from mqrl.wire.spaces import MASK_KEY, Leaf
from mqrl.wire.tensors import Tensors

FORMAT = 1  # of the names and meanings of a whole policy's inputs, outputs and metadata
OPSET = 18

_IR_VERSION = 10  # the newest that ONNX Runtime 1.20 reads
_NOISE = ("RandomUniformLike", "RandomNormalLike")  # the operators, after which their inputs are named
_CHECKED_BATCHES = (1, 3, 5)  # none is the size of the example, so a batch size that got fixed shows


@dataclass(frozen=True)
class Port:
    """An input or output of the graph. `shape` leaves out the batch, which comes first."""

    name: str
    dtype: str
    shape: tuple[int, ...]


def ports(net_spec: NetworkSpec) -> tuple[list[Port], list[Port]]:
    """Returns the inputs and the outputs of a whole policy's model, in order."""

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


def to_onnx(
    net_spec: NetworkSpec, network: ActingNetwork, about: Mapping[str, str], *, sample: bool = False
) -> bytes:
    """Returns the whole policy as a checked ONNX model, with `about` as its metadata.

    One that is to `sample` is checked with its noise as inputs, and only then made to draw that itself.
    """
    inputs, outputs = ports(net_spec)
    width = net_spec.env.logits + net_spec.env.continuous_size
    noise = [Port(kind, "float32", (width,)) for kind in _NOISE] if sample else []
    module, draw = _WholePolicy(net_spec, network, sample).eval(), _sampler(net_spec, [*inputs, *noise])
    try:
        with _quietly():
            model = _convert(_by_capture, module, draw(2), [port.name for port in outputs], weightless=False)
            for key, value in {"mqrl.format": str(FORMAT), **about}.items():
                model.metadata_props.add(key=key, value=value)
            data: bytes = model.SerializeToString()
            session = open_session(data)
            _check(lambda arrays: session.run(None, arrays), module, draw, 1e-2)  # actions may be float16
            if sample:
                data = _drawing_noise(model, width)
                open_session(data).run(None, _sampler(net_spec, inputs)(3))
    except Exception as error:
        if not (net_spec.custom or net_spec.own_network):
            raise MqrlError(f"torch {torch.__version__} cannot export this network: {gist(error)}") from None
        what = f"encoder {net_spec.settings.encoder}" if net_spec.custom else "network"
        raise BadInput(
            f"The {what} cannot be exported: {gist(error)}\n"
            "Its forward must use only torch operations that ONNX has, and must not branch on a tensor's "
            "values, convert one to NumPy, or fix the batch size (write x.shape[0], not len(x)). "
            "mqrl.load runs it as it is."
        ) from None
    return data


def export_graphs(net_spec: NetworkSpec, network: ActingNetwork) -> Graphs:
    """Returns the checked graphs for collectors. It overwrites the network's weights with random ones."""
    obs = [Port(f"obs.{n}", np.dtype(t).name, shape) for n, (shape, t) in enumerate(input_types(net_spec))]
    state = [Port("state", "float32", (net_spec.state_size,))] if net_spec.state_size else []
    action = Port("action", "float32", (net_spec.env.logits + net_spec.env.continuous_size,))

    def export(method: _Method, inputs: list[Port]) -> Graph:
        module, sample = (
            _ForwardPass(network, [port.name for port in inputs]).eval(),
            _sampler(net_spec, inputs),
        )
        _scramble(network)  # or tracing would take equal tensors, such as fresh biases, for one
        graph = _as_graph(_convert(method, module, sample(2), None, weightless=True))
        _scramble(network)  # so that a weight that was left in the graph shows
        for fix in (False, True):
            (session := GraphSession(graph, fix)).load(network.arrays())
            _check(session, module, sample, 1e-4)
        return graph

    def export_both(method: _Method) -> Graphs:
        act = export(method, [*obs, *state])
        return Graphs(act, export(method, [*obs, action]) if net_spec.runs_critics else None)

    with _quietly():
        # Tracing is ten times as fast, but it is deprecated, and blind to a branch on a tensor's values.
        if not (net_spec.custom or net_spec.own_network):
            with contextlib.suppress(Exception):
                return export_both(_by_tracing)
        return export_both(_by_capture)


def gist(error: BaseException) -> str:
    """Returns the type and the first line of an error's root cause."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:400]}"


# The modules that are exported. Each takes a list of tensors and returns one.


class _WholePolicy(nn.Module):
    """Does for a batch what `Policy.act` does. To `sample`, it also takes uniform and normal noise."""

    def __init__(self, net_spec: NetworkSpec, network: ActingNetwork, sample: bool) -> None:
        super().__init__()
        self.network, self._sample, self._logits = network, sample, net_spec.env.logits
        self.actions = nn.ModuleList(_ToEnv(action) for action in leaf_actions(net_spec.env, net_spec.bounds))
        self._leaves = len(net_spec.env.observation.leaves)
        self._masked, self._remembers = bool(net_spec.env.mask_in), bool(net_spec.state_size)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        state = inputs[self._leaves + self._masked] if self._remembers else torch.empty(0)
        out, state = self.network(inputs[: self._leaves], state)
        if self._sample:  # the best of the logits plus Gumbel noise is a draw from their softmax
            gumbel = -(-inputs[-2].clamp(1e-10, 1 - 1e-7).log()).log()
            out = self.network.with_noise(out, gumbel[:, : self._logits], inputs[-1][:, self._logits :])
        mask = inputs[self._leaves] if self._masked else None
        discrete, continuous = self.network.greedy(out, mask)
        actions = [to_env(discrete, continuous) for to_env in self.actions]
        return [*actions, state] if self._remembers else actions


class _ToEnv(nn.Module):
    """Does in torch what `to_env` does, for one leaf of the action."""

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


class _ForwardPass(nn.Module):
    """Runs the network's critics if an input is named `action`, and otherwise one step of its policy."""

    def __init__(self, network: Any, names: list[str]) -> None:
        super().__init__()
        self.network, self._names = network, names

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs = dict(zip(self._names, tensors, strict=True))
        obs = [tensor for name, tensor in inputs.items() if name.startswith("obs.")]
        if "action" in inputs:
            return [self.network.q(obs, inputs["action"])]
        out, state = self.network(obs, inputs.get("state", torch.empty(0)))
        return [out, state] if "state" in inputs else [out]


# The conversion.

_Method = Callable[[nn.Module, dict[str, Tensor], list[str] | None, bool], Any]


def _convert(
    method: _Method, module: nn.Module, example: Tensors, outputs: list[str] | None, *, weightless: bool
) -> Any:
    """Returns the module as an ONNX model for any batch size. A `weightless` one takes weights as inputs."""
    model = method(module, {name: torch.from_numpy(x) for name, x in example.items()}, outputs, weightless)
    model.ir_version, graph = min(model.ir_version, _IR_VERSION), model.graph
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in [*graph.input, *graph.output, *graph.value_info]:
        for dimension in value.type.tensor_type.shape.dim:
            if symbol and dimension.dim_param == symbol:
                dimension.dim_param = "batch"
    for part in [graph, *graph.node]:
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return model


def _by_tracing(
    module: nn.Module, inputs: dict[str, Tensor], outputs: list[str] | None, weightless: bool
) -> Any:
    """Converts by recording the operations of one call, with TorchScript."""
    import onnx  # here, so that a lack of it is reported like any other failure to export

    file: Any = io.BytesIO()
    torch.onnx.export(
        module,
        (list(inputs.values()),),
        file,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes={name: {0: "batch"} for name in inputs},
        opset_version=OPSET,
        dynamo=False,
        export_params=not weightless,
        do_constant_folding=False,
    )
    return onnx.load_from_string(file.getvalue())


def _by_capture(
    module: nn.Module, inputs: dict[str, Tensor], outputs: list[str] | None, weightless: bool
) -> Any:
    """Converts with `torch.export`, which refuses what a graph cannot express."""
    owners = dict(module.named_modules())  # a layer with two names is fed once, or it would not be put back
    state = module.state_dict() if weightless else {}
    weights = {name: tensor.clone() for name, tensor in state.items() if name.rpartition(".")[0] in owners}

    class WeightsAsInputs(nn.Module):
        def forward(self, tensors: list[Tensor]) -> Any:
            fed = dict(zip(weights, tensors[len(inputs) :], strict=True))
            return torch.func.functional_call(module, fed, (tensors[: len(inputs)],), tie_weights=False)

    # Captured here, because the ONNX exporter's own fall-backs would settle for a fixed batch size.
    program = torch.export.export(
        WeightsAsInputs() if weightless else module,
        ([*inputs.values(), *weights.values()],),
        dynamic_shapes=([{0: torch.export.Dim("batch")}] * len(inputs) + [None] * len(weights),),
        strict=False,
    )
    names = [*inputs, *weights]
    converted = torch.onnx.export(
        program, input_names=names, output_names=outputs, opset_version=OPSET, dynamo=True, verbose=False
    )
    assert converted is not None
    return converted.model_proto


def _drawing_noise(model: Any, width: int) -> bytes:
    """Returns the model with random operators in place of its last inputs, which are noise [batch, width]."""
    from onnx.helper import make_node

    graph = model.graph
    first = [
        make_node("Shape", [graph.input[0].name], ["noise.rows"], end=1),
        make_node("Constant", [], ["noise.width"], value_ints=[width]),
        make_node("Concat", ["noise.rows", "noise.width"], ["noise.shape"], axis=0),
        make_node("ConstantOfShape", ["noise.shape"], ["noise.zeros"]),
        *(make_node(kind, ["noise.zeros"], [kind]) for kind in _NOISE),
    ]
    for at, node in enumerate(first):
        graph.node.insert(at, node)
    del graph.input[-len(_NOISE) :]
    return bytes(model.SerializeToString())


def _as_graph(model: Any) -> Graph:
    """Returns a weightless model in both its forms, without the inputs that it never reads."""
    graph = model.graph
    read = _names_read(graph)
    for port in [port for port in graph.input if port.name not in read]:
        graph.input.remove(port)
    fed, weights = model.SerializeToString(), []
    for port in [port for port in graph.input if port.name.startswith(WEIGHT)]:
        kind = port.type.tensor_type
        dims = [dimension.dim_value for dimension in kind.shape.dim]
        constant = graph.initializer.add(name=port.name, data_type=kind.elem_type, dims=dims)
        constant.data_location = constant.EXTERNAL
        constant.external_data.add(key="location", value="version")  # given in memory, so never opened
        weights.append(port.name.removeprefix(WEIGHT))
        graph.input.remove(port)
    return Graph(fed, model.SerializeToString(), weights, [port.name for port in graph.input])


def _names_read(graph: Any) -> set[str]:
    names = {port.name for port in graph.output}
    for node in graph.node:
        names.update(node.input, *(_names_read(a.g) for a in node.attribute if a.HasField("g")))
    return names


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences torch's exporter, which warns of packages that mqrl does not use and prints whole graphs."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


# The check.


@torch.no_grad()
def _check(
    run: Callable[[Tensors], Sequence[np.ndarray]],
    module: nn.Module,
    sample: Callable[[int], Tensors],
    tolerance: float,
) -> None:
    """Raises ValueError unless `run` gives the module's outputs, to `tolerance` of the largest of each."""
    batches = []
    for count in _CHECKED_BATCHES:
        arrays = sample(count)
        found = run(arrays)
        expected = [tensor.numpy() for tensor in module([torch.from_numpy(x) for x in arrays.values()])]
        if (shapes := [x.shape for x in found]) != [(count, *x.shape[1:]) for x in expected]:
            raise ValueError(f"a batch of {count} gives outputs of shapes {shapes}")
        batches.append([np.stack(pair) for pair in zip(found, expected, strict=True)])
    for pairs in zip(*batches, strict=True):
        ours, theirs = np.concatenate(pairs, axis=1)
        if theirs.dtype.kind == "f":
            same = np.allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=1))
        else:  # a last bit can tip the choice between two options that score alike
            same = bool(np.mean(ours == theirs) > 0.5)
        if not same:
            raise ValueError("the graph and torch give different results")


def _sampler(net_spec: NetworkSpec, inputs: list[Port]) -> Callable[[int], Tensors]:
    """Returns a function that draws a batch: observations within their bounds, and all else in [0, 1]."""
    rng = np.random.default_rng(0)

    def draw(port: Port, leaf: Leaf | None, count: int) -> np.ndarray:
        low, high = np.where(leaf.bounded, [leaf.low, leaf.high], [[0], [1]]) if leaf else (0, 1)
        values = rng.uniform(low, high, (count, math.prod(port.shape))).reshape(count, *port.shape)
        is_float = np.dtype(leaf.dtype if leaf else port.dtype).kind == "f"
        return (values if is_float else values.round()).astype(port.dtype)

    pairs = list(itertools.zip_longest(inputs, net_spec.env.observation.leaves))
    return lambda count: {port.name: draw(port, leaf, count) for port, leaf in pairs}


@torch.no_grad()
def _scramble(network: nn.Module) -> None:
    """Adds noise to every weight. Vectors only rise, since one may be a variance."""
    for tensor in network.state_dict().values():
        if tensor.is_floating_point() and tensor.numel():
            spread = 0.3 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.1
            tensor += spread * (torch.rand_like(tensor) - 0.5 * (tensor.ndim > 1))
