"""PPO (Schulman et al. 2017), corrected for lag in the manner of APPO.

The clip is taken around the weights that the update starts from, not around the older ones that acted.
A capped importance weight bridges the two (Hilton et al. 2022, "Batch size-invariance for policy
optimization"). With no lag this is nearly plain PPO: the weight differs from 1 only because the
observation normaliser moves before each update.
"""

import torch
from torch import Tensor

from mqrl.algorithms.ppo import PpoSettings
from mqrl.training.batch import Batch
from mqrl.training.on_policy import Trainer, explained_variance
from mqrl.training.returns import gae

MAX_WEIGHT = 2.0  # of lagged data


class PpoTrainer(Trainer):
    Settings = PpoSettings
    settings: PpoSettings

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        s = self.settings
        with torch.set_grad_enabled(s.minibatches == 1):  # then this pass serves the first step too
            start = self.evaluate(batch)
        start_logp, start_value = start.logp.detach(), start.value.detach()
        advantage = gae(
            batch.reward,
            batch.discount(s.gamma),
            batch.continues,
            start_value,
            start.next_value,
            s.gae_lambda,
        )
        target = start_value + advantage
        weight = (start_logp - batch.logp).exp().clamp(max=MAX_WEIGHT)
        advantage = weight * batch.standardize(advantage)

        for epoch in range(s.epochs):
            for part, pick in batch.split(s.minibatches, self.rng, sequences=self.network.core is not None):
                now = start if part is batch and epoch == 0 else self.evaluate(part)
                log_ratio, gain = (now.logp - pick(start_logp)).clamp(max=20), pick(advantage)
                ratio = log_ratio.exp()
                policy_loss = -torch.min(ratio * gain, ratio.clamp(1 - s.clip, 1 + s.clip) * gain)
                value_loss = self.value_loss(now.value, pick(target))
                bonus = self._runner.at(s.entropy, self.steps) * now.entropy
                self.descend(part.mean(policy_loss + s.value_weight * value_loss - bonus))

        with torch.no_grad():
            drift = now.logp - part.logp
            return {
                "policy_loss": part.mean(policy_loss),
                "value_loss": part.mean(value_loss),
                "entropy": part.mean(now.entropy),
                "kl": part.mean(drift.expm1() - drift),
                "explained_variance": explained_variance(batch, start_value, target),
            }
