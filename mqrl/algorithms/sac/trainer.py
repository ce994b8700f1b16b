"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, "Algorithms and applications").

By default its critics learn distributions, and its layers are normalised and kept at unit weights, as in
SimbaV2, XQC and FlashSAC. `training/replay_trainer.py` fills the replay, and calls `learn` on minibatches.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from mqrl.acting.actor import HALF_LOG_2PI
from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.sac import SacSettings
from mqrl.algorithms.sac.actor import LOG_STD_RANGE
from mqrl.algorithms.sac.numpy_step import NumpyStep, suits
from mqrl.config.settings import Config
from mqrl.nets.critics import CriticNetwork
from mqrl.nets.encoders import Encoder
from mqrl.training.critics import CriticTrainer, Seen
from mqrl.training.demo_replay import held_near, squashed_error
from mqrl.training.gpu.transfer import upload
from mqrl.training.off_policy import Transitions
from mqrl.training.replay_trainer import Numbers
from mqrl.training.returns import project, widened

CLONE_LOG_STD = -1.7  # which has about the entropy that the temperature aims for


class SacNetwork(CriticNetwork):
    def critic_outputs(self) -> int:
        return int(self.settings.atoms)

    def add_heads(self) -> None:
        super().add_heads()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.settings.temperature)))
        # The weights of the layers that are normalised, each with its inputs along axis 1.
        self.normalized: dict[str, list[Tensor]] = {"actor": [], "critic": []}
        if self.inputs.net_spec.settings.layer_norm:
            self.normalized["critic"] += list(self.critic.weights)[:-1]
            if isinstance(self.encoder, Encoder):
                self.normalized["actor"] += [t for t in self.encoder.mlp.parameters() if t.ndim == 2]
        for part in self.normalized:
            self.keep_unit_weights(part)

    def with_noise(self, out: Tensor, gumbel: Tensor, normal: Tensor) -> Tensor:
        mean, log_std = out.chunk(2, dim=1)
        return mean + log_std.clamp(*LOG_STD_RANGE).exp() * normal

    @torch.no_grad()
    def keep_unit_weights(self, part: str) -> None:
        """Scales each normalised unit's weights to length 1. Were they to grow, steps would count less."""
        for weight in self.normalized[part]:
            weight.mul_(weight.square().sum(1, keepdim=True).clamp_(min=1e-12).rsqrt_())


class SacTrainer(CriticTrainer):
    Network = SacNetwork

    settings: SacSettings
    network: SacNetwork

    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        super().__init__(net_spec, config, device)
        # Such a policy may know of a reward that this run has not seen.
        self._has_policy = config.starts_from_weights or bool(config.start.demos)
        usual = net_spec.is_mlp and not self._custom and suits(config, device)
        self._in_numpy = NumpyStep(self, config) if usual else None

    @property
    def variant(self) -> str:
        return "critics" if self.gradient_steps % self.settings.actor_every_minibatches else "actor too"

    @property
    def newest_of(self) -> int:
        return 1 if self.settings.offline else self.settings.newest_of

    def exploration(self) -> dict[str, float]:
        """Actions are held in the first half of the warm-up, and for as long as rewards tell nothing.

        Held actions reach distant goals, but also throw a body over. So the other half draws them afresh.
        """
        s = self.settings
        clueless = not (self.scale.rewards.informative or self._has_policy)
        searching = 2 * self.counts["remembered"] < s.warmup_steps or clueless
        if s.hold_steps > 1 and s.warmup_steps and searching:
            return {"warming_up": 1.0, "holding": 1.0}
        return super().exploration() | ({"holding": 0.0} if s.hold_steps > 1 else {})

    def learn(self, batch: Transitions) -> Numbers:
        s, net, optimizers = self.settings, self.network, self.optimizers
        if self._in_numpy and s.simultaneous and self.ranks.size == 1 and not self._runner.graphs:
            return self._in_numpy.learn(batch)
        target, seen, climbs = self.targets(batch), net.inputs(batch.obs), self.variant == "actor too"
        features = net.critic.features(*seen)
        actor = self.actor_gradients(batch, seen, features.detach()) if climbs and s.simultaneous else None
        loss, numbers = self.critic_loss(net.critic.outputs(features, batch.continuous), target, batch.weight)
        self.descend(loss, critic=True, lr=s.critic_lr)
        net.keep_unit_weights("critic")
        if climbs:
            gradients, own = actor or self.actor_gradients(batch, seen, features.detach())
            optimizers["actor"].apply(gradients, self.at(s.lr))
            net.keep_unit_weights("actor")
            numbers |= own
        return numbers | {"value_loss": loss, "grad_norm": optimizers["critic"].grad_norm}

    def settle(self) -> Numbers:
        return self._in_numpy.settle() if self._in_numpy else {}

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        """Returns the value to learn [N], or the probabilities of its distribution [N, atoms]."""
        seen, critic = self.network.inputs(batch.next_obs), self.target.critic
        action, logp = self.sample_action(seen)
        if critic.atoms == 1:
            temperature = self.network.log_temperature.exp()
            return batch.reward + batch.discount * (self.target_q(seen, action) - temperature * logp)
        after = critic.outputs(critic.features(*seen), action).softmax(-1)
        lowest = (after @ critic.support).min(0).indices
        after = after.flatten(0, 1).index_select(
            0, lowest * len(lowest) + torch.arange(len(lowest), device=lowest.device)
        )
        # No bonus for entropy, which would carry values out of the returns that the atoms span.
        return project(
            torch.addr(batch.reward[:, None], batch.discount, critic.support), after, critic.support
        )

    def critic_loss(self, out: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Numbers]:
        """Returns the loss of the critics' `outputs`, and the numbers to chart and to prioritise by."""
        critic = self.network.critic
        if critic.atoms == 1:
            error = out.squeeze(-1) - target
            return self.value_loss(error, weight), {"q": target.mean(), "error": error.detach().abs().mean(0)}
        log_odds, numbers = out.log_softmax(-1), {"q": target.mean(0) @ critic.support}
        if self.settings.uses_priorities:  # by the error in the mean, which a collector can work out too
            numbers["error"] = ((log_odds.detach().exp() - target) @ critic.support).abs().mean(0)
        share = target * (weight[:, None] / -(len(out) * len(weight)))
        return (share * log_odds).sum(), numbers

    def actor_gradients(
        self, batch: Transitions, seen: Seen, features: Tensor
    ) -> tuple[Sequence[Tensor], Numbers]:
        """Returns the gradients of the policy and of the temperature, and the numbers to chart."""
        net = self.network
        action, logp = self.sample_action(seen)
        if batch.imitation is not None:
            with torch.no_grad():
                greedy = net.greedy(net.policy(net.encoder(*seen)), None)[1]
            held_near(action, greedy, self.cloned_action(batch), batch.imitation)
        entropy, temperature = -logp.mean(), net.log_temperature.detach().exp()
        policy_loss = -net.critic(features, action).amin(0).mean() - temperature * entropy
        loss = policy_loss + net.log_temperature * (entropy.detach() - self.target_entropy)
        numbers = {"policy_loss": policy_loss, "entropy": entropy, "temperature": temperature}
        return self.optimizers["actor"].gradients(loss), numbers

    def imitation_loss(self, batch: Transitions) -> Tensor:
        net = self.network
        net.keep_unit_weights("actor")
        mean, log_std = net.policy(net.features(batch.obs)).chunk(2, dim=1)
        return squashed_error(mean, batch.continuous) + 0.1 * (log_std - CLONE_LOG_STD).square().mean()

    def sample_action(self, seen: Seen) -> tuple[Tensor, Tensor]:
        """Returns a Gaussian draw squashed by tanh [N, floats], and its log-density [N]."""
        mean, log_std = self.network.policy(self.network.encoder(*seen)).chunk(2, dim=1)
        log_std, noise = log_std.clamp(*LOG_STD_RANGE), self.normal(mean)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x)^2) = 2 * (log 2 - x - softplus(-2x)), which stays finite far out.
        constant = -0.5 * noise.square() - (HALF_LOG_2PI + 2 * math.log(2))
        return raw.tanh(), (constant - log_std + 2 * (raw + softplus(-2 * raw))).sum(1)

    def keep_values(self, ratio: float) -> None:
        self.network.log_temperature.add_(math.log(ratio))  # it is reward for each nat
        if (atoms := self.settings.atoms) == 1:
            super().keep_values(ratio)
        elif not np.allclose(wider := self.scale.span(None) / ratio, self._span, atol=0):
            blend, penalty = upload(widened(self._span, wider, atoms), self.network.critic.support.device)
            for weight, bias in (self.network.critic.head, self.target.critic.head):
                weight.copy_(weight @ blend.T)
                bias.copy_(bias @ blend.T - penalty)

    def use_scale(self) -> None:
        super().use_scale()
        self._span = self.scale.span(None)
        for critic in (self.network.critic, self.target.critic) if self.settings.atoms > 1 else ():
            torch.linspace(self._span[0], self._span[1], critic.atoms, out=critic.support)

    def _lr_ratio(self, name: str) -> float:
        return self.settings.temperature_lr_ratio if name == "log_temperature" else 1.0

    @property
    def target_entropy(self) -> float:
        s = self.settings
        whole = s.entropy_per_dimension * self._net_spec.env.continuous_size
        return whole if s.target_entropy is None else s.target_entropy
