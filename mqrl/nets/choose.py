"""The network that a plan calls for, and its forward pass for collectors."""

from collections.abc import Sequence

import numpy as np
import torch

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.algo import AlphaZeroSettings, ArsSettings, CriticSettings, DqnSettings, MaddpgSettings
from mqrl.nets.critics import BoundedPolicy, CriticNetwork, QNetwork
from mqrl.nets.network import ActingNetwork, ActorCritic, as_tensor
from mqrl.wire.tensors import Tensors


def make_network(net_spec: NetworkSpec, import_dirs: Sequence[str] = ()) -> ActingNetwork:
    if isinstance(net_spec.algo, DqnSettings):
        return QNetwork(net_spec, net_spec.algo, import_dirs)
    if isinstance(net_spec.algo, MaddpgSettings):
        return BoundedPolicy(net_spec)
    if isinstance(net_spec.algo, CriticSettings):
        return CriticNetwork(net_spec, net_spec.algo, import_dirs)
    if isinstance(net_spec.algo, ArsSettings | AlphaZeroSettings):
        return ActingNetwork(net_spec, import_dirs)
    return ActorCritic(net_spec, import_dirs)


class TorchForward:
    def __init__(self, network: ActingNetwork) -> None:
        self._network = network.eval()

    def load(self, acting: Tensors) -> None:
        self._network.load_arrays(acting, acting_only=True)

    def __call__(self, obs: Sequence[np.ndarray], state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with torch.inference_mode():
            out, new_state = self._network([as_tensor(leaf) for leaf in obs], as_tensor(state))
        return out.numpy(), new_state.numpy()

    def q(self, obs: Sequence[np.ndarray], action: np.ndarray) -> np.ndarray:
        assert isinstance(self._network, CriticNetwork)
        with torch.inference_mode():
            return self._network.q([as_tensor(leaf) for leaf in obs], as_tensor(action)).numpy()
