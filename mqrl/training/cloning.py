"""How an on-policy actor-critic starts from demonstrations: it clones them, and then learns gently.

The demonstrations are cut into short windows. A window is a column of a `Batch`, so that masks, memory and
bootstrapping work as they do in an update.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from mqrl.nets.network import ActorCritic, is_acting
from mqrl.training import imitation
from mqrl.training.batch import Batch, batch_arrays
from mqrl.training.gpu.runner import Runner
from mqrl.training.interface import IMITATION_ROUNDS
from mqrl.training.optimizer import Optimizer
from mqrl.training.process_group import ALONE
from mqrl.training.returns import gae
from mqrl.wire.tensors import Tensors

if TYPE_CHECKING:
    from mqrl.training.on_policy import Trainer

WINDOW_STEPS, WINDOWS_AT_ONCE = 32, 64
MOST_ROWS, MOST_BYTES = 500_000, 1 << 30  # of a larger data set, an even sample is cloned
DECAY = 0.95  # of the critic's λ-returns
STRAY_SHARE = 0.05  # of a clone's discrete actions, which differ from the demonstrator's so that it explores
FIRST_PACE, GENTLE_STEPS = 0.1, 3000

_PER_STEP = ("choice", "real", "logp", "reward", "terminated", "truncated", "valid", "mask")


class Cloning:
    """Holds the demonstrations, or an even sample of them, and trains a network on them."""

    def __init__(self, trainer: "Trainer", rows: int) -> None:
        self._trainer, self._net_spec = trainer, trainer.network.inputs.net_spec
        row_bytes = sum(
            leaf.size * leaf.wire_dtype.itemsize for leaf in self._net_spec.env.observation.leaves
        )
        self._share, self._credit = min(MOST_ROWS, MOST_BYTES / row_bytes) / max(rows, 1), 0.0
        self._windows: list[Tensors] = []
        self._following: dict[int, int] = {}  # by window, the one in which its last episode goes on
        self._open: dict[tuple[int, int], int] = {}  # windows, by the stream and clock at which they go on

    def add(self, segment: Tensors) -> None:
        (stream, clock), length = segment["stream"].tolist(), len(segment["valid"])
        self._credit += self._share * length
        if self._credit <= 0:
            return
        self._credit -= length
        finals = np.concatenate([[0], segment["truncated"].cumsum()])
        for first in range(0, length, WINDOW_STEPS):
            end = min(first + WINDOW_STEPS, length)
            window = {name: segment[name][first:end] for name in _PER_STEP if name in segment}
            if not window["valid"].any():
                continue
            for n in range(len(self._net_spec.env.observation.leaves)):
                window[f"obs.{n}"] = segment[f"obs.{n}"][first : end + 1]
                window[f"final.{n}"] = segment[f"final.{n}"][finals[first] : finals[end]]
            window["state"] = np.zeros((1, self._net_spec.state_size), np.float32)
            if (before := self._open.pop((stream, clock + first), None)) is not None:
                self._following[before] = len(self._windows)
            if (window["valid"] & ~window["terminated"] & ~window["truncated"])[-1, 0]:
                self._open[stream, clock + end] = len(self._windows)
            self._windows.append(window)

    def train(self, round_: int, rng: np.random.Generator, reward_limit: float) -> dict[str, Tensor]:
        """Makes one round's gradient steps, and returns the numbers to chart."""
        trainer, net = self._trainer, self._trainer.network
        # The noise is the user's setting. Learned from a controller, it would shrink to nothing.
        trained = [(name, tensor) for name, tensor in net.named_parameters() if name != "log_std"]
        optimizer, runner = Optimizer(trained, imitation.MAX_GRAD_NORM), Runner(net.log_std.device)
        lr = imitation.rate(round_, IMITATION_ROUNDS, images=bool(self._net_spec.images))
        left = imitation.gradient_steps(sum(len(own["valid"]) for own in self._windows), IMITATION_ROUNDS)
        # Under this bonus, an option that is never demonstrated keeps its part of STRAY_SHARE.
        bonus = 1 / math.log((self._net_spec.env.discrete_sizes.max(initial=2) - 1) / STRAY_SHARE)
        while left > 0:
            chosen = rng.permutation(len(self._windows))[:WINDOWS_AT_ONCE].tolist()
            arrays = batch_arrays([self._windows[n] for n in chosen])
            arrays["reward"] = np.asarray(arrays["reward"]).clip(-reward_limit, reward_limit)
            batch = Batch.named(runner.tensors(arrays), ALONE, runner, arrays)
            target = self._value_targets(batch, chosen)
            parts = math.ceil(int(batch.valid.sum()) / imitation.MINIBATCH)
            for part, pick in batch.split(parts, rng, sequences=net.core is not None):
                now, left = trainer.evaluate(part), left - 1
                value_loss = part.mean(trainer.value_loss(now.value, pick(target)))
                optimizer.step(value_loss - part.mean(now.logp + bonus * now.entropy), lr)
        return {"imitation_loss": -part.mean(now.logp).detach(), "value_loss": value_loss.detach()}

    @torch.no_grad()
    def _value_targets(self, batch: Batch, chosen: list[int]) -> Tensor:
        """Returns the λ-returns [T, B]. It also hands each window's last memory on to the next."""
        net, now = self._trainer.network, self._trainer.evaluate(batch)
        if net.core:
            states = net.core.unroll(net.features(batch.obs)[batch.row], batch.state, batch.continues).cpu()
            for column, n in enumerate(chosen):
                if n in self._following:
                    last = len(self._windows[n]["valid"]) - 1
                    self._windows[self._following[n]]["state"][0] = states[last, column].numpy()
        discount = batch.discount(self._trainer.settings.gamma)
        return now.value + gae(batch.reward, discount, batch.continues, now.value, now.next_value, DECAY)


class Restraint:
    """Shortens a clone's first updates, while its critic learns what the clone's own play is worth.

    It takes back part of whatever an update did to the policy, and so works for any algorithm.
    """

    def __init__(self, network: ActorCritic) -> None:
        self.since = np.array(-1)  # the run's steps at its first update
        self._acting: list[Tensor] = [
            tensor for name, tensor in network.named_parameters() if is_acting(name)
        ]

    @contextmanager
    def around_update(self, steps: int) -> Iterator[None]:
        self.since[...] = steps if self.since < 0 else self.since
        pace = FIRST_PACE ** max(1 - (steps - int(self.since)) / GENTLE_STEPS, 0)
        before = [tensor.detach().clone() for tensor in self._acting] if pace < 1 else None
        yield
        if before:
            with torch.no_grad():
                torch._foreach_lerp_(self._acting, before, 1 - pace)
