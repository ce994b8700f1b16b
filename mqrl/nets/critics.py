"""The networks of the algorithms that learn from a replay."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.dqn.actor import factor_noise
from mqrl.config.algo import CriticSettings, DqnSettings, SacSettings
from mqrl.nets.encoders import Encoder
from mqrl.nets.network import ILLEGAL, ActingNetwork, make_encoder


class QNetwork(ActingNetwork):
    """Its head gives `atoms` numbers for the state, if dueling, and then for each action."""

    support: Tensor

    def __init__(self, net_spec: NetworkSpec, settings: DqnSettings, import_dirs: Sequence[str] = ()) -> None:
        super().__init__(net_spec, import_dirs)
        self._settings = settings
        # Its trainer sets it. Any rising, even one has the same best action, which is all that others ask.
        self.register_buffer("support", torch.linspace(-1, 1, settings.atoms), persistent=False)
        if settings.noisy:
            self.policy = NoisyLinear(self.policy)
            if isinstance(self.encoder, Encoder):
                layers: Any = self.encoder.mlp or next(iter(self.encoder.cnns), None)
                if layers:  # each ends in a dense layer and its activation
                    layers[-2] = NoisyLinear(layers[-2])
        self._noisy = [layer for layer in self.modules() if isinstance(layer, NoisyLinear)]

    def atoms(self, obs: Sequence[Tensor]) -> Tensor:
        """[N, actions, atoms]: with one atom Q itself, and otherwise the logits of its distribution."""
        return self._by_action(self.policy(self.encoder(*self.inputs(obs))))

    def expected(self, atoms: Tensor) -> Tensor:
        return atoms[..., 0] if self._settings.atoms == 1 else atoms.softmax(-1) @ self.support

    def best(self, atoms: Tensor, mask: Tensor | None) -> Tensor:
        q = self.expected(atoms)
        return (q if mask is None else q.masked_fill(~mask, ILLEGAL)).argmax(-1)

    def greedy(self, out: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor]:
        return self.best(self._by_action(out), mask).unsqueeze(-1), out[:, :0]

    @torch.no_grad()
    def move_atoms(self, places: np.ndarray) -> None:
        """Keeps each distribution about as it is, on a wider support whose atoms lie at the old `places`."""
        atoms = self._settings.atoms
        inside = places.clip(0, atoms - 1)
        blend = self.support.new_tensor((1 - np.abs(inside[:, None] - np.arange(atoms))).clip(0))
        for tensor in self.policy.parameters():
            rows = tensor.view(len(tensor) // atoms, atoms, -1)
            rows.copy_(blend @ rows)
        outside = np.rint(np.abs(places - inside) / (places[1] - places[0]))
        logits = self.policy.bias.view(-1, atoms)[: 1 if self._settings.dueling else None]
        logits -= self.support.new_tensor(np.minimum(4 * outside, 12))  # unlikely, but still within reach

    def draw_noise(self, rng: np.random.Generator) -> list[np.ndarray]:
        return [factor_noise(rng, size) for layer in self._noisy for size in layer.weight.shape]

    def set_noise(self, noise: Sequence[Tensor]) -> None:
        """What `draw_noise` gave, on the device."""
        for n, layer in enumerate(self._noisy):
            layer.noise = noise[2 * n : 2 * n + 2]

    def _by_action(self, out: Tensor) -> Tensor:
        out = out.unflatten(-1, (-1, self._settings.atoms))
        if not self._settings.dueling:
            return out
        state, advantage = out.split([1, out.shape[1] - 1], dim=1)
        return advantage + (state - advantage.mean(1, keepdim=True))


class BoundedPolicy(ActingNetwork):
    """Its floats lie in [-1, 1]. Critics see a whole action of it: one-hot choices, then floats."""

    options: Tensor

    def __init__(self, net_spec: NetworkSpec, import_dirs: Sequence[str] = ()) -> None:
        super().__init__(net_spec, import_dirs)
        self._logits, self._continuous_size = net_spec.env.logits, net_spec.env.continuous_size
        # Where the options are among the padded scores. Picking them by a mask would wait for the device.
        options = np.flatnonzero(net_spec.env.discrete_columns < self._logits)
        self.register_buffer("options", torch.from_numpy(options), persistent=False)

    def greedy(self, out: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor]:
        discrete = self.distribution.scores(out, mask).argmax(-1) if self._logits else None
        return discrete, out[:, self._logits : self._logits + self._continuous_size].tanh()

    def action_vector(self, discrete: Tensor | None, continuous: Tensor) -> Tensor:
        if not self._logits or discrete is None:
            return continuous
        one_hot = continuous.new_zeros(len(continuous), self._logits).scatter_(
            1, self.distribution.columns[:, 0] + discrete, 1.0
        )
        return torch.cat([one_hot, continuous], dim=1)

    def relaxed_action(self, out: Tensor, mask: Tensor | None, gumbel: Callable[[Tensor], Tensor]) -> Tensor:
        """Choices are one-hot, with the gradient of a Gumbel-softmax (Jang et al. 2017)."""
        continuous = out[:, self._logits :].tanh()
        if not self._logits:
            return continuous
        scores = self.distribution.scores(out, mask)
        soft = (scores + gumbel(scores)).softmax(-1)
        hard = self.action_vector(soft.argmax(-1), continuous[:, :0])
        soft = soft.flatten(1).index_select(1, self.options)
        return torch.cat([hard + soft - soft.detach(), continuous], dim=1)


class CriticNetwork(BoundedPolicy):
    """An actor, and critics that see the observation and its action."""

    def __init__(
        self, net_spec: NetworkSpec, settings: CriticSettings, import_dirs: Sequence[str] = ()
    ) -> None:
        super().__init__(net_spec, import_dirs)
        encoder = None if net_spec.is_mlp else make_encoder(net_spec, self.inputs, import_dirs)
        width = (
            (encoder.width if encoder else sum(self.inputs.widths.values()))
            + self._logits
            + self._continuous_size
        )
        self.critic = Critics(
            encoder, [width, *net_spec.settings.hidden, 1], settings.critics, net_spec.settings.activation
        )
        if isinstance(settings, SacSettings):
            self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)))

    def q(self, obs: Sequence[Tensor], action: Tensor) -> Tensor:
        values: Tensor = self.critic(self.critic.features(*self.inputs(obs)), action)
        return values.amin(0)


class Critics(nn.Module):
    """Several MLPs of one shape, run as one batched product a layer. They share the encoder, if any."""

    def __init__(self, encoder: nn.Module | None, widths: list[int], count: int, activation: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise(widths):
            limit = 1 / math.sqrt(inputs)
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-limit, limit))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-limit, limit))
        self._count, self._activate = count, torch.tanh if activation == "tanh" else torch.relu

    @property
    def head(self) -> list[Tensor]:
        """The tensors to which the values are proportional."""
        return [self.weights[-1], self.biases[-1]]

    def features(self, flat: Tensor | None, images: list[Tensor]) -> Tensor:
        features: Tensor = self.encoder(flat, images) if self.encoder else flat  # type: ignore[assignment]
        return features

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[critics, N]"""
        x = torch.cat([features, action], dim=1).expand(self._count, -1, -1)
        # ParameterList's own iteration is slow enough to show at these sizes.
        layers = zip(self.weights._parameters.values(), self.biases._parameters.values(), strict=True)
        for n, (weight, bias) in enumerate(layers):
            x = torch.baddbmm(bias, self._activate(x) if n else x, weight)  # type: ignore[arg-type]
        return x.squeeze(-1)


class NoisyLinear(nn.Linear):
    """Fortunato et al. 2018. It is a plain layer until it is given noise."""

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
