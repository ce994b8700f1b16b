"""A whole policy as one ONNX graph: raw observations in, the environment's actions out."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.actions import LeafAction, leaf_actions
from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.onnx_forward import open_session
from mqrl.errors import BadInput, MqrlError
from mqrl.nets.network import ActingNetwork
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
