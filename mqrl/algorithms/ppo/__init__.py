"""`ppo`: proximal policy optimisation. Its update is in `trainer`."""

from typing import TYPE_CHECKING

from pydantic import Field

from mqrl.acting.actor import Actor as Actor
from mqrl.acting.input_statistics import InputStatistics as InputStatistics
from mqrl.acting.network_spec import NetworkSpec as NetworkSpec
from mqrl.acting.rollout import Rollout as Rollout
from mqrl.acting.rollout import Sampler as Sampler
from mqrl.algorithms.interface import Algorithm
from mqrl.algorithms.interface import OffPolicyAlgorithm as OffPolicyAlgorithm
from mqrl.algorithms.interface import Run as Run
from mqrl.algorithms.interface import ValueFunction as ValueFunction
from mqrl.config.algo import (
    ActorCriticSettings,
    redefault,
)
from mqrl.config.algo import AlgoSettings as AlgoSettings
from mqrl.config.algo import CriticSettings as CriticSettings
from mqrl.config.algo import LearningSettings as LearningSettings
from mqrl.config.algo import RateSettings as RateSettings
from mqrl.config.algo import ReplaySettings as ReplaySettings
from mqrl.config.packages import require as require
from mqrl.config.schedule import Schedule as Schedule
from mqrl.config.sections import SAMPLED_SELF_PLAY_DEFAULTS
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
    from mqrl.training.off_policy import OffPolicyTrainer as OffPolicyTrainer
    from mqrl.training.on_policy import Trainer


class PpoSettings(ActorCriticSettings):
    epochs: int = redefault(ActorCriticSettings, "epochs", 4)
    minibatches: int = redefault(ActorCriticSettings, "minibatches", 2)
    clip: float = Field(0.2, gt=0, description="How far an update may move an action's probability.")


class Ppo(Algorithm):
    Settings = PpoSettings
    self_play_defaults = SAMPLED_SELF_PLAY_DEFAULTS

    def trainer_class(self) -> "type[Trainer]":
        from mqrl.algorithms.ppo.trainer import PpoTrainer

        return PpoTrainer
