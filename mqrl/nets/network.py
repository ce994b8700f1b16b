"""The network that acts, and the actor-critic that is built on it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.plan import Plan
from mqrl.errors import BadInput
from mqrl.nets.cores import Core
from mqrl.nets.distribution import Distribution
from mqrl.nets.encoders import Encoder, UserEncoder, initialize
from mqrl.nets.inputs import Inputs
from mqrl.wire.tensors import Tensors


class ActingNetwork(nn.Module):
    """An encoder, perhaps a memory, and a head: what every algorithm's collectors run."""

    def __init__(self, plan: Plan, import_dirs: Sequence[str] = ()) -> None:
        super().__init__()
        settings = plan.settings
        self.inputs = Inputs(plan)
        self.encoder = make_encoder(plan, self.inputs, import_dirs)
        self.core = (
            Core(settings.memory, self.encoder.width, settings.memory_size) if plan.state_size else None
        )
        self.policy = nn.Linear(self.core.size if self.core else self.encoder.width, plan.outputs)
        self.distribution = Distribution(plan.spec)
        initialize(self.policy, 0.01)

    def forward(self, obs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the head's output [B, outputs], and the next state [B, H]."""
        features, state = self._remember(self.encoder(*self.inputs(obs)), state)
        return self.policy(features), state

    def greedy(self, out: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """The deterministic action, as choices and floats."""
        logits = self.distribution.logits
        return self.distribution.scores(out, mask).argmax(-1) if logits else None, out[:, logits:]

    def arrays(self) -> Tensors:
        """Views, where the network is on the CPU: use them before the next update."""
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], *, acting_only: bool = False) -> None:
        with torch.no_grad():
            for name, tensor in self.state_dict().items():
                if acting_only and name not in arrays and name.startswith(("value", "critic.")):
                    continue
                if name not in arrays or arrays[name].shape != tensor.shape:
                    found = list(arrays[name].shape) if name in arrays else "absent"
                    raise BadInput(
                        f"The weights fit another network: {name} is {found}, not {list(tensor.shape)}."
                    )
                if tensor.is_cpu:  # a version is read in place, and torch warns of a read-only array
                    tensor.numpy()[...] = arrays[name]
                else:
                    tensor.copy_(as_tensor(arrays[name]))

    def _remember(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self.core is None:
            return features, state
        state = self.core(features, state)
        return state[:, : self.core.size], state


class Network(ActingNetwork):
    """The actor-critic of the on-policy algorithms."""

    value_scale: Tensor

    def __init__(self, plan: Plan, import_dirs: Sequence[str] = ()) -> None:
        super().__init__(plan, import_dirs)
        self.log_std = nn.Parameter(torch.full((plan.spec.reals,), plan.settings.log_std))
        self.value_encoder = None if plan.shares_trunk else make_encoder(plan, self.inputs, import_dirs)
        self.value = nn.Linear(self.policy.in_features, 1)
        self.register_buffer("value_scale", torch.ones(()))
        initialize(self.value, 0.1)

    def estimate(self, obs: Sequence[Tensor], state: Tensor) -> Tensor:
        """One step's values [B]."""
        encoder = self.value_encoder or self.encoder
        return self.value_of(self._remember(encoder(*self.inputs(obs)), state)[0])

    def value_of(self, features: Tensor) -> Tensor:
        """In units of reward."""
        value: Tensor = self.value(features).squeeze(-1) * self.value_scale
        return value


def make_encoder(plan: Plan, inputs: Inputs, import_dirs: Sequence[str]) -> Encoder | UserEncoder:
    if plan.custom:
        return UserEncoder(plan, inputs.widths, import_dirs)
    encoder = Encoder(plan, sum(inputs.widths.values()))
    return encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def is_acting(name: str) -> bool:
    """Whether an on-policy collector needs the tensor of this name."""
    return not name.startswith("value")


def computable(dtype: np.dtype) -> np.dtype:
    """torch can compute little with wide unsigned integers."""
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype


def as_tensor(array: np.ndarray) -> Tensor:
    """A read-only array is copied, or torch would warn."""
    return torch.from_numpy(array.astype(computable(array.dtype), copy=not array.flags.writeable))
