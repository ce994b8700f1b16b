"""The actor of the on-policy algorithms: categorical choices and Gaussian floats.

An actor with no network, which picks any legal action.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.actions import leaf_actions, to_env
from mqrl.acting.forward import Forward, NumpyForward
from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.sections import NetworkSettings
from mqrl.wire.schema import all_finite
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Decision(NamedTuple):
    action: list[np.ndarray]  # for the environments
    discrete: np.ndarray  # [B, choices]
    continuous: np.ndarray  # [B, reals]
    logp: np.ndarray  # [B]
    state: np.ndarray  # [B, H]


class Actor:
    def __init__(self, net_spec: NetworkSpec, forward: Forward, rng: np.random.Generator) -> None:
        self.net_spec = net_spec
        self.rng = rng
        self.settings: Any = net_spec.algo
        self._forward = forward
        self._spec = net_spec.env
        self._actions = leaf_actions(net_spec.env, net_spec.bounds)
        self._logit_columns = slice(net_spec.env.logits)
        self._real_columns = slice(net_spec.env.logits, net_spec.env.logits + net_spec.env.continuous_size)

    def load(self, acting: Tensors) -> None:
        self._forward.load(acting)
        log_std = acting.get(
            "log_std", np.zeros(self._spec.continuous_size, np.float32)
        )  # ars and alphazero have none
        self._std, self._log_peak = np.exp(log_std), -float((log_std + HALF_LOG_2PI).sum())

    def begin(self, rank: int, fleet: int) -> None:
        """Before each segment. This collector is number `rank` of the `fleet` that are alive."""

    def annotate(self, arrays: Tensors) -> None:
        """After each segment, to add what only the actor can work out."""

    def blank_state(self, count: int) -> np.ndarray:
        return np.zeros((count, self.net_spec.state_size), np.float32)

    def act(
        self,
        obs: Sequence[np.ndarray],
        mask: np.ndarray | None,
        state: np.ndarray,
        *,
        deterministic: bool = False,
    ) -> Decision:
        out, state = self._forward(obs, state)
        if not all_finite(out):
            # The learner refuses the NaN observation behind this. It must not spread to what follows.
            out, state = (np.nan_to_num(x, posinf=0, neginf=0) for x in (out, state))
        logits, continuous = out[:, self._logit_columns], out[:, self._real_columns]
        if self._spec.logits:
            discrete, logp = self._choose(logits, mask, deterministic)
        else:
            discrete, logp = np.zeros((len(out), 0), np.int64), np.zeros(len(out), np.float32)
        if self._spec.continuous_size and not deterministic:
            noise = self.rng.standard_normal(continuous.shape, np.float32)
            continuous = continuous + self._std * noise
            logp += self._log_peak - 0.5 * (noise * noise).sum(axis=1)
        return Decision(to_env(self._actions, discrete, continuous), discrete, continuous, logp, state)

    def _choose(
        self, logits: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        count = len(logits)
        if mask is not None:
            logits = np.where(mask, logits, -np.inf)
        if len(self._spec.discrete_sizes) > 1:
            padded = np.concatenate([logits, np.full((count, 1), -np.inf, np.float32)], axis=1)
            logits = padded[:, self._spec.discrete_columns].reshape(
                count * len(self._spec.discrete_sizes), -1
            )
        # Options go first: NumPy reduces across a few long rows much faster than along many short ones.
        scores = logits.T.astype(np.float64, order="C")
        scores -= np.maximum.reduce(scores)
        cumulative = np.add.accumulate(np.exp(scores))
        total = cumulative[-1]
        if deterministic:
            picked = scores.argmax(axis=0)
        else:
            # An illegal option adds nothing to the sum, so no draw can land on it.
            picked = (cumulative > self.rng.random(len(total)) * total).argmax(axis=0)
        logp = scores[picked, np.arange(len(total))] - np.log(total)
        return picked.reshape(count, -1), logp if len(logp) == count else logp.reshape(count, -1).sum(axis=1)


class RandomActor(Actor):
    def __init__(self, spec: EnvSpec, rng: np.random.Generator) -> None:
        net_spec = NetworkSpec.of(spec, NetworkSettings(encoder="mlp"))
        super().__init__(net_spec, NumpyForward(net_spec), rng)

    def load(self, acting: Tensors) -> None:
        pass

    def act(
        self,
        obs: Sequence[np.ndarray],
        mask: np.ndarray | None,
        state: np.ndarray,
        *,
        deterministic: bool = False,
    ) -> Decision:
        count, spec = len(state), self._spec
        logits = np.zeros((count, spec.logits), np.float32)
        discrete = self._choose(logits, mask, False)[0] if spec.logits else np.zeros((count, 0), np.int64)
        continuous = self.rng.uniform(-1, 1, (count, spec.continuous_size)).astype(np.float32)
        return Decision(
            to_env(self._actions, discrete, continuous),
            discrete,
            continuous,
            np.zeros(count, np.float32),
            state,
        )
