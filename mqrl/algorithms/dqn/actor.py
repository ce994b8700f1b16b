"""The actor of `dqn` and `rainbow`: greedy on Q, with an epsilon ladder or noisy weights."""

from collections.abc import Sequence

import numpy as np

from mqrl.acting.actions import to_env
from mqrl.acting.actor import Actor, Decision
from mqrl.acting.priorities import ValueUnits, first_priorities
from mqrl.config.algo import DqnSettings
from mqrl.wire.tensors import Tensors

NOISE = "_noise"  # `X_noise` is the scale of the noise on the tensor X


class QActor(Actor):
    settings: DqnSettings

    def load(self, acting: Tensors) -> None:
        self._acting = acting
        self._forward.load(acting)
        self.units = ValueUnits.of(acting)
        low, high = np.divide(self.settings.value_range or self.units.span, self.units.unit or 1)
        self._support = np.linspace(low, high, self.settings.atoms, dtype=np.float32)
        self._place = (0, 1)

    def begin(self, rank: int, fleet: int) -> None:
        self._place = (rank, fleet)
        if self.settings.noisy:
            self._forward.load(self._with_noise())

    def epsilons(self, count: int) -> np.ndarray:
        """Horgan et al. 2018, "Ape-X". Rungs are dealt out in turn, so each collector spans the ladder."""
        rank, fleet = self._place
        rungs = (np.arange(count) * fleet + rank) / max(count * fleet - 1, 1)
        powers: np.ndarray = float(self._acting["orders.epsilon"]) ** (
            1 + self.settings.epsilon_ladder * rungs
        )
        return powers

    def act(
        self,
        obs: Sequence[np.ndarray],
        mask: np.ndarray | None,
        state: np.ndarray,
        *,
        deterministic: bool = False,
    ) -> Decision:
        count, scores = len(state), np.nan_to_num(self._q(obs))
        if not deterministic:
            at_random = self.rng.random(count) < self.epsilons(count)
            scores = np.where(at_random[:, None], self.rng.random(scores.shape), scores)
        discrete = _legal(scores, mask).argmax(axis=1)[:, None]
        continuous = np.zeros((count, 0), np.float32)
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
        """Q of the given (choice, real), or else of the best legal action."""
        q = self._q(obs)
        values: np.ndarray = (
            _legal(q, mask).max(axis=1) if action is None else q[np.arange(len(q)), action[0][:, 0]]
        )
        return values

    def annotate(self, arrays: Tensors) -> None:
        if self.settings.uses_priorities:
            arrays["priority"] = first_priorities(arrays, self.settings, self.units, self.value)

    def _q(self, obs: Sequence[np.ndarray]) -> np.ndarray:
        s, count = self.settings, len(obs[0])
        out = self._forward(obs, self.blank_state(count))[0].reshape(
            count, self._spec.logits + s.dueling, s.atoms
        )
        if s.dueling:
            out = out[:, :1] + out[:, 1:] - out[:, 1:].mean(axis=1, keepdims=True)
        if s.atoms == 1:
            return out[..., 0]
        odds = np.exp(out - out.max(axis=-1, keepdims=True))
        q: np.ndarray = odds @ self._support / odds.sum(axis=-1)
        return q

    def _with_noise(self) -> Tensors:
        noisy = dict(self._acting)
        # Sorted, since tensors are loaded in no fixed order, and lockstep runs must repeat.
        for key in sorted(key for key in noisy if key.endswith(f".weight{NOISE}")):
            layer = key.removesuffix(f".weight{NOISE}")
            outer, inner = (factor_noise(self.rng, size) for size in noisy[f"{layer}.weight"].shape)
            for name, noise in ((f"{layer}.weight", np.outer(outer, inner)), (f"{layer}.bias", outer)):
                noisy[name] = noisy[name] + noisy[name + NOISE] * noise
        return noisy


def factor_noise(rng: np.random.Generator, size: int) -> np.ndarray:
    """One side of the factorised noise of Fortunato et al. 2018, "Noisy networks for exploration"."""
    normal = rng.standard_normal(size, np.float32)
    noise: np.ndarray = np.sign(normal) * np.sqrt(np.abs(normal))
    return noise


def _legal(scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return scores if mask is None else np.where(mask, scores, -np.inf)
