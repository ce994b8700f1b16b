"""The actor of the on-policy algorithms: categorical choices and Gaussian floats."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.actions import leaf_actions, to_env
from mqrl.acting.forward import Forward
from mqrl.acting.plan import Plan
from mqrl.wire.form import all_finite
from mqrl.wire.tensors import Tensors

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Decision(NamedTuple):
    action: list[np.ndarray]  # for the environments
    choice: np.ndarray  # [B, choices]
    real: np.ndarray  # [B, reals]
    logp: np.ndarray  # [B]
    state: np.ndarray  # [B, H]


class Actor:
    def __init__(self, plan: Plan, forward: Forward, rng: np.random.Generator) -> None:
        self.plan = plan
        self.rng = rng
        self.settings: Any = plan.algo
        self._forward = forward
        self._spec = plan.spec
        self._actions = leaf_actions(plan.spec, plan.bounds)
        self._logit_columns = slice(plan.spec.logits)
        self._real_columns = slice(plan.spec.logits, plan.spec.logits + plan.spec.reals)

    def load(self, acting: Tensors) -> None:
        self._forward.load(acting)
        log_std = acting.get("log_std", np.zeros(self._spec.reals, np.float32))  # ars and alphazero have none
        self._std, self._log_peak = np.exp(log_std), -float((log_std + HALF_LOG_2PI).sum())

    def begin(self, rank: int, fleet: int) -> None:
        """Before each segment. This collector is number `rank` of the `fleet` that are alive."""

    def annotate(self, arrays: Tensors) -> None:
        """After each segment, to add what only the actor can work out."""

    def blank_state(self, count: int) -> np.ndarray:
        return np.zeros((count, self.plan.state_size), np.float32)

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
        logits, real = out[:, self._logit_columns], out[:, self._real_columns]
        if self._spec.logits:
            choice, logp = self._choose(logits, mask, deterministic)
        else:
            choice, logp = np.zeros((len(out), 0), np.int64), np.zeros(len(out), np.float32)
        if self._spec.reals and not deterministic:
            noise = self.rng.standard_normal(real.shape, np.float32)
            real = real + self._std * noise
            logp += self._log_peak - 0.5 * (noise * noise).sum(axis=1)
        return Decision(to_env(self._actions, choice, real), choice, real, logp, state)

    def _choose(
        self, logits: np.ndarray, mask: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        count = len(logits)
        if mask is not None:
            logits = np.where(mask, logits, -np.inf)
        if len(self._spec.choices) > 1:
            padded = np.concatenate([logits, np.full((count, 1), -np.inf, np.float32)], axis=1)
            logits = padded[:, self._spec.choice_columns].reshape(count * len(self._spec.choices), -1)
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
