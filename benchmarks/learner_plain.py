"""PPO and SAC as one would first write them in PyTorch: eager, float32, with torch's Adam and distributions.

Their networks and gradient steps are the size of mqrl's, and SAC samples from mqrl's replay.
"""

import copy
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from mqrl.algorithms import algorithm_of
from mqrl.config.settings import Config
from mqrl.training.replay.buffer import Replay
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors


class PlainPpo:
    def __init__(self, config: Config, spec: EnvSpec, device: torch.device) -> None:
        self.settings, self.device = config.algo, device
        self.network = nn.Sequential(
            nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(),
            nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(),
            nn.Linear(512, spec.logits + 1),
        ).to(device)  # fmt: skip
        self.optimizer = torch.optim.Adam(self.network.parameters(), config.algo.lr.at(0))

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> None:
        """One gradient step, whose forward pass gives the values too."""
        s = self.settings
        obs, choice, old_logp, reward, ended = (
            torch.as_tensor(np.concatenate([segment[name] for segment in segments], 1), device=self.device)
            for name in ("obs.0", "choice", "logp", "reward", "terminated")
        )
        out = self.network(obs.flatten(0, 1) / 255).unflatten(0, obs.shape[:2])
        policy, value = Categorical(logits=out[:-1, :, :-1]), out[..., -1]
        with torch.no_grad():
            advantage, later = torch.zeros_like(reward), 0
            for t in reversed(range(len(reward))):
                discount = s.gamma * ~ended[t]
                error = reward[t] + discount * value[t + 1] - value[t]
                advantage[t] = later = error + discount * s.gae_lambda * later
            target = advantage + value[:-1]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = (policy.log_prob(choice[..., 0].long()) - old_logp).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - s.clip, 1 + s.clip) * advantage)
        value_loss = 0.5 * (value[:-1] - target).square()
        loss = (s.value_weight * value_loss - gain - s.entropy.at(steps) * policy.entropy()).mean()
        _descend(self.optimizer, loss, s.max_grad_norm)

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: tensor.cpu() for name, tensor in self.network.state_dict().items()}


class PlainSac:
    def __init__(self, config: Config, spec: EnvSpec, device: torch.device) -> None:
        s = self.settings = config.replay
        net_spec, hidden = algorithm_of(config).network_spec(spec), config.network.hidden
        self.device, self.replay, self.rng = device, Replay(net_spec, s), np.random.default_rng(0)
        self.actor = _mlp(net_spec.vector_size, *hidden, 2 * spec.continuous_size).to(device)
        critics = (_mlp(net_spec.vector_size + spec.continuous_size, *hidden, 1) for _ in range(s.critics))
        self.critics = nn.ModuleList(critics).to(device)
        self.targets = copy.deepcopy(self.critics)
        self.log_temperature = torch.zeros((), device=device, requires_grad=True)
        self.network = nn.ModuleList([self.actor, self.critics])
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_temperature], s.lr.at(0))
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), s.critic_lr.at(0))

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> None:
        s = self.settings
        for segment in segments:
            self.replay.add(segment)
            for _ in range(int(segment["valid"].sum() * s.samples_per_step // s.minibatch_size)):
                drawn = self.replay.sample(s.minibatch_size, self.rng, 1.0)
                arrays = (drawn.obs[0], drawn.continuous, drawn.reward, drawn.discount, drawn.next_obs[0])
                self.learn(*(torch.as_tensor(array, device=self.device) for array in arrays))

    def learn(self, obs, action, reward, discount, next_obs) -> None:
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            next_action, logp = self.act(next_obs)
            target = reward + discount * (
                _q(self.targets, next_obs, next_action).amin(0) - temperature * logp
            )
        _descend(self.critic_optimizer, (_q(self.critics, obs, action) - target).square().mean())
        action, logp = self.act(obs)
        loss = (temperature * logp - _q(self.critics, obs, action).amin(0)).mean()
        _descend(self.actor_optimizer, loss - self.log_temperature * (logp.detach().mean() - action.shape[1]))
        with torch.no_grad():
            for behind, ahead in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                behind.lerp_(ahead, self.settings.target_tau)

    def act(self, obs):
        mean, log_std = self.actor(obs).chunk(2, 1)
        policy = Normal(mean, log_std.clamp(-5, 2).exp())
        raw = policy.rsample()
        action = raw.tanh()
        return action, (policy.log_prob(raw) - (1 - action.square() + 1e-6).log()).sum(1)

    weights = PlainPpo.weights


def _mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _q(critics, obs, action):
    both = torch.cat([obs, action], 1)
    return torch.stack([critic(both)[:, 0] for critic in critics])


def _descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor, max_norm: float | None = None) -> None:
    optimizer.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()
