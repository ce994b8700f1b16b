"""`sac`: soft actor-critic. Here are its settings and its actor, and its update is in `trainer`."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from mqrl.acting.off_policy_actor import Action, CriticActor
from mqrl.algorithms.interface import Facts, Fitted, OffPolicyAlgorithm
from mqrl.config.algo import CriticSettings, redefault
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

if TYPE_CHECKING:
    from mqrl.training.off_policy import OffPolicyTrainer


LOG_STD_RANGE = (-10.0, 2.0)


class SacSettings(CriticSettings):
    name: str = redefault(CriticSettings, "name", "sac")
    prioritized: bool = redefault(CriticSettings, "prioritized", False)
    n_steps: int = redefault(CriticSettings, "n_steps", 1)
    temperature: float = Field(0.2, gt=0, description="Entropy's first weight, against scaled rewards.")
    target_entropy: float | None = Field(None, description="auto is -1 for each dimension of the action.")


class SquashedGaussianActor(CriticActor):
    """Draws from a Gaussian whose mean and log-deviation the network gives, and squashes that by tanh."""

    def choose(self, out: np.ndarray, mask: np.ndarray | None, deterministic: bool) -> Action:
        mean, deviation = _gaussian(out)
        return None, np.tanh(
            mean if deterministic else mean + deviation * self.rng.standard_normal(mean.shape)
        )

    def noise_range(self, out: np.ndarray, deviations: float) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = _gaussian(out)
        return np.tanh(mean - deviations * deviation), np.tanh(mean + deviations * deviation)


class Sac(OffPolicyAlgorithm):
    Settings = SacSettings
    Actor = SquashedGaussianActor
    family = "sac"
    network_settings = ("critics", "action_bounds")
    fixed_settings = (*OffPolicyAlgorithm.fixed_settings, "temperature")
    first_priorities = True

    def fitted_defaults(self, facts: Facts) -> dict[str, Fitted]:
        return {"network.hidden": Fitted([512, 512], "the learner will have a GPU")} if facts.gpu else {}

    def check_spaces(self, spec: EnvSpec) -> None:
        if spec.logits:
            one_discrete = len(spec.discrete_sizes) == 1 and not spec.continuous_size
            other = "dqn, td3 or ppo" if one_discrete else "td3 or ppo"
            raise BadInput(f"sac needs Box actions, not {spec.action!s:.300}. Use --algo {other}.")
        super().check_spaces(spec)

    def outputs(self, spec: EnvSpec) -> int:
        return 2 * spec.continuous_size

    def trainer_class(self) -> "type[OffPolicyTrainer]":
        from mqrl.algorithms.sac.trainer import SacTrainer

        return SacTrainer


def _gaussian(out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, log_std = np.split(out, 2, axis=-1)
    return mean, np.exp(log_std.clip(*LOG_STD_RANGE))
