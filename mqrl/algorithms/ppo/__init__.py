"""`ppo`: proximal policy optimisation. Its update is in `trainer`."""

from typing import TYPE_CHECKING

from pydantic import Field

from mqrl.algorithms.interface import Algorithm
from mqrl.config.algo import ActorCriticSettings, redefault
from mqrl.config.sections import SAMPLED_SELF_PLAY_DEFAULTS

if TYPE_CHECKING:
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
