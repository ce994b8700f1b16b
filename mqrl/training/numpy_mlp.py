"""The forward and backward passes of MLPs with ReLU, written out in NumPy for a learner on a CPU.

A small network's gradient step spends as long in torch's dispatch and autograd as in its products. And torch
multiplies with Intel's library, which leaves half or more of a recent AMD core unused.
"""

import functools
from typing import NamedTuple

import numpy as np

from mqrl.acting.network_spec import NORM_EPSILON
from mqrl.wire.tensors import Tensors


class Layer(NamedTuple):
    """What the backward pass needs of a layer."""

    input: np.ndarray  # [N, width] or [copies, N, width]
    normalized: np.ndarray | None = None  # that input before its ReLU, if a layer norm made it
    scale: np.ndarray | None = None  # by which the norm multiplied [copies, N, 1]


class NumpyMlp:
    """Several MLPs of one shape, from `NAME.weight.N` [copies, inputs, outputs] and `NAME.bias.N`."""

    def __init__(self, arrays: Tensors, name: str, *, layer_norm: bool) -> None:
        self._weights = [array for key, array in arrays.items() if key.startswith(f"{name}.weight.")]
        self._biases = [arrays[f"{name}.bias.{n}"] for n in range(len(self._weights))]
        self._layer_norm = layer_norm

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, list[Layer]]:
        """Returns the outputs [copies, N, outputs] for inputs [N, inputs], and what a backward pass needs."""
        layers = [Layer(x)]
        for weight, bias in zip(self._weights, self._biases, strict=True):
            x = layers[-1].input @ weight
            x += bias
            if len(layers) < len(self._weights):
                layers.append(self._activated(x))
        return x, layers

    def weight_gradients(self, layers: list[Layer], grad: np.ndarray) -> Tensors:
        """Returns the gradients `weight.N` and `bias.N`, from that of the outputs."""
        found = {}
        for n in reversed(range(len(layers))):
            like = np.empty_like(self._weights[n])
            found[f"weight.{n}"] = np.matmul(layers[n].input.swapaxes(-1, -2), grad, out=like)
            found[f"bias.{n}"] = _filled((1, grad.shape[1]), 1.0) @ grad
            if n:
                grad = self._backward(n, layers[n], grad)
        return found

    def input_gradient(self, layers: list[Layer], grad: np.ndarray, last: int) -> np.ndarray:
        """Returns the gradient [N, last] of the inputs' last columns, summed over the copies."""
        for n in reversed(range(1, len(layers))):
            grad = self._backward(n, layers[n], grad)
        total: np.ndarray = (grad @ self._weights[0][:, -last:].swapaxes(1, 2)).sum(0)
        return total

    def _activated(self, x: np.ndarray) -> Layer:
        zeros = _filled(x.shape[-2:], 0.0)  # several times as fast as a scalar
        if not self._layer_norm:
            return Layer(np.maximum(x, zeros, out=x))
        x -= row_sum(x, 1 / x.shape[-1])
        scale = 1 / np.sqrt(_row_mean_of_product(x, x) + NORM_EPSILON)
        x *= scale
        return Layer(np.maximum(x, zeros), x, scale)

    def _backward(self, n: int, layer: Layer, grad: np.ndarray) -> np.ndarray:
        """Turns the gradient of layer n's outputs into that of the outputs of the layer before."""
        weight = self._weights[n].swapaxes(1, 2)
        grad = grad * weight if grad.shape[-1] == 1 else grad @ weight  # an outer product has no fast path
        grad *= layer.input > 0
        if layer.normalized is not None:
            grad -= row_sum(grad, 1 / grad.shape[-1])
            grad -= layer.normalized * _row_mean_of_product(grad, layer.normalized)
            grad *= layer.scale
        return grad


def row_sum(x: np.ndarray, factor: float = 1.0) -> np.ndarray:
    """Returns the sums [..., 1] along the last axis, times `factor`. NumPy's own are slow on short rows."""
    total: np.ndarray = x @ _filled((x.shape[-1], 1), factor)
    return total


def _row_mean_of_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    mean: np.ndarray = (a[..., None, :] @ b[..., None])[..., 0] / a.shape[-1]
    return mean


@functools.cache
def _filled(shape: tuple[int, ...], value: float) -> np.ndarray:
    return np.full(shape, value, np.float32)
