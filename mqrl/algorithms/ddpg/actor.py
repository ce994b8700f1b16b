"""The actor of `ddpg` and `td3`: a deterministic policy, with noise added to its floats."""

import math

import numpy as np

from mqrl.acting.actor import Decision, Leaves, Mask
from mqrl.acting.off_policy_actor import Action, CriticActor

OU_PULL = 0.15  # how fast Ornstein-Uhlenbeck noise returns to 0


class NoisyActor(CriticActor):
    def blank_state(self, count: int) -> np.ndarray:
        """Ornstein-Uhlenbeck noise is the actor's state, so that it starts from rest in each episode."""
        return np.zeros((count, self._spec.continuous_size if self.settings.noise == "ou" else 0), np.float32)

    def act(self, obs: Leaves, mask: Mask, state: np.ndarray, *, deterministic: bool = False) -> Decision:
        self._noise = state
        decision = super().act(obs, mask, state, deterministic=deterministic)
        return decision._replace(state=self._noise) if state.size else decision

    def choose(self, out: np.ndarray, mask: Mask, deterministic: bool) -> Action:
        continuous = np.tanh(out[:, self._continuous_columns])
        if not deterministic:
            self._noise = self._next_noise(continuous.shape)
            continuous = np.clip(continuous + self.exploration["noise_scale"] * self._noise, -1, 1)
        # Sampling from the softmax is what the Gumbel trick does in the learner, with a gradient.
        return self._sample(out[:, self._logit_columns], mask, deterministic)[0], continuous

    def noise_range(self, out: np.ndarray, deviations: float) -> tuple[np.ndarray, np.ndarray]:
        centre, reach = (
            np.tanh(out[..., self._continuous_columns]),
            deviations * self.exploration["noise_scale"],
        )
        return centre - reach, centre + reach

    def _next_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        if (kind := self.settings.noise) == "uniform":
            return self.rng.uniform(-1, 1, shape)
        normal = self.rng.standard_normal(shape, np.float32)
        if kind == "ou":  # scaled so that its deviation settles at 1, like the others'
            return (1 - OU_PULL) * self._noise + math.sqrt(1 - (1 - OU_PULL) ** 2) * normal
        return normal.clip(-2, 2) if kind == "clipped" else normal
