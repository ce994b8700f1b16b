"""`sac`: soft actor-critic. Here are its settings and its actor, and its update is in `trainer`."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from mqrl.acting.actor import Actor as Actor
from mqrl.acting.input_statistics import InputStatistics as InputStatistics
from mqrl.acting.network_spec import NetworkSpec as NetworkSpec
from mqrl.acting.off_policy_actor import Action, CriticActor
from mqrl.acting.rollout import Rollout as Rollout
from mqrl.acting.rollout import Sampler as Sampler
from mqrl.algorithms.interface import Algorithm as Algorithm
from mqrl.algorithms.interface import OffPolicyAlgorithm
from mqrl.algorithms.interface import Run as Run
from mqrl.algorithms.interface import ValueFunction as ValueFunction
from mqrl.config.algo import ActorCriticSettings as ActorCriticSettings
from mqrl.config.algo import AlgoSettings as AlgoSettings
from mqrl.config.algo import (
    CriticSettings,
    redefault,
)
from mqrl.config.algo import LearningSettings as LearningSettings
from mqrl.config.algo import RateSettings as RateSettings
from mqrl.config.algo import ReplaySettings as ReplaySettings
from mqrl.config.packages import require as require
from mqrl.config.schedule import Schedule as Schedule
from mqrl.envs.batch import EnvBatch as EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch as MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyMapping as PolicyMapping
from mqrl.multiagent.mapping import matching as matching
from mqrl.wire.multiagent import JOINT as JOINT
from mqrl.wire.multiagent import Bounds as Bounds
from mqrl.wire.multiagent import MultiAgentSchema as MultiAgentSchema
from mqrl.wire.multiagent import TableSchema as TableSchema
from mqrl.wire.schema import BOOL as BOOL
from mqrl.wire.schema import F32 as F32
from mqrl.wire.schema import F64 as F64
from mqrl.wire.schema import I64 as I64
from mqrl.wire.schema import Layout as Layout
from mqrl.wire.schema import Schema as Schema
from mqrl.wire.schema import SummarySchema as SummarySchema
from mqrl.wire.schema import size_of as size_of
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors as Tensors

if TYPE_CHECKING:
    from mqrl.nets.network import ActingNetwork as ActingNetwork
    from mqrl.training.interface import Trainable as Trainable
    from mqrl.training.off_policy import OffPolicyTrainer
    from mqrl.training.on_policy import Trainer as Trainer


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
