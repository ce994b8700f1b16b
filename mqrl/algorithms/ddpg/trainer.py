"""Ape-X DDPG (Horgan et al. 2018).

With twin critics, noise on the target's action and a slower actor, it is TD3 (Fujimoto et al. 2018). With
`bc_alpha` it is TD3+BC (Fujimoto and Gu 2021).
"""

import torch
from torch import Tensor

from mqrl.algorithms.ddpg import DdpgSettings
from mqrl.training.critics import CriticTrainer
from mqrl.training.demo_replay import held_near, squashed_error
from mqrl.training.off_policy import Transitions
from mqrl.training.replay_trainer import Numbers

# Far out, tanh and softmax have no gradient, and an actor that strays there never comes back.
SATURATION_PENALTY = 1e-3


class DdpgTrainer(CriticTrainer):
    settings: DdpgSettings

    @property
    def variant(self) -> str:
        return "critics" if self.gradient_steps % self.settings.actor_every_minibatches else "actor too"

    def exploration(self) -> dict[str, float]:
        return {**super().exploration(), "noise_scale": self.settings.noise_scale.at(self.steps)}

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        target, seen = self.target, self.network.inputs(batch.next_obs)
        discrete, continuous = target.greedy(target.policy(target.encoder(*seen)), batch.next_mask)
        if scale := self.settings.target_noise:
            continuous = (continuous + scale * self.normal(continuous).clamp(-2.5, 2.5)).clamp(-1, 1)
        return batch.reward + batch.discount * self.target_q(seen, target.action_vector(discrete, continuous))

    def imitation_loss(self, batch: Transitions) -> Tensor:
        net, logits = self.network, self.network.distribution.logits
        out = net.policy(net.features(batch.obs))
        loss = squashed_error(out[:, logits:], batch.continuous)
        if not logits:
            return loss
        log_odds = net.distribution.scores(out, batch.mask).log_softmax(-1)
        return loss - log_odds.gather(-1, batch.discrete[..., None]).mean()

    def learn(self, batch: Transitions) -> Numbers:
        s, net = self.settings, self.network
        seen = net.inputs(batch.obs)
        numbers, features = self.fit_critics(batch, seen, self.targets(batch))
        if self.variant == "actor too":
            out = net.policy(net.encoder(*seen))
            action = net.relaxed_action(out, batch.mask, self.gumbel)
            if batch.imitation is not None:
                held_near(action, action, self.cloned_action(batch), batch.imitation)
            q = net.critic(features, action)[0]
            loss = -q.mean()
            if s.bc_alpha:
                imitation = (action - net.action_vector(batch.discrete, batch.continuous)).square().mean()
                size = self.ranks.mean(q.detach().abs().sum(), q.new_full((), len(q)))
                loss = s.bc_alpha * loss / size.clamp(min=1e-6) + imitation
            loss = loss + SATURATION_PENALTY * out.square().mean()
            self.descend(loss)
            numbers["policy_loss"] = loss
        return numbers
