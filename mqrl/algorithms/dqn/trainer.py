"""Ape-X DQN (Horgan et al. 2018), and with atoms and noisy layers, Rainbow (Hessel et al. 2018)."""

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.algo import DqnSettings
from mqrl.config.settings import Config
from mqrl.nets.critics import QNetwork
from mqrl.training.off_policy import Numbers, OffPolicyTrainer, Transitions
from mqrl.training.optimizer import Optimizer
from mqrl.training.returns import project


class DqnTrainer(OffPolicyTrainer):
    settings: DqnSettings
    network: QNetwork
    target: QNetwork

    def __init__(self, net_spec: NetworkSpec, config: Config, device: torch.device) -> None:
        super().__init__(net_spec, config, device)
        s = self.settings
        self.optimizers["q"] = Optimizer(self.network.named_parameters(), s.max_grad_norm, kind=s.optimizer)
        self.use_scale()

    def keep_values(self, ratio: float, span: np.ndarray) -> None:
        atoms, wider = self.settings.atoms, self.scale.span(self.settings) / ratio
        for network in (self.network, self.target):
            if atoms == 1:
                torch._foreach_mul_(list(network.policy.parameters()), ratio)
            elif not np.allclose(wider, span, atol=0):
                places = (wider - span[0]) / (span[1] - span[0]) * (atoms - 1)
                network.move_atoms(np.linspace(places[0], places[1], atoms))

    def use_scale(self) -> None:
        super().use_scale()
        if (atoms := self.settings.atoms) > 1:
            low, high = self.scale.span(self.settings).tolist()
            for network in (self.network, self.target):
                torch.linspace(low, high, atoms, out=network.support)

    def orders(self) -> dict[str, float]:
        return {"epsilon": 1.0 if self.warming_up else min(self.settings.epsilon.at(self.steps), 1.0)}

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        """[N, atoms]: the value to learn, or the probabilities of its distribution."""
        after = self.target.atoms(batch.next_obs)
        best = self.network.best(
            self.network.atoms(batch.next_obs) if self.settings.double else after, batch.next_mask
        )
        after, reward, discount = _of_action(after, best), batch.reward[:, None], batch.discount[:, None]
        if self.settings.atoms == 1:
            return reward + discount * after
        return project(reward + discount * self.network.support, after.softmax(-1), self.network.support)

    def learn(self, batch: Transitions) -> Numbers:
        s, net = self.settings, self.network
        for network in (net, self.target) if s.noisy else ():
            network.set_noise(self._runner.draw(lambda _, rng: net.draw_noise(rng), self.rng, {}))
        target = self.targets(batch)
        taken = _of_action(net.atoms(batch.obs), batch.discrete[:, 0])
        q = net.expected(taken.detach())
        if s.atoms == 1:
            error = (taken - target)[:, 0]
            loss = self.value_loss(error, batch.weight)
        else:
            # The priority is the error of the mean, which is what a collector can work out too.
            error = q - target @ net.support
            loss = -(batch.weight * (target * taken.log_softmax(-1)).sum(-1)).mean()
        self.optimizers["q"].step(loss, self.at(s.lr))
        return {
            "error": error.detach().abs(),
            "value_loss": loss.detach(),
            "q": q.mean(),
            "grad_norm": self.optimizers["q"].grad_norm,
        }


def _of_action(atoms: Tensor, action: Tensor) -> Tensor:
    return atoms.gather(1, action.view(-1, 1, 1).expand(-1, 1, atoms.shape[2])).squeeze(1)
