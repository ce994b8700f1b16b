"""The built-in algorithms' `[algo]` tables. They live here so that reading a config needs no torch."""

from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from mqrl.config.learning import LearningSettings, redefault
from mqrl.config.replay import DdpgSettings, DqnSettings, RainbowSettings, SacSettings, Td3Settings
from mqrl.config.schedule import Schedule


class AlgoSettings(LearningSettings):
    """What every on-policy algorithm has. Subclass it to give your own algorithm its settings."""

    value_lr_ratio: float = Field(4.0, gt=0, description="The critic's own weights learn this much faster.")
    scale_rewards: bool = Field(True, description="Learn values in units of their running magnitude.")


class ActorCriticSettings(AlgoSettings):
    epochs: int = Field(1, ge=1, le=1000, description="Passes over each batch.")
    minibatches: int = Field(1, ge=1, le=4096, description="Gradient steps a pass.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="The decay of GAE and of V-trace.")
    entropy: Schedule = Field(Schedule(start=0.005), description="The entropy bonus: a number or a schedule.")
    value_weight: float = Field(0.5, ge=0, description="The weight of the value loss.")


class PpoSettings(ActorCriticSettings):
    epochs: int = redefault(ActorCriticSettings, "epochs", 4)
    minibatches: int = redefault(ActorCriticSettings, "minibatches", 2)
    clip: float = Field(0.2, gt=0, description="How far an update may move an action's probability.")
    max_weight: float = Field(2.0, ge=1, description="The cap on the importance weight of lagged data.")


class ImpalaSettings(ActorCriticSettings):
    defaults: ClassVar[dict[str, Any]] = {"staleness": {"max_lag": 4}}

    name: str = redefault(ActorCriticSettings, "name", "impala")
    batch_steps: int = redefault(ActorCriticSettings, "batch_steps", 512)
    value_lr_ratio: float = redefault(ActorCriticSettings, "value_lr_ratio", 8.0)
    max_rho: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a step.")
    max_c: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a trace.")


class UnopenedSettings(AlgoSettings):
    """A user's algorithm, as seen by a process that need not import it."""

    model_config = ConfigDict(extra="allow")


BUILT_IN: dict[str, type[LearningSettings]] = {
    "ppo": PpoSettings,
    "impala": ImpalaSettings,
    "dqn": DqnSettings,
    "rainbow": RainbowSettings,
    "ddpg": DdpgSettings,
    "td3": Td3Settings,
    "sac": SacSettings,
}
