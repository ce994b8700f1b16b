"""The actor of `ddpg`, `td3` and `sac`. Its floats lie in [-1, 1], and its critics judge whole actions."""

import math
from collections.abc import Sequence

import numpy as np

from mqrl.acting.actions import to_env
from mqrl.acting.actor import Actor, Decision
from mqrl.acting.priorities import ValueUnits, first_priorities
from mqrl.config.algo import CriticSettings, DdpgSettings
from mqrl.wire.tensors import Tensors

LOG_STD_RANGE = (-10.0, 2.0)
OU_PULL = 0.15


class BoundedActor(Actor):
    settings: CriticSettings

    def load(self, acting: Tensors) -> None:
        self._forward.load(acting)
        self.units = ValueUnits.of(acting)
        self._warming_up = bool(acting["orders.warming_up"])
        self._noise_scale = float(acting.get("orders.noise_scale", 0))

    def blank_state(self, count: int) -> np.ndarray:
        """Ornstein-Uhlenbeck noise is the state, so that it starts from rest in each episode."""
        drifts = isinstance(self.settings, DdpgSettings) and self.settings.noise == "ou"
        return np.zeros((count, self._spec.continuous_size if drifts else 0), np.float32)

    def act(
        self,
        obs: Sequence[np.ndarray],
        mask: np.ndarray | None,
        state: np.ndarray,
        *,
        deterministic: bool = False,
    ) -> Decision:
        spec, count = self._spec, len(state)
        out = np.nan_to_num(self._forward(obs, state[:, :0])[0], posinf=0, neginf=0)
        logits, mean, log_std = np.split(out, [spec.logits, spec.logits + spec.continuous_size], axis=1)
        if deterministic:
            continuous = np.tanh(mean)
        elif self._warming_up:
            logits, continuous = np.zeros_like(logits), self.rng.uniform(-1, 1, mean.shape)
        elif isinstance(self.settings, DdpgSettings):
            noise = self._noise(self.settings.noise, mean.shape, state)
            continuous = np.clip(np.tanh(mean) + self._noise_scale * noise, -1, 1)
            state = noise if state.size else state
        else:
            continuous = np.tanh(
                mean + np.exp(log_std.clip(*LOG_STD_RANGE)) * self.rng.standard_normal(mean.shape)
            )
        # Sampling from the softmax is what the Gumbel trick does, in the learner, with a gradient.
        discrete = (
            self._choose(logits, mask, deterministic)[0] if spec.logits else np.zeros((count, 0), np.int64)
        )
        continuous = continuous.astype(np.float32)
        return Decision(
            to_env(self._actions, discrete, continuous),
            discrete,
            continuous,
            np.zeros(count, np.float32),
            state,
        )

    def value(
        self,
        obs: Sequence[np.ndarray],
        mask: np.ndarray | None,
        action: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        """The lowest critic's Q of the given (choice, real), or else of the actor's own action."""
        count = len(obs[0])
        discrete, continuous = action or self.act(obs, mask, self.blank_state(count), deterministic=True)[1:3]
        one_hot = np.zeros((count, self._spec.logits), np.float32)
        np.put_along_axis(one_hot, self._spec.discrete_columns[:, 0] + discrete, 1, axis=1)
        return self._forward.q(obs, np.concatenate([one_hot, continuous], axis=1, dtype=np.float32))

    def annotate(self, arrays: Tensors) -> None:
        if self.settings.uses_priorities:
            arrays["priority"] = first_priorities(arrays, self.settings, self.units, self.value)

    def _noise(self, kind: str, shape: tuple[int, ...], before: np.ndarray) -> np.ndarray:
        if kind == "uniform":
            return self.rng.uniform(-1, 1, shape)
        normal = self.rng.standard_normal(shape, np.float32)
        if kind == "ou":  # scaled so that its deviation settles at 1, like the others'
            return (1 - OU_PULL) * before + math.sqrt(1 - (1 - OU_PULL) ** 2) * normal
        return normal.clip(-2, 2) if kind == "clipped" else normal
