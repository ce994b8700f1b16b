"""The actor of `dqn` and `rainbow`: greedy on Q, with held random actions and noisy weights."""

import math

import numpy as np

from mqrl.acting.actor import Decision, Leaves, Mask, Misfits
from mqrl.acting.forward import Forward, expected
from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.off_policy_actor import Action, OffPolicyActor
from mqrl.algorithms.dqn.holds import Holds
from mqrl.wire.tensors import Tensors

NOISE = "_noise"  # `X_noise` is the scale of the noise on the tensor X


class QActor(OffPolicyActor):
    def __init__(self, net_spec: NetworkSpec, forward: Forward, rng: np.random.Generator) -> None:
        super().__init__(net_spec, forward, rng)
        self._holds = Holds(self.settings.hold_steps, self._spec.logits)

    def load(self, acting: Tensors) -> None:
        super().load(acting)
        low, high = np.divide(self.settings.value_range or self.units.span, self.units.unit or 1)
        self._support = np.linspace(low, high, self.settings.atoms, dtype=np.float32)
        self._acting, self._place = acting, (0, 1)

    def begin(self, rank: int, fleet: int) -> None:
        self._place = (rank, fleet)
        if self.settings.noisy:
            self.forward.load(self._with_noise())

    def epsilons(self, count: int) -> np.ndarray:
        """Returns each environment's share of random actions (Horgan et al. 2018, "Ape-X").

        The ladder's rungs are dealt out to the collectors in turn, so that each spans the whole of it.
        """
        rank, fleet = self._place
        rungs = (np.arange(count) * fleet + rank) / max(count * fleet - 1, 1)
        powers: np.ndarray = self.exploration["epsilon"] ** (1 + self.settings.epsilon_ladder * rungs)
        return powers

    def blank_state(self, count: int) -> np.ndarray:
        """A random action that is being held is the actor's state, so that it ends with its episode."""
        return np.zeros((count, self._holds.state_size), np.float32)

    def act(self, obs: Leaves, mask: Mask, state: np.ndarray, *, deterministic: bool = False) -> Decision:
        action = _legal(self._q(self._head(obs)), mask).argmax(axis=1)
        if not deterministic:
            epsilons = self.epsilons(self.rows[1])[self.rows[0]] if self.rows else self.epsilons(len(action))
            action, state = self._holds.explore(action, epsilons, mask, state, self.rng)
        return self._decision(action, None, state)

    def value(self, obs: Leaves, mask: Mask, action: Action | None = None) -> np.ndarray:
        return _of_action(self._q(self._head(obs)), mask, action and action[0])

    def misfits(self, arrays: Tensors, out: np.ndarray, deviations: float) -> Misfits | str:
        if self.settings.noisy:
            return "the noise on this run's weights is not recorded"
        q, mask = self._q(out), arrays.get("mask")
        greedy = np.isclose(_of_action(q, mask, arrays["choice"]), _of_action(q, mask, None), 1e-4, 1e-4)
        # No environment explores more than the one at the top of the ladder.
        strays, expected, earlier = self._holds.count_once(~greedy, arrays, self.exploration["epsilon"])
        allowed = earlier + expected + deviations * math.sqrt(expected) + 3 * (expected > 0)
        return Misfits(strays, allowed, "are not greedy" + ", not counting repeats" * bool(earlier))

    def _q(self, out: np.ndarray) -> np.ndarray:
        """Turns the head's output [..., outputs] into Q [..., actions]."""
        s = self.settings
        out = out.reshape(*out.shape[:-1], self._spec.logits + s.dueling, s.atoms)
        if s.dueling:
            out = out[..., :1, :] + out[..., 1:, :] - out[..., 1:, :].mean(axis=-2, keepdims=True)
        return out[..., 0] if s.atoms == 1 else expected(out, self._support)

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
    """Draws one side of the factorised noise of Fortunato et al. 2018, "Noisy networks for exploration"."""
    normal = rng.standard_normal(size, np.float32)
    noise: np.ndarray = np.sign(normal) * np.sqrt(np.abs(normal))
    return noise


def _of_action(q: np.ndarray, mask: Mask, action: np.ndarray | None) -> np.ndarray:
    """Returns Q of each action [..., 1], or with none given, of the best legal one."""
    if action is None:
        return np.asarray(_legal(q, mask).max(axis=-1))
    return np.take_along_axis(q, action.astype(np.int64), axis=-1)[..., 0]


def _legal(scores: np.ndarray, mask: Mask) -> np.ndarray:
    return scores if mask is None else np.where(mask, scores, -np.inf)
