"""`impala`: an actor-critic that corrects for lag with V-trace. Its update is in `trainer`."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from mqrl.algorithms.interface import Algorithm, log_range
from mqrl.config.algo import ActorCriticSettings, redefault
from mqrl.config.sections import SAMPLED_SELF_PLAY_DEFAULTS

if TYPE_CHECKING:
    from mqrl.training.on_policy import Trainer


class ImpalaSettings(ActorCriticSettings):
    defaults: ClassVar[dict[str, Any]] = {"staleness": {"max_lag": 4}}

    name: str = redefault(ActorCriticSettings, "name", "impala")
    batch_steps: int = redefault(ActorCriticSettings, "batch_steps", 512)
    value_lr_ratio: float = redefault(ActorCriticSettings, "value_lr_ratio", 8.0)
    max_rho: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a step.")
    max_c: float = Field(1.0, gt=0, description="V-trace's cap on the weight of a trace.")


class Impala(Algorithm):
    Settings = ImpalaSettings
    search_space = Algorithm.search_space | {
        "algo.entropy": log_range(1e-4, 0.05),
        "algo.gae_lambda": {"choices": [0.8, 0.9, 0.95, 0.98]},
    }
    live_settings = (*Algorithm.live_settings, "max_rho", "max_c")
    self_play_defaults = SAMPLED_SELF_PLAY_DEFAULTS

    def trainer_class(self) -> "type[Trainer]":
        from mqrl.algorithms.impala.trainer import ImpalaTrainer

        return ImpalaTrainer
