"""Runs a network's dense layers in NumPy while it trains on one thread of a CPU, under torch's autograd.

Torch multiplies with Intel's library, which leaves half of a recent AMD core unused, and its tanh is several
times as slow as NumPy's. A whole MLP is one node of the graph, and passes through it in blocks of rows that
stay in the cache. There is no second derivative, so a run with a user's code keeps torch's layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.blas import warm_up_products
from mqrl.nets.encoders import Encoder
from mqrl.nets.network import ActorCritic

Layer = tuple[nn.Linear, str | None]  # with its activation: tanh, relu or none

BLOCK_ROWS = 512
# A single layer repays the call into Python with so many rows, or so many rows times weights.
LEAST_ROWS, LEAST_WORK = 1024, 4_000_000


def use_numpy(module: Any) -> None:
    """Wraps the passes through this module's built-in MLPs, and through its other dense layers."""
    warm_up_products()
    for child in module.children():
        use_numpy(child)
    if type(module) is nn.Linear:
        least_rows = min(LEAST_ROWS, 1 + LEAST_WORK // (1 + module.weight.numel()))
        module.forward = _either(module, module.forward, [(module, None)], least_rows)  # type: ignore[method-assign]
    elif isinstance(module, Encoder) and module.plain_activation:
        module.mlp.forward = _either(module, module.mlp.forward, _layers(module))  # type: ignore[method-assign]
    elif isinstance(module, ActorCritic) and _is_mlp(module.value_encoder) and module.core is None:
        module.heads = _with_heads(module)  # type: ignore[method-assign]


def _is_mlp(encoder: nn.Module | None) -> bool:
    return isinstance(encoder, Encoder) and bool(encoder.plain_activation) and not encoder.cnns


def _layers(encoder: Any) -> list[Layer]:
    return [(layer, encoder.plain_activation) for layer in list(encoder.mlp)[::2]]


def _with_heads(net: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    """Returns a `heads` in which each MLP and its head are one pass, so that no features are written out."""

    def tower(encoder: Encoder, head: nn.Linear) -> Callable[[Tensor], Tensor]:
        return _either(net, lambda x: head(encoder(x, [])), [*_layers(encoder), (head, None)])

    policy, value = tower(net.encoder, net.policy), tower(net.value_encoder, net.value)
    return lambda flat, _images: (policy(flat), value(flat).squeeze(-1) * net.value_scale)


def _either(
    module: nn.Module, in_torch: Callable[[Tensor], Tensor], layers: Sequence[Layer], least_rows: int = 1
) -> Callable[..., Tensor]:
    """Returns a pass through the layers that takes NumPy where it can, and otherwise `in_torch`."""
    if not layers or any(type(layer) is not nn.Linear or layer.bias is None for layer, _ in layers):
        return in_torch
    parameters = [tensor for layer, _ in layers for tensor in (layer.weight, layer.bias)]
    activations = [activation for _, activation in layers]

    def forward(x: Tensor) -> Tensor:
        suits = x.ndim == 2 and len(x) >= least_rows and x.dtype == torch.float32 and module.training
        if suits and torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu"):
            y: Tensor = _Layers.apply(x, activations, *parameters)
            return y
        return in_torch(x)

    return forward


class _Layers(torch.autograd.Function):
    """Dense layers, from each one's weight and bias in turn."""

    @staticmethod
    @np.errstate(all="ignore")  # the optimiser skips a step that is not finite
    def forward(ctx: Any, x: Tensor, activations: list[str | None], *parameters: Tensor) -> Tensor:
        first, *arrays = (tensor.detach().numpy() for tensor in (x, *parameters))
        weights, biases = arrays[::2], arrays[1::2]
        flow = [first, *(np.empty((len(x), len(weight)), np.float32) for weight in weights)]
        for rows in _blocks(len(x)):
            for n, (weight, bias, activation) in enumerate(zip(weights, biases, activations, strict=True)):
                y = np.matmul(flow[n][rows], weight.T, out=flow[n + 1][rows])
                y += bias
                if activation:
                    np.tanh(y, out=y) if activation == "tanh" else np.maximum(y, 0, out=y)
        out = torch.from_numpy(flow[-1])
        ctx.save_for_backward(
            x, *parameters, *([out] if activations[-1] else [])
        )  # to notice a change in place
        ctx.arrays = weights, flow, activations
        return out

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (weights, flow, activations), x = ctx.arrays, ctx.saved_tensors[0]
        of_out, of_x = grads[0].numpy(), np.empty(x.shape, np.float32) if ctx.needs_input_grad[0] else None
        totals: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for rows in _blocks(len(x)):
            grad = of_out[rows]
            ones = np.ones(len(grad), np.float32)  # a product sums columns faster than `sum` does
            for n, weight in reversed(list(enumerate(weights))):
                if activation := activations[n]:
                    grad = _before_activation(grad, flow[n + 1][rows], activation)
                own = grad.T @ flow[n][rows], ones @ grad
                totals[n] = (totals[n][0] + own[0], totals[n][1] + own[1]) if n in totals else own
                if n:
                    grad = grad.dot(weight)  # `@` has no fast path for an outer product
                elif of_x is not None:
                    np.dot(grad, weight, out=of_x[rows])
        found = [torch.from_numpy(array) for n in range(len(weights)) for array in totals[n]]
        return None if of_x is None else torch.from_numpy(of_x), None, *found


def _before_activation(grad: np.ndarray, y: np.ndarray, activation: str) -> np.ndarray:
    """Turns the gradient of an activation's outputs `y` into that of its inputs."""
    slope: np.ndarray
    if activation == "tanh":
        slope = y * y
        np.subtract(1, slope, out=slope)
    else:
        slope = np.sign(y)
    slope *= grad
    return slope


def _blocks(rows: int) -> list[slice]:
    """Divides rows into blocks of about one size."""
    size = -(-rows // max(round(rows / BLOCK_ROWS), 1))
    return [slice(first, first + size) for first in range(0, rows, size)]
