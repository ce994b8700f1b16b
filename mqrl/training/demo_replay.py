"""How a trainer with a replay learns from demonstrations.

It clones them, and fits its critics to them. From then on they are half of each minibatch (Ball et al. 2023,
"Efficient online reinforcement learning with offline data"). They show nothing of what other actions are
worth, so at first the policy is also held near them. That hold loosens as its own steps come in.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.algo import ReplaySettings
from mqrl.training import imitation
from mqrl.training.gpu.runner import Runner
from mqrl.training.interface import IMITATION_ROUNDS
from mqrl.training.optimizer import Optimizer
from mqrl.training.replay.buffer import Replay, Sample

if TYPE_CHECKING:
    from mqrl.training.off_policy import OffPolicyTrainer

CLONING_ROUNDS = 4  # the others fit the critics
MOST_CRITIC_STEPS = 1000
LONG_RETURNS = 8  # steps, while the policy is still the demonstrator
FIRST_REACH = 0.03  # how far the critics may move an action from that of the clone, in half-ranges
# Once its own steps come in, that reach grows by itself every so many gradient steps, and also doubles.
GROWTH_STEPS, DOUBLING_STEPS = 250, 1500
LEAST_HOLD = 2**-12  # most of the critics' gradients are far below their mean, so even a slight pull holds
NEAR_BOUND = 0.98


@dataclass(frozen=True)
class MixedSample(Sample):
    """A minibatch whose first steps are the run's own, and in `row`. The rest are demonstrated."""

    imitation: np.ndarray | None  # [N], how firmly the policy is held to each action


class DemoReplay(Replay):
    """A replay that holds all the demonstrations for good. It is not saved, as the store has them."""

    def __init__(self, trainer: "OffPolicyTrainer", net_spec: NetworkSpec, rows: int) -> None:
        self._usual: ReplaySettings = trainer.settings.for_demonstrations(rows)
        super().__init__(net_spec, self._usual)
        self._trainer, self._has_images = trainer, bool(net_spec.images)

    @property
    def hold(self) -> float:
        """How firmly the policy is held to the demonstrations, from 1 down to 0. Offline it stays at 1."""
        steps = (
            0.0
            if self._usual.offline
            else float(self._trainer.counts["trained"]) / self._usual.minibatch_size
        )
        hold: float = 0.5 ** (steps / DOUBLING_STEPS) / (1 + steps / GROWTH_STEPS)
        return hold if hold >= LEAST_HOLD else 0.0

    def minibatch(self, size: int, draw: Callable[[int], Sample], rng: np.random.Generator) -> MixedSample:
        """Returns demonstrated steps, and up to as many that `draw` takes from the run's own replay."""
        replay = self._trainer.replay
        self.reward_limit, self.reward_unit = replay.reward_limit, replay.reward_unit
        count = min(size // 2, int(replay.extents[:, 1].min()))
        shown, hold = self.sample(size - count, rng, 0.0), self.hold
        # An actor is held to its clone in its own states too, where its critics mislead it most.
        holds = [hold * ("critic" in self._trainer.optimizers), hold * size / (size - count)]
        held = np.repeat(np.array(holds, np.float32), [count, size - count]) if hold else None
        if not count:
            return MixedSample(**vars(replace(shown, row=shown.row[:0])), imitation=held)
        own = draw(count)
        shown = replace(shown, row=shown.row[:0], weight=shown.weight * own.weight.mean())
        joined = {name: _joined(value, getattr(shown, name)) for name, value in vars(own).items()}
        return MixedSample(**joined, imitation=held)

    def imitate(self, round_: int) -> Mapping[str, Tensor]:
        """Makes one round's gradient steps: of cloning at first, and then the trainer's usual ones."""
        trainer, s = self._trainer, self._usual
        if round_ < CLONING_ROUNDS:
            return self._clone(round_)
        earned = min(self.steps * s.samples_per_step / s.minibatch_size, MOST_CRITIC_STEPS)
        self._settings = s.model_copy(update={"n_steps": max(s.n_steps, LONG_RETURNS)})
        numbers, clone = dict[str, Tensor](), {name: tensor.detach().clone() for name, tensor in self._policy}
        for _ in range(math.ceil(earned / (IMITATION_ROUNDS - CLONING_ROUNDS))):
            numbers |= trainer.gradient_step(trainer.rng)
            trainer.counts["gradient_steps"] += 1
        self._settings = s
        numbers |= trainer.settle()
        if "critic" in trainer.optimizers:  # which as yet can only mislead the policy
            trainer.network.load_state_dict(clone, strict=False)
        return numbers

    @property
    def _policy(self) -> list[tuple[str, Tensor]]:
        return [
            pair for pair in self._trainer.network.named_parameters() if not pair[0].startswith("critic.")
        ]

    def _clone(self, round_: int) -> Mapping[str, Tensor]:
        from mqrl.training.off_policy import Transitions

        trainer, net = self._trainer, self._trainer.network
        optimizer, runner = Optimizer(self._policy, imitation.MAX_GRAD_NORM), Runner(net.policy.weight.device)
        lr = imitation.rate(round_, CLONING_ROUNDS, images=self._has_images)
        for _ in range(imitation.gradient_steps(self.steps, CLONING_ROUNDS)):
            sample = self.sample(imitation.MINIBATCH, trainer.rng, 0.0)
            if (loss := trainer.imitation_loss(Transitions.named(runner.tensors(sample.arrays())))) is None:
                return {}
            optimizer.step(loss, lr)
        trainer.target.load_state_dict(net.state_dict())
        assert loss is not None
        return {"imitation_loss": loss.detach()}


def held_near(action: Tensor, greedy: Tensor, cloned: Tensor, hold: Tensor) -> None:
    """Adds a pull towards the `cloned` action to the gradient that the critics will give `action` [N, A].

    It is as strong as theirs where the `greedy` action is `FIRST_REACH / hold` away, at any scale.
    """
    pull = (greedy.detach() - cloned) * (hold[:, None] / FIRST_REACH)
    action.register_hook(lambda gradient: torch.addcmul(gradient, gradient.square().mean().sqrt(), pull))


def squashed_error(raw: Tensor, demonstrated: Tensor) -> Tensor:
    """Returns the mean squared error of floats [N, A] under tanh, which never quite reach their bounds."""
    return (raw.tanh() - demonstrated.clamp(-NEAR_BOUND, NEAR_BOUND)).square().sum(1).mean()


def _joined(own: Any, shown: Any) -> Any:
    if isinstance(own, list):
        return [np.concatenate(pair) for pair in zip(own, shown, strict=True)]
    return None if own is None else np.concatenate([own, shown])
