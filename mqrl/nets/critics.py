"""A policy whose floats are bounded, and critics that value its whole actions."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.network_spec import NORM_EPSILON, NetworkSpec
from mqrl.config.sections import NetworkSettings
from mqrl.nets.network import ActingNetwork


class BoundedPolicy(ActingNetwork):
    """A policy whose floats lie in [-1, 1]. Subclass it to give an off-policy algorithm its own heads.

    `width` is that of its `features`, and `action_size` that of an `action_vector`.
    """

    options: Tensor

    def __init__(self, net_spec: NetworkSpec) -> None:
        super().__init__(net_spec)
        self._logits, self._continuous_size = net_spec.env.logits, net_spec.env.continuous_size
        # Where the options are among the padded scores. Picking them by a mask would wait for the device.
        options = np.flatnonzero(net_spec.env.discrete_columns < self._logits)
        self.register_buffer("options", torch.from_numpy(options), persistent=False)
        self.width, self.action_size = self.encoder.width, self._logits + self._continuous_size
        self.settings = net_spec.algo
        self.add_heads()

    def add_heads(self) -> None:
        """Adds a subclass's own modules. Those under the name `critic` stay with the learner."""

    def greedy(self, out: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Returns the best option of each discrete part, if there is one, and the tanh of each float."""
        discrete = self.distribution.scores(out, mask).argmax(-1) if self._logits else None
        return discrete, out[:, self._logits : self._logits + self._continuous_size].tanh()

    def action_vector(self, discrete: Tensor | None, continuous: Tensor) -> Tensor:
        """Returns actions as critics take them [N, action_size]: one-hot options, and then the floats."""
        if not self._logits or discrete is None:
            return continuous
        one_hot = continuous.new_zeros(len(continuous), self._logits).scatter_(
            1, self.distribution.columns[:, 0] + discrete, 1.0
        )
        return torch.cat([one_hot, continuous], dim=1)

    def relaxed_action(self, out: Tensor, mask: Tensor | None, gumbel: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns a sampled `action_vector` through which gradients reach the policy.

        Its options are one-hot, with the gradient of a Gumbel-softmax (Jang et al. 2017).
        """
        continuous = out[:, self._logits :].tanh()
        if not self._logits:
            return continuous
        scores = self.distribution.scores(out, mask)
        soft = (scores + gumbel(scores)).softmax(-1)
        hard = self.action_vector(soft.argmax(-1), continuous[:, :0])
        soft = soft.flatten(1).index_select(1, self.options)
        return torch.cat([hard + soft - soft.detach(), continuous], dim=1)


class CriticNetwork(BoundedPolicy):
    """A policy, and critics that see the observation and its action."""

    def critic_outputs(self) -> int:
        """Returns 1 for critics that give a value, or else the atoms of its distribution."""
        return 1

    def add_heads(self) -> None:
        net_spec = self.inputs.net_spec
        encoder = None if net_spec.is_mlp else self.new_encoder()
        width = (encoder.width if encoder else sum(self.inputs.widths.values())) + self.action_size
        widths = [width, *net_spec.settings.hidden, self.critic_outputs()]
        self.critic = Critics(encoder, widths, self.settings.critics, net_spec.settings)

    def q(self, obs: Sequence[Tensor], action: Tensor) -> Tensor:
        """Returns the lowest critic's value [N] of an `action_vector`."""
        values: Tensor = self.critic(self.critic.features(*self.inputs(obs)), action)
        return values.amin(0)


class Critics(nn.Module):
    """Several MLPs of one shape, run as one batched product a layer. They share the encoder, if any.

    With a last width above 1, each gives a distribution over the returns in `support`.
    """

    support: Tensor

    def __init__(
        self, encoder: nn.Module | None, widths: list[int], count: int, settings: NetworkSettings
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in pairwise(widths):
            limit = 1 / math.sqrt(inputs)
            self.weights.append(torch.empty(count, inputs, outputs).uniform_(-limit, limit))
            self.biases.append(torch.empty(count, 1, outputs).uniform_(-limit, limit))
        self._count, self._activate = count, torch.tanh if settings.activation == "tanh" else torch.relu
        self._layer_norm, self.atoms = settings.layer_norm, widths[-1]
        if self.atoms > 1:
            self.register_buffer("support", torch.linspace(-1, 1, self.atoms))

    @property
    def head(self) -> list[Tensor]:
        """The last layer's tensors, to which its outputs are proportional."""
        return [self.weights[-1], self.biases[-1]]

    def features(self, flat: Tensor | None, images: list[Tensor]) -> Tensor:
        """Returns what the critics' encoder makes of the inputs, or the flat input if they have none."""
        features: Tensor | None = self.encoder(flat, images) if self.encoder else flat
        assert features is not None
        return features

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Returns each critic's values [critics, N]."""
        out = self.outputs(features, action)
        return out.squeeze(-1) if self.atoms == 1 else out.softmax(-1) @ self.support

    def outputs(self, features: Tensor, action: Tensor) -> Tensor:
        """Returns [critics, N, atoms]: with one atom the value, and otherwise its distribution's logits."""
        x = torch.cat([features, action], dim=1).expand(self._count, -1, -1)
        # ParameterList's own iteration is slow enough to show at these sizes.
        layers: Any = zip(self.weights._parameters.values(), self.biases._parameters.values(), strict=True)
        for n, (weight, bias) in enumerate(layers):
            if n and self._layer_norm:
                x = nn.functional.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)
            x = torch.baddbmm(bias, self._activate(x) if n else x, weight)
        return x
