"""AlphaZero (Silver et al. 2018): the network learns what its own search made of each position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.plan import Plan
from mqrl.algos.optimizer import Optimizer
from mqrl.algos.scales import InputScaler
from mqrl.algos.tuning import tune
from mqrl.algos.windowed import Rows, WindowTrainer
from mqrl.config.replay import AlphaZeroSettings
from mqrl.config.settings import Config
from mqrl.nets.distribution import ILLEGAL
from mqrl.nets.network import ActingNetwork
from mqrl.wire.form import Layout
from mqrl.wire.tensors import Tensors


class AlphaZero(WindowTrainer):
    """The network's head gives a logit for each move, and then the mover's value before its tanh."""

    settings: AlphaZeroSettings

    def __init__(self, plan: Plan, columns: Layout, config: Config, device: torch.device) -> None:
        super().__init__(columns, config, device, custom=plan.custom)
        s = self.settings
        self.network = ActingNetwork(plan, config.import_dirs).to(device)
        tune(self.network, config, device)
        self._optimizer = Optimizer(self.network.named_parameters(), s.max_grad_norm, kind=s.optimizer)
        self._scaler = InputScaler(self.network.inputs)

    def learn(self, rows: Rows) -> dict[str, Tensor]:
        s = self.settings
        obs, mask, visits = (rows[name] for name in ("obs.0", "mask", "visits"))
        if s.mirror:
            half = len(obs) // 2
            obs, mask, visits = (torch.cat([x[:half].flip(-1), x[half:]]) for x in (obs, mask, visits))
        out, _ = self.network([obs], obs.new_zeros(len(obs), 0))
        log_probs = out[:, :-1].masked_fill(~mask, ILLEGAL).log_softmax(-1)
        policy_loss = -(visits * log_probs.masked_fill(~mask, 0)).sum(-1).mean()
        # An outcome is the truth, but a noisy one, and shared by all the positions of its game.
        target = torch.lerp(rows["outcome"], rows["searched"], s.searched_share)
        value_loss = (out[:, -1].tanh() - target).square().mean()
        lr = self._runner.at(s.lr, self.steps)
        self._optimizer.step(policy_loss + s.value_weight * value_loss, lr)
        with torch.no_grad():
            kept: Any = 1 - lr * s.weight_decay
            torch._foreach_mul_(list(self.network.parameters()), kept * (kept > 0))  # it may be a tensor
        return {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "grad_norm": self._optimizer.grad_norm,
            "skipped": self._optimizer.skipped,
        }

    def observe(self, segments: Sequence[Tensors]) -> None:
        self._scaler.add({0: np.concatenate([s["obs.0"] for s in segments])})

    def weights(self) -> dict[str, Tensors]:
        return {"acting": self.network.arrays(), "rest": self._scaler.arrays()}

    def load_weights(self, arrays: Tensors) -> None:
        self.network.load_arrays(arrays)
        self._scaler.load(arrays)

    def live(self) -> dict[str, Tensor]:
        optimizer = {f"optimizer.{name}": tensor for name, tensor in self._optimizer.state().items()}
        return {**self.network.state_dict(), **optimizer}

    def statistics(self) -> Tensors:
        return self._scaler.arrays()

    def restore_statistics(self, arrays: Tensors) -> None:
        self._scaler.load(arrays)
