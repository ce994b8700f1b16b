"""`ddpg` and `td3`, which differ only in their defaults. `actor` adds noise, and `trainer` learns."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from mqrl.acting.actor import Actor as Actor
from mqrl.acting.input_statistics import InputStatistics as InputStatistics
from mqrl.acting.network_spec import NetworkSpec as NetworkSpec
from mqrl.acting.rollout import Rollout as Rollout
from mqrl.acting.rollout import Sampler as Sampler
from mqrl.algorithms.ddpg.actor import NoisyActor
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
from mqrl.config.schedule import Schedule
from mqrl.envs.batch import EnvBatch as EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch as MultiAgentBatch
from mqrl.errors import BadInput as BadInput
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
from mqrl.wire.spaces import EnvSpec as EnvSpec
from mqrl.wire.tensors import Tensors as Tensors

if TYPE_CHECKING:
    from mqrl.nets.network import ActingNetwork as ActingNetwork
    from mqrl.training.interface import Trainable as Trainable
    from mqrl.training.off_policy import OffPolicyTrainer
    from mqrl.training.on_policy import Trainer as Trainer


class DdpgSettings(CriticSettings):
    name: str = redefault(CriticSettings, "name", "ddpg")
    critics: int = redefault(CriticSettings, "critics", 1)
    noise: Literal["normal", "clipped", "uniform", "ou"] = Field(
        "normal",
        description="Exploration: normal, normal cut at two deviations, uniform, Ornstein-Uhlenbeck.",
    )
    noise_scale: Schedule = Field(Schedule(start=0.2), description="Its size in half-ranges, or a schedule.")
    target_noise: float = Field(0.0, ge=0, description="Noise on a target's action, cut at 2.5 times this.")
    actor_every_minibatches: int = Field(
        1, ge=1, description="Gradient steps of the critics for each of the actor's."
    )
    bc_alpha: float | None = Field(None, gt=0, description="Imitate the data too; TD3+BC has 2.5.")


class Td3Settings(DdpgSettings):
    name: str = redefault(DdpgSettings, "name", "td3")
    prioritized: bool = redefault(DdpgSettings, "prioritized", False)
    critics: int = redefault(DdpgSettings, "critics", 2)
    target_noise: float = redefault(DdpgSettings, "target_noise", 0.2)
    actor_every_minibatches: int = redefault(DdpgSettings, "actor_every_minibatches", 2)
    target_every_minibatches: int = redefault(DdpgSettings, "target_every_minibatches", 2)


class Ddpg(OffPolicyAlgorithm):
    Settings = DdpgSettings
    Actor = NoisyActor
    family = "ddpg"
    network_settings = ("critics", "action_bounds")
    first_priorities = True

    def trainer_class(self) -> "type[OffPolicyTrainer]":
        from mqrl.algorithms.ddpg.trainer import DdpgTrainer

        return DdpgTrainer


class Td3(Ddpg):
    Settings = Td3Settings
