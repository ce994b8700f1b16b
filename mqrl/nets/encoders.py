"""Encoders, which turn a network's inputs into one vector of features, and the recurrent core after them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.network_spec import NORM_EPSILON, Image, NetworkSpec
from mqrl.config.imports import load_object
from mqrl.config.sections import NetworkSettings
from mqrl.config.settings import encoder_settings
from mqrl.errors import BadInput
from mqrl.nets.inputs import join

_WIDENED = 128  # features that the flat input becomes, where it stands beside images


class Encoder(nn.Module):
    """The built-in encoder: a CNN for each image, and an MLP over their features and the flat input.

    If one image is all there is, the MLP is left out.
    """

    def __init__(self, net_spec: NetworkSpec, flat_width: int) -> None:
        super().__init__()
        cnns = [_CNNS[image.encoder](image, net_spec.settings) for image in net_spec.images]
        self.cnns = nn.ModuleList(cnn for cnn, _ in cnns)
        widens = bool(cnns and flat_width)
        self.width = (_WIDENED if widens else flat_width) + sum(width for _, width in cnns)
        self.mlp = nn.Sequential()
        for width in net_spec.settings.hidden if flat_width or len(cnns) > 1 else ():
            activation: nn.Module = _Tanh() if net_spec.settings.activation == "tanh" else nn.ReLU()
            if net_spec.settings.layer_norm:  # with no gain or bias, so that weights keep their names
                norm = nn.LayerNorm(width, NORM_EPSILON, elementwise_affine=False)
                activation = nn.Sequential(norm, activation)
            self.mlp.extend([nn.Linear(self.width, width), activation])
            self.width = width
        # The activation, if nothing else stands between the MLP's dense layers.
        self.plain_activation = None if net_spec.settings.layer_norm else net_spec.settings.activation
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                initialize(layer, math.sqrt(2))
        for block in self.modules():
            if isinstance(block, _Residual):
                initialize(block.second, 0.1)  # or each block would double the variance
        self.widen = _widening(flat_width) if widens else nn.Identity()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, flat: Tensor | None, images: list[Tensor]) -> Tensor:
        parts = [cnn(image) for cnn, image in zip(self.cnns, images, strict=True)]
        features: Tensor = self.mlp(join(parts if flat is None else [*parts, self.widen(flat)]))
        return features


class UserEncoder(nn.Module):
    """Wraps a user's encoder, which takes its inputs as a dict by name."""

    def __init__(self, net_spec: NetworkSpec, flat_widths: dict[int, int]) -> None:
        super().__init__()
        names = [leaf.name or "obs" for leaf in net_spec.env.observation.leaves]
        self._flat = {names[n]: width for n, width in flat_widths.items()}
        self._images = {names[image.index]: image.shape for image in net_spec.images}
        shapes = {**{name: (width,) for name, width in self._flat.items()}, **self._images}
        path, import_dirs = net_spec.settings.encoder, net_spec.import_dirs
        settings = encoder_settings(path, import_dirs).model_validate(net_spec.settings.options)
        self.module = load_object(path, import_dirs)(shapes, settings)
        if not isinstance(self.module, nn.Module):
            raise BadInput(f"The encoder {path} must be a torch.nn.Module.")
        with torch.no_grad():
            features = self.module.eval()({name: torch.zeros(2, *shape) for name, shape in shapes.items()})
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            raise BadInput(f"The encoder {path} must return one tensor of shape [samples, features].")
        self.module.train()
        self.width = features.shape[1]

    def forward(self, flat: Tensor | None, images: list[Tensor]) -> Tensor:
        parts = [] if flat is None else flat.split(list(self._flat.values()), dim=1)
        features: Tensor = self.module(
            dict(zip([*self._flat, *self._images], [*parts, *images], strict=True))
        )
        return features


def initialize(layer: nn.Linear | nn.Conv2d, gain: float) -> None:
    """Gives a layer orthogonal weights of that gain, and a bias of zero."""
    # A QR of a large layer takes a second, and random rows of that length are nearly orthogonal anyway.
    if layer.weight.numel() > 1 << 18:
        nn.init.normal_(layer.weight, std=gain / math.sqrt(max(layer.weight[0].numel(), len(layer.weight))))
    else:
        nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def _widening(width: int) -> nn.Module:
    """Returns a layer that widens the flat input, which hundreds of image features would otherwise drown."""
    layer = nn.Linear(width, _WIDENED)
    initialize(layer, math.sqrt(2 * max(_WIDENED / width, 1)))
    return nn.Sequential(layer, nn.ReLU())


def _nature(image: Image, settings: NetworkSettings) -> tuple[nn.Module, int]:
    """Builds the CNN of Mnih et al. 2015, "Human-level control through deep reinforcement learning"."""
    layers: list[nn.Module] = []
    for before, after, kernel, stride in ((image.shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
        layers += [nn.Conv2d(before, after, kernel, stride), nn.ReLU(inplace=True)]
    return _with_dense_layer(layers, image, 512)


def _small(image: Image, settings: NetworkSettings) -> tuple[nn.Module, int]:
    """Builds the CNN of Mnih et al. 2013, "Playing Atari with deep reinforcement learning"."""
    layers: list[nn.Module] = []
    for before, after, kernel, stride in ((image.shape[0], 16, 8, 4), (16, 32, 4, 2)):
        layers += [nn.Conv2d(before, after, kernel, stride), nn.ReLU(inplace=True)]
    return _with_dense_layer(layers, image, 256)


def _resnet(image: Image, settings: NetworkSettings) -> tuple[nn.Module, int]:
    """Builds the deep network of Espeholt et al. 2018, "IMPALA"."""
    layers: list[nn.Module] = []
    for before, after in ((image.shape[0], 16), (16, 32), (32, 32)):
        layers += [
            nn.Conv2d(before, after, 3, padding=1),
            nn.MaxPool2d(3, 2, 1),
            _Residual(after),
            _Residual(after),
        ]
    return _with_dense_layer([*layers, nn.ReLU()], image, 256)


def _board(image: Image, settings: NetworkSettings) -> tuple[nn.Module, int]:
    """Builds the CNN of Young and Tian 2019, "MinAtar". Small boards are padded, to keep their edges."""
    conv = nn.Conv2d(image.shape[0], 16, 3, padding=int(min(image.shape[1:]) < 8))
    return _with_dense_layer([conv, nn.ReLU(inplace=True)], image, 128)


def _tower(image: Image, settings: NetworkSettings) -> tuple[nn.Module, int]:
    """Builds residual blocks at the board's full size, as in Silver et al. 2017, "AlphaGo Zero"."""
    width = settings.filters
    layers = [
        nn.Conv2d(image.shape[0], width, 3, padding=1),
        *(_Residual(width) for _ in range(settings.blocks)),
    ]
    squeeze = [nn.ReLU(), nn.Conv2d(width, max(width // 4, 1), 1), nn.ReLU(inplace=True)]
    return _with_dense_layer([*layers, *squeeze], image, 4 * width)


def _with_dense_layer(layers: list[nn.Module], image: Image, width: int) -> tuple[nn.Module, int]:
    """Ends the layers with a dense one. Returns the CNN and the width of its features."""
    cnn = nn.Sequential(*layers, _FlattenPixels())
    with torch.no_grad():
        size = cnn(torch.zeros(1, *image.shape)).shape[1]
    return cnn.extend([nn.Linear(size, width), nn.ReLU(inplace=True)]), width


class _Tanh(nn.Module):
    """A tanh that trains on a CPU with NumPy's, which is several times as fast. It overwrites its input."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and self.training and x.dtype == torch.float32 and not torch.compiler.is_compiling():
            y: Tensor = _NumpyTanh.apply(x)
            return y
        return x.tanh()


class _NumpyTanh(torch.autograd.Function):
    """NumPy's tanh in place, with torch's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        values = x.detach().numpy()
        np.tanh(values, out=values)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(grads[0], ctx.saved_tensors[0])


class _FlattenPixels(nn.Module):
    """Flattens images in channels-last order, which needs no copy."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class _Residual(nn.Module):
    """A residual block of two convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(x.relu()).relu())
        return x + change


_CNNS = {"nature": _nature, "small": _small, "resnet": _resnet, "board": _board, "tower": _tower}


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
        nn.init.ones_(self.hidden.bias[size : 2 * size])  # the forget gate, so that it starts out remembering

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Returns the next state [N, H], of which the first `size` columns are the output."""
        return self._advance(self.input(x), state)

    def unroll(self, x: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        """Returns the state [T, B, H] after each step of `x` [T, B, inputs], starting from `state` [B, H].

        The memory is cleared after each step at which `keep` [T, B] is false.
        """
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
