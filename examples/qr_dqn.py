"""Quantile regression DQN (Dabney et al. 2018), with an actor of its own that can avoid risk.

mqrl train CartPole-v1 --algo examples/qr_dqn.py:QrDqn --target-return 475
"""

import math

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import mqrl


class Settings(mqrl.ReplaySettings):
    quantiles: int = Field(16, ge=1, description="The quantiles of the return that are learned.")
    worst_share: float = Field(1.0, gt=0, le=1, description="Act on this share of them, the lowest.")


def scores(out, settings: Settings):
    """From the head's output to a score for each action. It takes NumPy's arrays and torch's tensors."""
    worst = math.ceil(settings.worst_share * settings.quantiles)
    return out.reshape(out.shape[0], -1, settings.quantiles)[..., :worst].mean(-1)


class Actor(mqrl.OffPolicyActor):
    def choose(self, out: np.ndarray, mask: np.ndarray | None, deterministic: bool):
        score = scores(out, self.settings)
        if not deterministic:
            at_random = self.rng.random((len(out), 1)) < self.exploration["epsilon"]
            score = np.where(at_random, self.rng.random(score.shape), score)
        return (score if mask is None else np.where(mask, score, -np.inf)).argmax(axis=1), None


class Trainer(mqrl.OffPolicyTrainer):
    class Network(mqrl.BoundedPolicy):
        def greedy(self, out: Tensor, mask: Tensor | None) -> tuple[Tensor | None, Tensor]:
            return super().greedy(scores(out, self.settings), mask)

        def quantiles(self, obs: list[Tensor], action: Tensor) -> Tensor:
            out = self.policy(self.features(obs)).unflatten(1, (-1, self.settings.quantiles))
            return out[torch.arange(len(out), device=out.device), action[:, 0]]

    def learn(self, batch: mqrl.Transitions) -> dict[str, Tensor]:
        net, count = self.network, self.settings.quantiles
        with torch.no_grad():
            best, _ = net.greedy(net.policy(net.features(batch.next_obs)), batch.next_mask)
            wanted = batch.reward[:, None] + batch.discount[:, None] * self.target.quantiles(
                batch.next_obs, best
            )
        error = wanted[:, None, :] - net.quantiles(batch.obs, batch.discrete)[:, :, None]
        level = (torch.arange(count, device=error.device)[:, None] + 0.5) / count
        weight = batch.weight[:, None, None] * (level - (error < 0).float()).abs()
        self.descend(loss := self.value_loss(error, weight))
        return {"error": error.mean((1, 2)), "value_loss": loss}


class QrDqn(mqrl.OffPolicyAlgorithm):
    Settings = Settings
    Actor = Actor
    network_settings = ("quantiles",)

    def check_spaces(self, spec) -> None:
        if spec.continuous_size or len(spec.discrete_sizes) != 1:
            raise mqrl.BadInput("QrDqn needs one Discrete action.")

    def outputs(self, spec) -> int:
        return int(spec.discrete_sizes[0]) * self.settings.quantiles

    def trainer_class(self) -> type[Trainer]:
        return Trainer
