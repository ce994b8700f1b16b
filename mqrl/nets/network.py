"""The network that acts, the actor-critic that is built on it, and its distribution over actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.actor import HALF_LOG_2PI
from mqrl.acting.network_spec import NetworkSpec
from mqrl.errors import BadInput
from mqrl.nets.encoders import Core, Encoder, UserEncoder, initialize
from mqrl.nets.inputs import Inputs
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors

# Far enough down for a probability of exactly 0, yet finite, so that 0 * log(0) and its gradient are 0.
ILLEGAL = -1e30


class Distribution(nn.Module):
    """The policy's distribution: a softmax for each discrete part of an action, a Gaussian for each float."""

    columns: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.logits, self.continuous_size = spec.logits, spec.continuous_size
        self._discrete_parts = len(spec.discrete_sizes)
        self.register_buffer("columns", torch.tensor(spec.discrete_columns), persistent=False)

    def scores(self, out: Tensor, mask: Tensor | None) -> Tensor:
        """Returns the logits [..., discrete parts, most options] in the head's output [..., outputs].

        Masked options and padding are `ILLEGAL`.
        """
        logits = out[..., : self.logits] if out.shape[-1] > self.logits else out
        if mask is not None:
            logits = logits.masked_fill(~mask, ILLEGAL)
        if self._discrete_parts == 1:
            return logits.unsqueeze(-2)
        return nn.functional.pad(logits, (0, 1), value=ILLEGAL)[..., self.columns]

    def forward(
        self, out: Tensor, log_std: Tensor, mask: Tensor | None, discrete: Tensor, continuous: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of each action, and the entropy at each step."""
        terms = []
        if self.logits:
            # Options go first: torch's CPU kernels vectorise along the last axis, and this one is short.
            log_probs = self.scores(out, mask).movedim((-1, -2), (0, 1)).contiguous().log_softmax(0)
            chosen = log_probs.gather(0, discrete.movedim(-1, 0).unsqueeze(0))
            terms.append((chosen.sum((0, 1)), -(log_probs.exp() * log_probs).sum((0, 1))))
        if self.continuous_size:
            noise = (continuous - out[..., self.logits :]) * (-log_std).exp()
            log_width = (log_std + HALF_LOG_2PI).sum()
            logp = -0.5 * noise.square().sum(-1) - log_width
            terms.append((logp, (log_width + 0.5 * self.continuous_size).expand_as(logp)))
        if len(terms) == 1:
            return terms[0]
        return terms[0][0] + terms[1][0], terms[0][1] + terms[1][1]


class ActingNetwork(nn.Module):
    """An encoder, perhaps a memory, and a head: what every algorithm's collectors run."""

    def __init__(self, net_spec: NetworkSpec) -> None:
        super().__init__()
        settings = net_spec.settings
        self.inputs = Inputs(net_spec)
        self.encoder = self.new_encoder()
        self.core = (
            Core(settings.memory, self.encoder.width, settings.memory_size) if net_spec.state_size else None
        )
        self.policy = nn.Linear(self.core.size if self.core else self.encoder.width, net_spec.outputs)
        self.distribution = Distribution(net_spec.env)
        initialize(self.policy, 0.01)

    def forward(self, obs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one step. Returns the head's output [B, outputs] and the next state [B, H]."""
        features, state = self._remember(self.features(obs), state)
        return self.policy(features), state

    def new_encoder(self) -> Encoder | UserEncoder:
        """Returns an encoder of the configured kind, with weights of its own."""
        net_spec, widths = self.inputs.net_spec, self.inputs.widths
        if net_spec.custom:
            return UserEncoder(net_spec, widths)
        return Encoder(net_spec, sum(widths.values()))

    def features(self, obs: Sequence[Tensor], encoder: nn.Module | None = None) -> Tensor:
        """Returns the heads' input [N, width], as its own encoder or another makes it of raw observations."""
        features: Tensor = (encoder or self.encoder)(*self.inputs(obs))
        return features

    def greedy(self, out: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Returns the deterministic action: its discrete part, if it has one, and its floats."""
        logits = self.distribution.logits
        return self.distribution.scores(out, mask).argmax(-1) if logits else None, out[:, logits:]

    def with_noise(self, out: Tensor, gumbel: Tensor, normal: Tensor) -> Tensor:
        """Returns an output whose `greedy` action is a sample, given noise for each option and each float."""
        raise NotImplementedError

    def arrays(self) -> Tensors:
        """Returns the weights by name. On a CPU they are views, so use them before the next update."""
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], *, acting_only: bool = False) -> None:
        """Copies weights in. With `acting_only`, those of the value and the critics may be absent."""
        for name, tensor in self.state_dict().items():
            if not (acting_only and name not in arrays and name.startswith(("value", "critic."))):
                load_tensor(tensor, name, arrays)

    def _remember(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Passes features through the memory, if there is one. Returns its output and its next state."""
        if self.core is None:
            return features, state
        state = self.core(features, state)
        return state[:, : self.core.size], state


class ActorCritic(ActingNetwork):
    """The actor-critic of the on-policy algorithms."""

    value_scale: Tensor

    def __init__(self, net_spec: NetworkSpec) -> None:
        super().__init__(net_spec)
        self.log_std = nn.Parameter(torch.full((net_spec.env.continuous_size,), net_spec.settings.log_std))
        self.value_encoder = None if net_spec.shares_trunk else self.new_encoder()
        self.value = nn.Linear(self.policy.in_features, 1)
        self.register_buffer("value_scale", torch.ones(()))
        initialize(self.value, 0.1)

    @torch.inference_mode()
    def estimate(self, obs: Sequence[np.ndarray], state: np.ndarray) -> float:
        """Returns the value of one observation [1, ...]."""
        features = self.features([as_tensor(leaf) for leaf in obs], self.value_encoder)
        return float(self.value_of(self._remember(features, as_tensor(state))[0]))

    def with_noise(self, out: Tensor, gumbel: Tensor, normal: Tensor) -> Tensor:
        return out + torch.cat([gumbel, self.log_std.exp() * normal], dim=1)

    def heads(self, flat: Tensor | None, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the policy's output [N, outputs] and the values [N], for a network with no memory."""
        features = self.encoder(flat, images)
        value = self.value_of(self.value_encoder(flat, images) if self.value_encoder else features)
        return self.policy(features), value

    def value_of(self, features: Tensor) -> Tensor:
        """Returns the value head's estimates, in units of reward."""
        value: Tensor = self.value(features).squeeze(-1) * self.value_scale
        return value

    @torch.no_grad()
    def absorb_shift(self, old_mean: Tensor) -> None:
        """Moves the first biases, so that the change from `old_mean` to the inputs' mean changes no output.

        Otherwise a policy that brakes when it is faster than the mean lowers the mean, and so brakes ever
        harder, whatever the rewards say. The first layer of a user's encoder is not known, and is left alone.
        """
        shift = (self.inputs.mean - old_mean) * self.inputs.scale
        for layer in self._first_layers():
            layer.bias.addmv_(layer.weight[:, : len(shift)], shift)

    def _first_layers(self) -> list[nn.Linear]:
        """Returns the layers that read the flat input."""
        encoders = [encoder for encoder in (self.encoder, self.value_encoder) if isinstance(encoder, Encoder)]
        stages = [(encoder.widen if encoder.cnns else encoder.mlp).children() for encoder in encoders]
        firsts = [next(stage, None) for stage in stages]
        if None in firsts:  # the encoder has no layer
            return [self.core.input] if self.core else [self.policy, self.value]
        return [layer for layer in firsts if isinstance(layer, nn.Linear)]


class TorchForward:
    """A network's forward pass as an actor calls it, on NumPy's arrays."""

    def __init__(self, network: Any) -> None:
        self._network = network.eval()

    def load(self, acting: Tensors) -> None:
        self._network.load_arrays(acting, acting_only=True)

    @torch.inference_mode()
    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out, new_state = self._network([as_tensor(leaf) for leaf in obs], as_tensor(state))
        return out.numpy(), new_state.numpy()

    @torch.inference_mode()
    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        values: np.ndarray = self._network.q([as_tensor(leaf) for leaf in obs], as_tensor(action)).numpy()
        return values


def load_tensor(tensor: Tensor, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Copies the array of that name into a tensor that takes no gradient, such as one of a `state_dict`."""
    if name not in arrays or arrays[name].shape != tensor.shape:
        found = list(arrays[name].shape) if name in arrays else "absent"
        raise BadInput(f"The weights fit another network: {name} is {found}, not {list(tensor.shape)}.")
    if tensor.is_cpu:  # a version is read in place, and torch warns of a read-only array
        tensor.numpy()[...] = arrays[name]
    else:
        tensor.copy_(as_tensor(arrays[name]))


def is_acting(name: str) -> bool:
    """Returns whether an on-policy collector needs the tensor of this name."""
    return not name.startswith("value")


def computable(dtype: np.dtype) -> np.dtype:
    """Returns a dtype to use in torch, which can compute little with wide unsigned integers."""
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype


def as_tensor(array: np.ndarray) -> Tensor:
    """Returns a tensor on the array's memory, or on a copy if it is read-only, of which torch would warn."""
    return torch.from_numpy(array.astype(computable(array.dtype), copy=not array.flags.writeable))
