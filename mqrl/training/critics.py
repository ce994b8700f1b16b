"""The trainer of an actor that climbs its critics: what deterministic and soft actor-critics share."""

from typing import ClassVar

import torch
from torch import Tensor

from mqrl.nets.critics import CriticNetwork
from mqrl.training.off_policy import OffPolicyTrainer, Transitions
from mqrl.training.replay_trainer import Numbers

Seen = tuple[Tensor | None, list[Tensor]]  # what `Inputs` makes of observations


class CriticTrainer(OffPolicyTrainer):
    Network: ClassVar[type[CriticNetwork]] = CriticNetwork

    network: CriticNetwork
    target: CriticNetwork

    def exploration(self) -> dict[str, float]:
        return {"warming_up": float(self.warming_up)}

    def keep_values(self, ratio: float) -> None:
        torch._foreach_mul_(self.network.critic.head + self.target.critic.head, ratio)

    def target_q(self, seen: Seen, action: Tensor) -> Tensor:
        """Returns the lowest of the target critics' values [N]."""
        values: Tensor = self.target.critic(self.target.critic.features(*seen), action)
        return values.amin(0)

    def fit_critics(self, batch: Transitions, seen: Seen, target: Tensor) -> tuple[Numbers, Tensor]:
        """Steps the critics towards `target`. Returns their numbers, and their features without gradient."""
        critic = self.network.critic
        features = critic.features(*seen)
        error = critic(features, self.network.action_vector(batch.discrete, batch.continuous)) - target
        loss = self.value_loss(error, batch.weight)
        self.descend(loss, critic=True, lr=self.settings.critic_lr)
        numbers = {
            "value_loss": loss,
            "q": target.mean(),
            "grad_norm": self.optimizers["critic"].grad_norm,
        }
        return {"error": error.detach().abs().mean(0), **numbers}, features.detach()
