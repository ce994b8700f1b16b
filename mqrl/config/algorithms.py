"""The built-in algorithms' `[algo]` tables. They live here so that reading a config needs no torch."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from mqrl.config.learning import LearningSettings, Sends, redefault
from mqrl.config.replay import (
    AlphaZeroSettings,
    DdpgSettings,
    DqnSettings,
    MaddpgSettings,
    RainbowSettings,
    SacSettings,
    Td3Settings,
)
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


class ImpalaSettings(ActorCriticSettings):
    defaults: ClassVar[dict[str, Any]] = {"staleness": {"max_lag": 4}}

    name: str = redefault(ActorCriticSettings, "name", "impala")
    batch_steps: int = redefault(ActorCriticSettings, "batch_steps", 512)
    value_lr_ratio: float = redefault(ActorCriticSettings, "value_lr_ratio", 8.0)
    max_rho: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a step.")
    max_c: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a trace.")


class A3cSettings(AlgoSettings):
    _sends: ClassVar[Sends] = "gradients"
    defaults: ClassVar[dict[str, Any]] = {"staleness": {"max_lag": 8}}

    name: str = redefault(AlgoSettings, "name", "a3c")
    batch_steps: int = redefault(AlgoSettings, "batch_steps", 1)
    gradients: int = Field(1, ge=1, le=4096, description="Full segments whose gradients an update averages.")
    gae_lambda: float = redefault(ActorCriticSettings, "gae_lambda", 0.95)
    entropy: Schedule = redefault(ActorCriticSettings, "entropy", Schedule(start=0.005))
    value_weight: float = redefault(ActorCriticSettings, "value_weight", 0.5)

    def least_batch(self, segment_size: int) -> int:
        return max(self.batch_steps, self.gradients * segment_size)


class ArsSettings(LearningSettings):
    """An update is a generation, whatever `batch_steps` says."""

    _sends: ClassVar[Sends] = "returns"
    defaults: ClassVar[dict[str, Any]] = {
        "network": {"hidden": []},
        "eval": {"episodes": 20, "every_s": 2.0},
    }

    name: str = redefault(LearningSettings, "name", "ars")
    gamma: float = redefault(LearningSettings, "gamma", 1.0)
    optimizer: Literal["adam", "rmsprop", "sgd"] = redefault(LearningSettings, "optimizer", "sgd")
    lr: Schedule = redefault(LearningSettings, "lr", Schedule(start=0.02))
    max_grad_norm: float = redefault(LearningSettings, "max_grad_norm", 1e6)
    directions: int = Field(
        32, ge=1, le=8192, description="Directions a generation, rounded up to fill `collector.envs`."
    )
    top_share: float = Field(0.5, gt=0, le=1, description="The share of them, the best, that is followed.")
    deviation: Schedule = Field(
        Schedule(start=0.05), description="How far each weight is moved to try one, or a schedule."
    )
    max_episode_steps: int = Field(
        10_000, ge=1, le=10**7, description="A trial is cut here, so that it ends."
    )

    @field_validator("deviation")
    @classmethod
    def _moves(cls, deviation: Schedule) -> Schedule:
        if not (deviation.at(0) and deviation.at(2**63)):
            raise ValueError("should start and end above 0, or both signs of a direction would play alike")
        return deviation

    def at_once(self, envs: int) -> int:
        """The directions in one share: a collector plays both signs of each, side by side."""
        return max(envs // 2, 1)

    def shares(self, envs: int) -> int:
        return -(-self.directions // self.at_once(envs))


class UnopenedSettings(AlgoSettings):
    """A user's algorithm, as seen by a process that need not import it."""

    model_config = ConfigDict(extra="allow")


BUILT_IN: dict[str, type[LearningSettings]] = {
    "ppo": PpoSettings,
    "impala": ImpalaSettings,
    "a3c": A3cSettings,
    "ars": ArsSettings,
    "dqn": DqnSettings,
    "rainbow": RainbowSettings,
    "ddpg": DdpgSettings,
    "td3": Td3Settings,
    "sac": SacSettings,
    "maddpg": MaddpgSettings,
    "alphazero": AlphaZeroSettings,
}
OF_TRAJECTORIES = [name for name, settings in BUILT_IN.items() if settings._sends == "trajectories"]
