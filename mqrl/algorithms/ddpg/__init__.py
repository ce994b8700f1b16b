"""`ddpg` and `td3`, which differ only in their defaults. `actor` adds noise, and `trainer` learns."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from mqrl.algorithms.ddpg.actor import NoisyActor
from mqrl.algorithms.interface import OffPolicyAlgorithm, log_range
from mqrl.config.algo import CriticSettings, redefault
from mqrl.config.schedule import Schedule

if TYPE_CHECKING:
    from mqrl.training.off_policy import OffPolicyTrainer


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
    live_settings = (*OffPolicyAlgorithm.live_settings, "target_noise", "actor_every_minibatches", "bc_alpha")
    Actor = NoisyActor
    family = "ddpg"
    search_space = OffPolicyAlgorithm.search_space | {
        "algo.critic_lr": log_range(2e-4, 3e-3),
        "algo.noise_scale": log_range(0.05, 0.5),
    }
    network_settings = ("critics", "action_bounds")
    first_priorities = True

    def trainer_class(self) -> "type[OffPolicyTrainer]":
        from mqrl.algorithms.ddpg.trainer import DdpgTrainer

        return DdpgTrainer


class Td3(Ddpg):
    Settings = Td3Settings
