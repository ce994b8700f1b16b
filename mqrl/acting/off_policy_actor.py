"""The actors of algorithms with a replay. They record no probabilities, and their floats lie in [-1, 1]."""

import numpy as np

from mqrl.acting.actor import Actor, Decision, Leaves, Mask, Misfits
from mqrl.acting.priorities import ValueUnits, first_priorities
from mqrl.errors import BadInput
from mqrl.wire.schema import all_finite
from mqrl.wire.tensors import Tensors, under

# The discrete part [B, parts] and the continuous part [B, floats]. A part that the space lacks may be None.
Action = tuple[np.ndarray | None, np.ndarray | None]


class OffPolicyActor(Actor):
    """Takes the best option and the tanh of each float, and explores by `epsilon` and `noise_scale`."""

    exploration: dict[str, float]  # what the trainer's method of that name returned for this version

    def load(self, acting: Tensors) -> None:
        self.forward.load(acting)
        self.units = ValueUnits.of(acting)
        self.exploration = {name: float(x) for name, x in under("orders.", acting).items() if not x.ndim}

    def act(self, obs: Leaves, mask: Mask, state: np.ndarray, *, deterministic: bool = False) -> Decision:
        if self.exploration.get("warming_up") and not deterministic:
            continuous = self.rng.uniform(-1, 1, (len(state), self._spec.continuous_size))
            return self._decision(self._any_legal(len(state), mask), continuous, state)
        return self._decision(*self.choose(self._head(obs), mask, deterministic), state)

    def choose(self, out: np.ndarray, mask: Mask, deterministic: bool) -> Action:
        """Turns the head's output [B, outputs] into actions. `mask` is true for the legal options."""
        scores, floats = out[:, self._logit_columns], np.tanh(out[:, self._continuous_columns])
        if not deterministic:
            at_random = self.rng.random((len(out), 1)) < self.exploration.get("epsilon", 0)
            scores = np.where(at_random, self.rng.random(scores.shape), scores)
            floats = floats + self.exploration.get("noise_scale", 0) * self.rng.standard_normal(floats.shape)
        return self._sample(scores, mask, True)[0], floats.clip(-1, 1)

    def value(self, obs: Leaves, mask: Mask, action: Action | None = None) -> np.ndarray:
        """Returns Q [B] of the given action, or else of the actor's own, in `units`."""
        raise BadInput(f"Only its trainer knows the values of {self.settings.name}, so this policy has none.")

    def annotate(self, arrays: Tensors) -> None:
        if "priority" in arrays:
            arrays["priority"] = first_priorities(arrays, self.settings, self.units, self.value)

    def misfits(self, arrays: Tensors, out: np.ndarray, deviations: float) -> Misfits | str:
        return "this run's exploration is not recorded"

    def _head(self, obs: Leaves) -> np.ndarray:
        out = self.forward(obs, np.zeros((len(obs[0]), 0), np.float32))[0]
        return out if all_finite(out) else np.nan_to_num(out, posinf=0, neginf=0)


class CriticActor(OffPolicyActor):
    """The parent of actors whose network has critics of whole actions."""

    def value(self, obs: Leaves, mask: Mask, action: Action | None = None) -> np.ndarray:
        count = len(obs[0])
        discrete, continuous = action or self.act(obs, mask, self.blank_state(count), deterministic=True)[1:3]
        one_hot = np.zeros((count, self._spec.logits), np.float32)
        np.put_along_axis(one_hot, self._spec.discrete_columns[:, 0] + discrete, 1, axis=1)
        return self.forward.q(
            obs, np.concatenate([one_hot, np.asarray(continuous)], axis=1, dtype=np.float32)
        )

    def noise_range(self, out: np.ndarray, deviations: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the lowest and highest floats that so many deviations of exploration would give."""
        raise NotImplementedError

    def misfits(self, arrays: Tensors, out: np.ndarray, deviations: float) -> Misfits | str:
        low, high = (-1, 1) if self.exploration["warming_up"] else self.noise_range(out, deviations)
        beyond = (arrays["real"] < low - self.TOLERANCE) | (arrays["real"] > high + self.TOLERANCE)
        return Misfits(np.asarray(beyond.any(axis=-1)), 0, "are further from its own than its noise goes")
