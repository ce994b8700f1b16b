"""The `[algo]` table of each built-in algorithm. They live here so that reading a config needs no torch."""

from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from mqrl.config.schedule import Schedule
from mqrl.config.section import Settings


class AlgoSettings(Settings):
    """What every algorithm has. Subclass it to give your own algorithm its settings."""

    staleness: ClassVar[dict[str, Any]] = {}
    """The algorithm's defaults for the `[staleness]` table."""

    name: str = Field("ppo", description="`ppo`, `impala`, or an import path.")
    gamma: float = Field(0.99, ge=0, le=1, description="The discount.")
    lr: Schedule = Field(Schedule(start=1e-3), description="Adam's learning rate: a number or a schedule.")
    value_lr_ratio: float = Field(4.0, gt=0, description="The critic's own weights learn this much faster.")
    batch_steps: int = Field(1024, ge=1, le=2**26, description="Env steps an update; at least one segment.")
    max_grad_norm: float = Field(0.5, gt=0, description="Longer gradients are scaled down to this norm.")
    scale_rewards: bool = Field(True, description="Learn values in units of their running magnitude.")
    clip_rewards: float | None = Field(None, gt=0, description="Learn from rewards cut to ± this.")


class ActorCriticSettings(AlgoSettings):
    epochs: int = Field(1, ge=1, le=1000, description="Passes over each batch.")
    minibatches: int = Field(1, ge=1, le=4096, description="Gradient steps a pass.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="The decay of GAE and of V-trace.")
    entropy: Schedule = Field(Schedule(start=0.005), description="The entropy bonus: a number or a schedule.")
    value_weight: float = Field(0.5, ge=0, description="The weight of the value loss.")


class PpoSettings(ActorCriticSettings):
    epochs: int = Field(4, ge=1, le=1000, description="Passes over each batch.")
    minibatches: int = Field(2, ge=1, le=4096, description="Gradient steps a pass.")
    clip: float = Field(0.2, gt=0, description="How far an update may move an action's probability.")
    max_weight: float = Field(2.0, ge=1, description="The cap on the importance weight of lagged data.")


class ImpalaSettings(ActorCriticSettings):
    name: str = Field("impala", description="`ppo`, `impala`, or an import path.")
    batch_steps: int = Field(512, ge=1, le=2**26, description="Env steps an update; at least one segment.")
    value_lr_ratio: float = Field(8.0, gt=0, description="The critic's own weights learn this much faster.")
    max_rho: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a step.")
    max_c: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a trace.")

    staleness: ClassVar[dict[str, Any]] = {"max_lag": 4}


class UnopenedSettings(AlgoSettings):
    """A user's algorithm, as seen by a process that need not import it."""

    model_config = ConfigDict(extra="allow")


BUILT_IN: dict[str, type[AlgoSettings]] = {"ppo": PpoSettings, "impala": ImpalaSettings}
