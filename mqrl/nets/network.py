"""The actor-critic network, and its forward pass for collectors."""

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


class Network(nn.Module):
    value_scale: Tensor

    def __init__(self, plan: Plan, import_dirs: Sequence[str] = ()) -> None:
        super().__init__()
        spec, settings = plan.spec, plan.settings
        self.inputs = Inputs(plan)
        flat_width = sum(self.inputs.widths.values())
        self.encoder = (
            UserEncoder(plan, self.inputs.widths, import_dirs) if plan.custom else Encoder(plan, flat_width)
        )
        self.core = (
            Core(settings.memory, self.encoder.width, settings.memory_size) if plan.state_size else None
        )
        width = self.core.size if self.core else self.encoder.width
        self.policy = nn.Linear(width, spec.logits + spec.reals)
        self.log_std = nn.Parameter(torch.full((spec.reals,), settings.log_std))
        self.distribution = Distribution(spec)
        self.value_encoder = None if plan.shares_trunk else Encoder(plan, flat_width)
        self.value = nn.Linear(width, 1)
        self.register_buffer("value_scale", torch.ones(()))
        initialize(self.policy, 0.01)
        initialize(self.value, 0.1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and not plan.custom:
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: logits then means [B, logits + reals], and the next state [B, H]."""
        features, state = self._remember(self.encoder(*self.inputs(obs)), state)
        return self.policy(features), state

    def estimate(self, obs: Sequence[Tensor], state: Tensor) -> Tensor:
        """One step's values [B]."""
        encoder = self.value_encoder or self.encoder
        return self.value_of(self._remember(encoder(*self.inputs(obs)), state)[0])

    def value_of(self, features: Tensor) -> Tensor:
        """In units of reward."""
        value: Tensor = self.value(features).squeeze(-1) * self.value_scale
        return value

    def arrays(self) -> Tensors:
        """Views, where the network is on the CPU: use them before the next update."""
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray], *, acting_only: bool = False) -> None:
        with torch.no_grad():
            for name, tensor in self.state_dict().items():
                if acting_only and not is_acting(name):
                    continue
                if name not in arrays or arrays[name].shape != tensor.shape:
                    found = list(arrays[name].shape) if name in arrays else "absent"
                    raise BadInput(
                        f"The weights fit another network: {name} is {found}, not {list(tensor.shape)}."
                    )
                tensor.copy_(torch.from_numpy(arrays[name]))

    def _remember(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self.core is None:
            return features, state
        state = self.core(features, state)
        return state[:, : self.core.size], state


def is_acting(name: str) -> bool:
    """Whether collectors need the tensor of this name."""
    return not name.startswith("value")


def as_tensor(array: np.ndarray) -> Tensor:
    # torch can compute little with wide unsigned integers, and warns about read-only arrays.
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


class TorchForward:
    def __init__(self, network: Network) -> None:
        self._network = network.eval()

    def load(self, acting: Tensors) -> None:
        self._network.load_arrays(acting, acting_only=True)

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with torch.inference_mode():
            out, new_state = self._network([as_tensor(leaf) for leaf in obs], as_tensor(state))
        return out.numpy(), new_state.numpy()
