"""Ape-X DQN (Horgan et al. 2018), and with atoms and noisy layers, Rainbow (Hessel et al. 2018)."""

import numpy as np
import torch
from torch import Tensor

from mqrl.algorithms.dqn import DqnSettings
from mqrl.algorithms.dqn.network import QNetwork
from mqrl.nets.network import ILLEGAL
from mqrl.training.gpu.transfer import upload
from mqrl.training.off_policy import OffPolicyTrainer, Transitions
from mqrl.training.replay_trainer import Numbers
from mqrl.training.returns import project, widened

MARGIN = 1.0  # by which a demonstrated action is to lead, in the unit of values


class DqnTrainer(OffPolicyTrainer):
    Network = QNetwork
    _policy_optimizer = "q"

    settings: DqnSettings
    network: QNetwork
    target: QNetwork

    def keep_values(self, ratio: float) -> None:
        atoms, span, wider = (
            self.settings.atoms,
            self._span,
            self.scale.span(self.settings.value_range) / ratio,
        )
        for network in (self.network, self.target):
            if atoms == 1:
                torch._foreach_mul_(list(network.policy.parameters()), ratio)
            elif not np.allclose(wider, span, atol=0):
                network.move_atoms(*upload(widened(span, wider, atoms), network.support.device))

    def use_scale(self) -> None:
        super().use_scale()
        self._span = self.scale.span(self.settings.value_range)
        if (atoms := self.settings.atoms) > 1:
            low, high = self._span.tolist()
            for network in (self.network, self.target):
                torch.linspace(low, high, atoms, out=network.support)

    def exploration(self) -> dict[str, float]:
        return {"epsilon": 1.0 if self.warming_up else min(self.settings.epsilon.at(self.steps), 1.0)}

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        """Returns the value to learn [N, 1], or the probabilities of its distribution [N, atoms]."""
        after = self.target.atoms(batch.next_obs)
        best = self.network.best(
            self.network.atoms(batch.next_obs) if self.settings.double else after, batch.next_mask
        )
        after, reward, discount = _of_action(after, best), batch.reward[:, None], batch.discount[:, None]
        if self.settings.atoms == 1:
            return reward + discount * after
        return project(reward + discount * self.network.support, after.softmax(-1), self.network.support)

    def shortfall(self, atoms: Tensor, batch: Transitions) -> Tensor:
        """Returns by how much each action fails to lead all others by `MARGIN` (Hester et al. 2018, DQfD)."""
        q = self.network.expected(atoms)
        rivals = q + torch.full_like(q, MARGIN).scatter_(1, batch.discrete, 0.0)
        rivals = rivals if batch.mask is None else rivals.masked_fill(~batch.mask, ILLEGAL)
        return rivals.amax(1) - q.gather(1, batch.discrete)[:, 0]

    def imitation_loss(self, batch: Transitions) -> Tensor:
        return self.shortfall(self.network.atoms(batch.obs), batch).mean()

    def learn(self, batch: Transitions) -> Numbers:
        s, net = self.settings, self.network
        for network in (net, self.target) if s.noisy else ():
            network.set_noise(self._runner.draw(lambda _, rng: net.draw_noise(rng), self.rng, {}))
        target = self.targets(batch)
        taken = _of_action(atoms := net.atoms(batch.obs), batch.discrete[:, 0])
        q = net.expected(taken.detach())
        if s.atoms == 1:
            error = (taken - target)[:, 0]
            loss = self.value_loss(error, batch.weight)
        else:
            # The priority is the error of the mean, which is what a collector can work out too.
            error = q - target @ net.support
            loss = -(batch.weight * (target * taken.log_softmax(-1)).sum(-1)).mean()
        held = batch.imitation
        self.descend(
            loss if held is None else loss + (held * batch.weight * self.shortfall(atoms, batch)).mean()
        )
        return {
            "error": error,
            "value_loss": loss,
            "q": q.mean(),
            "grad_norm": self.optimizers["q"].grad_norm,
        }


def _of_action(atoms: Tensor, action: Tensor) -> Tensor:
    return atoms.gather(1, action.view(-1, 1, 1).expand(-1, 1, atoms.shape[2])).squeeze(1)
