"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, "Algorithms and applications").

`training/replay_trainer.py` puts each segment in the replay, and then has `learn` called on minibatches.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from mqrl.acting.actor import HALF_LOG_2PI
from mqrl.algorithms.sac import LOG_STD_RANGE, SacSettings
from mqrl.nets.critics import CriticNetwork
from mqrl.training.critics import CriticTrainer, Seen
from mqrl.training.off_policy import Transitions
from mqrl.training.replay_trainer import Numbers


class SacNetwork(CriticNetwork):
    def add_heads(self) -> None:
        super().add_heads()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.settings.temperature)))


class SacTrainer(CriticTrainer):
    Network = SacNetwork

    settings: SacSettings
    network: SacNetwork

    @property
    def _target_entropy(self) -> float:
        wanted = self.settings.target_entropy
        return -self._net_spec.env.continuous_size if wanted is None else wanted

    def keep_values(self, ratio: float) -> None:
        super().keep_values(ratio)
        self.network.log_temperature.add_(math.log(ratio))  # it is reward for each nat

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        seen = self.network.inputs(batch.next_obs)
        action, logp = self.sample_action(seen)
        soft_value = self.target_q(seen, action) - self.network.log_temperature.exp() * logp
        return batch.reward + batch.discount * soft_value

    def learn(self, batch: Transitions) -> Numbers:
        net = self.network
        seen = net.inputs(batch.obs)
        numbers, features = self.fit_critics(batch, seen, self.targets(batch))
        action, logp = self.sample_action(seen)
        entropy, temperature = -logp.mean(), net.log_temperature.detach().exp()
        policy_loss = -net.critic(features, action).amin(0).mean() - temperature * entropy
        self.descend(policy_loss + net.log_temperature * (entropy.detach() - self._target_entropy))
        return numbers | {
            "policy_loss": policy_loss,
            "entropy": entropy,
            "temperature": temperature,
        }

    def sample_action(self, seen: Seen) -> tuple[Tensor, Tensor]:
        """Returns a Gaussian draw squashed by tanh [N, floats], and its log-density [N]."""
        mean, log_std = self.network.policy(self.network.encoder(*seen)).chunk(2, dim=1)
        log_std, noise = log_std.clamp(*LOG_STD_RANGE), self.normal(mean)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x)^2) = 2 * (log 2 - x - softplus(-2x)), which stays finite far out.
        constant = -0.5 * noise.square() - (HALF_LOG_2PI + 2 * math.log(2))
        return raw.tanh(), (constant - log_std + 2 * (raw + softplus(-2 * raw))).sum(1)
