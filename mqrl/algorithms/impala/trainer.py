"""IMPALA (Espeholt et al. 2018): an actor-critic whose targets are corrected for lag by V-trace."""

import torch
from torch import Tensor

from mqrl.algorithms.impala import ImpalaSettings
from mqrl.training.batch import Batch
from mqrl.training.on_policy import Trainer, explained_variance
from mqrl.training.returns import vtrace


class ImpalaTrainer(Trainer):
    Settings = ImpalaSettings
    settings: ImpalaSettings

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        s = self.settings
        for _ in range(s.epochs):
            for part, _ in batch.split(s.minibatches, self.rng, sequences=True):
                now = self.evaluate(part)
                value, drift = now.value.detach(), now.logp.detach() - part.logp
                target, advantage = vtrace(
                    part.reward, part.discount(s.gamma), part.continues, value, now.next_value, drift.exp(),
                    decay=s.gae_lambda, max_rho=s.max_rho, max_c=s.max_c,
                )  # fmt: skip
                policy_loss = -now.logp * part.standardize(advantage)
                value_loss = self.value_loss(now.value, target)
                bonus = self._runner.at(s.entropy, self.steps) * now.entropy
                self.descend(part.mean(policy_loss + s.value_weight * value_loss - bonus))

        with torch.no_grad():
            return {
                "policy_loss": part.mean(policy_loss),
                "value_loss": part.mean(value_loss),
                "entropy": part.mean(now.entropy),
                "kl": part.mean(drift.expm1() - drift),
                "explained_variance": explained_variance(part, value, target),
            }
