"""The trainer of an actor that climbs its critics: what deterministic and soft actor-critics share."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.settings import Config
from mqrl.nets.critics import CriticNetwork
from mqrl.training.gpu.device import frozen_copy
from mqrl.training.interface import prefixed
from mqrl.training.off_policy import OffPolicyTrainer, Transitions
from mqrl.training.replay_trainer import Numbers
from mqrl.wire.tensors import Tensors

Seen = tuple[Tensor | None, list[Tensor]]  # what `Inputs` makes of observations


class CriticTrainer(OffPolicyTrainer):
    Network: ClassVar[type[CriticNetwork]] = CriticNetwork

    network: CriticNetwork
    target: CriticNetwork

    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        super().__init__(net_spec, config, device)
        self._clone: CriticNetwork | None = None  # the policy as it came from the demonstrations
        if config.start.demos:
            self._clone = frozen_copy(self.network, config, device, custom=self._custom)
            del self._clone.critic

    def imitate(self, round_: int) -> Mapping[str, Any]:
        self._keep_clone()
        return super().imitate(round_)

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        if not self.counts["trained"]:
            self._keep_clone()
        return super().update(segments, updates, steps)

    def _keep_clone(self) -> None:
        if self._clone:
            self._clone.load_state_dict(self.network.state_dict(), strict=False)

    @torch.no_grad()
    def cloned_action(self, batch: Transitions) -> Tensor:
        """Returns the `action_vector` that the demonstrator's clone would take."""
        clone = self._clone
        assert clone
        return clone.action_vector(*clone.greedy(clone.policy(clone.features(batch.obs)), batch.mask))

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | prefixed("clone.", self._clone.state_dict() if self._clone else {})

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
