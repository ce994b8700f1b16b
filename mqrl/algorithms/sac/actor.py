"""The actor of `sac`: a Gaussian squashed by tanh. While it looks for a reward, it holds random actions."""

import numpy as np

from mqrl.acting.actor import Decision, Leaves, Mask
from mqrl.acting.off_policy_actor import Action, CriticActor

LOG_STD_RANGE = (-10.0, 2.0)
HELD_DEVIATION = 1.5  # before the tanh, so that held actions reach their bounds


class SquashedGaussianActor(CriticActor):
    """Its state is the action that it holds, and then the number of further steps for which it will."""

    def blank_state(self, count: int) -> np.ndarray:
        holds = self.settings.hold_steps > 1
        return np.zeros((count, self._spec.continuous_size + 1 if holds else 0), np.float32)

    def act(self, obs: Leaves, mask: Mask, state: np.ndarray, *, deterministic: bool = False) -> Decision:
        if self.exploration.get("holding") and state.size and not deterministic:
            state = self._held(state)
            return self._decision(None, state[:, :-1].copy(), state)
        return super().act(obs, mask, np.zeros_like(state), deterministic=deterministic)

    def choose(self, out: np.ndarray, mask: Mask, deterministic: bool) -> Action:
        mean, deviation = _gaussian(out)
        return None, np.tanh(
            mean if deterministic else mean + deviation * self.rng.standard_normal(mean.shape)
        )

    def noise_range(self, out: np.ndarray, deviations: float) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = _gaussian(out)
        return np.tanh(mean - deviations * deviation), np.tanh(mean + deviations * deviation)

    def _held(self, state: np.ndarray) -> np.ndarray:
        """Returns the next state, in which the copies whose action has run out have a new one.

        It lasts for n steps with a chance that falls as 1/n (after Dabney et al. 2020, "Temporally-extended
        epsilon-greedy exploration").
        """
        fresh = np.tanh(HELD_DEVIATION * self.rng.standard_normal(state[:, :-1].shape))
        odds = (1 / np.arange(1, self.settings.hold_steps + 1)).cumsum()
        further = odds.searchsorted(self.rng.random((len(state), 1)) * odds[-1])
        kept = state.copy()
        kept[:, -1] -= 1
        return np.where(kept[:, -1:] < 0, np.concatenate([fresh, further], axis=1, dtype=np.float32), kept)


def _gaussian(out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    half = out.shape[-1] // 2
    return out[..., :half], np.exp(out[..., half:].clip(*LOG_STD_RANGE))
