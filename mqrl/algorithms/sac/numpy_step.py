"""The gradient step of `sac` in the usual case, an MLP on a CPU, by `numpy_maths.py` and on two cores.

The second core works out the targets, and then the actor's gradients. Meanwhile this one steps the critics.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mqrl.algorithms.sac import numpy_maths
from mqrl.config.settings import Config
from mqrl.training import second_core
from mqrl.training.demo_replay import FIRST_REACH
from mqrl.training.off_policy import Transitions
from mqrl.training.optimizer import Rate
from mqrl.training.replay_trainer import Numbers
from mqrl.wire.tensors import Tensors

if TYPE_CHECKING:
    from mqrl.algorithms.sac.trainer import SacTrainer


def suits(config: Config, device: torch.device) -> bool:
    """Returns whether the settings ask for nothing but ReLU in float32, on one thread of a CPU."""
    learner = config.learner
    plain = learner.precision != "bfloat16" and not learner.compile and (learner.threads or 1) == 1
    return device.type == "cpu" and plain and config.network.activation == "relu"


class NumpyStep:
    """Does what `SacTrainer.learn` does with `algo.simultaneous`, on the memory of the same weights."""

    def __init__(self, trainer: "SacTrainer", config: Config) -> None:
        net: Any = trainer.network
        layers = [*net.encoder.mlp[::2], net.policy]
        self._trainer, self._policy_depth, self._critic_depth = trainer, len(layers), len(net.critic.weights)
        self._policy = _named(
            "policy", [each.weight.T[None] for each in layers], [each.bias for each in layers]
        )
        self._policy["log_temperature"] = net.log_temperature.detach().numpy()
        self._critic, self._target = (
            _named("critic", own.weights, own.biases)
            | {name: buffer.numpy() for name, buffer in own.named_buffers()}
            | {"layer_norm": np.array(config.network.layer_norm)}
            for own in (net.critic, trainer.target.critic)
        )
        work = trainer.settings.minibatch_size * sum(weight.numel() for weight in net.critic.weights)
        self._start = second_core.SecondCore().start if second_core.pays(config, work) else second_core.finish
        self._climb: tuple[Callable[[], Tensors], Rate] | None = None  # a step of the actor's, under way

    def learn(self, batch: Transitions) -> Numbers:
        trainer, s, net = self._trainer, self._trainer.settings, self._trainer.network
        obs, next_obs = (net.inputs(leaves)[0].numpy() for leaves in (batch.obs, batch.next_obs))
        after = {"obs": next_obs, "reward": batch.reward.numpy(), "discount": batch.discount.numpy()}
        after["noise"] = trainer.normal(batch.continuous).numpy()
        numbers = self.settle()
        targets = self._start(numpy_maths.targets, self._policy | self._target | after)
        if trainer.variant == "actor too":
            now = {"obs": obs, "noise": trainer.normal(batch.continuous).numpy()}
            if batch.imitation is not None:
                pull = batch.imitation.numpy() / FIRST_REACH
                now |= {"cloned": trainer.cloned_action(batch).numpy(), "pull": pull}
            elif trainer.demos:  # the hold has ended, but a part must always get the same arrays
                now |= {"cloned": batch.continuous.numpy(), "pull": np.zeros(len(obs), np.float32)}
            climb = self._start(numpy_maths.actor_gradients, self._policy | self._critic | now)
            self._climb = climb, trainer.at(s.lr)
        taken = {"obs": obs, "action": batch.continuous.numpy(), "weight": batch.weight.numpy()}
        taken["huber_threshold"] = np.asarray(trainer.huber_threshold if s.loss == "huber" else np.inf, "f4")
        found = _tensors(numpy_maths.critic_gradients(self._critic | taken, targets))
        names = [f"{kind}.{n}" for kind in ("weight", "bias") for n in range(self._critic_depth)]
        trainer.optimizers["critic"].apply([found.pop(name) for name in names], trainer.at(s.critic_lr))
        net.keep_unit_weights("critic")
        return numbers | found | {"grad_norm": trainer.optimizers["critic"].grad_norm}

    def settle(self) -> Numbers:
        """Finishes the actor's step, if one is under way. Returns its numbers."""
        if self._climb is None:
            return {}
        (climb, lr), self._climb = self._climb, None
        trainer, found = self._trainer, _tensors(climb())
        gradients = [found["entropy"] - trainer.target_entropy]
        for n in range(self._policy_depth):
            gradients += [found.pop(f"weight.{n}")[0].T, found.pop(f"bias.{n}")[0, 0]]
        trainer.optimizers["actor"].apply(gradients, lr)
        trainer.network.keep_unit_weights("actor")
        return {name: number.clone() for name, number in found.items()}


def _named(name: str, weights: Iterable[Tensor], biases: Iterable[Tensor]) -> Tensors:
    """Returns views of an MLP's tensors, by the names that `NumpyMlp` reads."""
    kinds = {"weight": weights, "bias": biases}
    return {f"{name}.{k}.{n}": t.detach().numpy() for k, own in kinds.items() for n, t in enumerate(own)}


def _tensors(arrays: Tensors) -> Numbers:
    return {name: torch.from_numpy(np.asarray(array)) for name, array in arrays.items()}
