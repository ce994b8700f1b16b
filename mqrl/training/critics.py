"""What DDPG, TD3 and SAC share: critics that learn a target, and an actor with an optimiser of its own."""

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.settings import Config
from mqrl.nets.critics import CriticNetwork
from mqrl.training.off_policy import Numbers, OffPolicyTrainer, Transitions
from mqrl.training.optimizer import Optimizer

Seen = tuple[Tensor | None, list[Tensor]]  # what `Inputs` makes of observations


class CriticTrainer(OffPolicyTrainer):
    network: CriticNetwork
    target: CriticNetwork

    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        super().__init__(net_spec, config, device)
        s = self.settings
        for role in ("actor", "critic"):
            own = [
                item
                for item in self.network.named_parameters()
                if item[0].startswith("critic.") == (role == "critic")
            ]
            self.optimizers[role] = Optimizer(own, s.max_grad_norm, kind=s.optimizer)

    def keep_values(self, ratio: float, span: np.ndarray) -> None:
        torch._foreach_mul_(self.network.critic.head + self.target.critic.head, ratio)

    def orders(self) -> dict[str, float]:
        return {"warming_up": float(self.warming_up)}

    def target_q(self, seen: Seen, action: Tensor) -> Tensor:
        values: Tensor = self.target.critic(self.target.critic.features(*seen), action)
        return values.amin(0)

    def fit_critics(self, batch: Transitions, seen: Seen, target: Tensor) -> tuple[Numbers, Tensor]:
        """Returns what `learn` does, and the critics' features without their gradient."""
        critic, optimizer = self.network.critic, self.optimizers["critic"]
        features = critic.features(*seen)
        error = critic(features, self.network.action_vector(batch.discrete, batch.continuous)) - target
        loss = self.value_loss(error, batch.weight)
        optimizer.step(loss, self.at(self.settings.critic_lr))
        numbers = {"value_loss": loss.detach(), "q": target.mean(), "grad_norm": optimizer.grad_norm}
        return {"error": error.detach().abs().mean(0), **numbers}, features.detach()

    def fit_actor(self, loss: Tensor) -> None:
        self.optimizers["actor"].step(loss, self.at(self.settings.lr))
