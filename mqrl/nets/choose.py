"""The network that a plan calls for, and its forward pass for collectors."""

from collections.abc import Sequence

import numpy as np
import torch

from mqrl.acting.plan import Plan
from mqrl.config.algorithms import ArsSettings
from mqrl.config.replay import AlphaZeroSettings, CriticSettings, DqnSettings, MaddpgSettings
from mqrl.nets.network import ActingNetwork, Network, as_tensor
from mqrl.nets.replay import BoundedActor, CriticNetwork, QNetwork
from mqrl.wire.tensors import Tensors


def make_network(plan: Plan, import_dirs: Sequence[str] = ()) -> ActingNetwork:
    if isinstance(plan.algo, DqnSettings):
        return QNetwork(plan, plan.algo, import_dirs)
    if isinstance(plan.algo, MaddpgSettings):
        return BoundedActor(plan)
    if isinstance(plan.algo, CriticSettings):
        return CriticNetwork(plan, plan.algo, import_dirs)
    if isinstance(plan.algo, ArsSettings | AlphaZeroSettings):
        return ActingNetwork(plan, import_dirs)
    return Network(plan, import_dirs)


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
