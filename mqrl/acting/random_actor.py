"""An actor with no network, which picks any legal action."""

from collections.abc import Sequence

import numpy as np

from mqrl.acting.actions import to_env
from mqrl.acting.actor import Actor, Decision
from mqrl.acting.forward import NumpyForward
from mqrl.acting.plan import Plan
from mqrl.config.parts import NetworkSettings
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors


class RandomActor(Actor):
    def __init__(self, spec: EnvSpec, rng: np.random.Generator) -> None:
        plan = Plan.of(spec, NetworkSettings(encoder="mlp"))
        super().__init__(plan, NumpyForward(plan), rng)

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
        choice = self._choose(logits, mask, False)[0] if spec.logits else np.zeros((count, 0), np.int64)
        real = self.rng.uniform(-1, 1, (count, spec.reals)).astype(np.float32)
        return Decision(to_env(self._actions, choice, real), choice, real, np.zeros(count, np.float32), state)
