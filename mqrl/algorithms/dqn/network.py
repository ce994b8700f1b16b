"""The Q-network, with its dueling head, its distribution over returns and its noisy layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.dqn.actor import factor_noise
from mqrl.nets.encoders import Encoder
from mqrl.nets.network import ILLEGAL, ActingNetwork


class QNetwork(ActingNetwork):
    """Gives each action's Q, or with several `atoms`, a distribution over its return."""

    support: Tensor

    def __init__(self, net_spec: NetworkSpec) -> None:
        super().__init__(net_spec)
        settings = self._settings = net_spec.algo
        # The trainer sets it. Others ask only for the best action, which any evenly rising one gives.
        self.register_buffer("support", torch.linspace(-1, 1, settings.atoms), persistent=False)
        if settings.noisy:
            self.policy = NoisyLinear(self.policy)
            if isinstance(self.encoder, Encoder):
                layers: Any = self.encoder.mlp or next(iter(self.encoder.cnns), None)
                if layers:  # each ends in a dense layer and its activation
                    layers[-2] = NoisyLinear(layers[-2])
        self._noisy = [layer for layer in self.modules() if isinstance(layer, NoisyLinear)]

    def atoms(self, obs: Sequence[Tensor]) -> Tensor:
        """Returns [N, actions, atoms]: with one atom Q itself, and otherwise its distribution's logits."""
        return self._by_action(self.policy(self.features(obs)))

    def expected(self, atoms: Tensor) -> Tensor:
        return atoms[..., 0] if self._settings.atoms == 1 else atoms.softmax(-1) @ self.support

    def best(self, atoms: Tensor, mask: Tensor | None) -> Tensor:
        q = self.expected(atoms)
        return (q if mask is None else q.masked_fill(~mask, ILLEGAL)).argmax(-1)

    def greedy(self, out: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor]:
        return self.best(self._by_action(out), mask).unsqueeze(-1), out[:, :0]

    @torch.no_grad()
    def move_atoms(self, blend: Tensor, penalty: Tensor) -> None:
        """Keeps each distribution about as it is on a wider support, by what `returns.widened` gave."""
        atoms = self._settings.atoms
        for tensor in self.policy.parameters():
            rows = tensor.view(len(tensor) // atoms, atoms, -1)
            rows.copy_(blend @ rows)
        logits = self.policy.bias.view(-1, atoms)[: 1 if self._settings.dueling else None]
        logits -= penalty

    def draw_noise(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [factor_noise(rng, size) for layer in self._noisy for size in layer.weight.shape]

    def set_noise(self, noise: Sequence[Tensor]) -> None:
        """Takes what `draw_noise` gave, once it is on the device."""
        for n, layer in enumerate(self._noisy):
            layer.noise = noise[2 * n : 2 * n + 2]

    def _by_action(self, out: Tensor) -> Tensor:
        out = out.unflatten(-1, (-1, self._settings.atoms))
        if not self._settings.dueling:
            return out
        state, advantage = out.split([1, out.shape[1] - 1], dim=1)
        return advantage + (state - advantage.mean(1, keepdim=True))


class NoisyLinear(nn.Linear):
    """A layer with learned noise (Fortunato et al. 2018). It is a plain one until it is given `noise`."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features)
        self.load_state_dict(plain.state_dict())
        scale = 0.5 / math.sqrt(self.in_features)
        self.weight_noise = nn.Parameter(torch.full_like(self.weight, scale))
        self.bias_noise = nn.Parameter(torch.full_like(self.bias, scale))
        self.noise: Sequence[Tensor] = ()  # for its outputs, and for its inputs

    def forward(self, input: Tensor) -> Tensor:
        if not self.noise:
            return super().forward(input)
        outer, inner = self.noise
        weight = torch.addcmul(self.weight, self.weight_noise, torch.outer(outer, inner))
        return nn.functional.linear(input, weight, torch.addcmul(self.bias, self.bias_noise, outer))
