"""`dqn` and `rainbow`, which differ only in their defaults. `actor` explores, and `trainer` learns Q."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from mqrl.algorithms.dqn.actor import QActor
from mqrl.algorithms.interface import OffPolicyAlgorithm
from mqrl.config.algo import ReplaySettings, redefault
from mqrl.config.schedule import Schedule
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

if TYPE_CHECKING:
    from mqrl.training.off_policy import OffPolicyTrainer


class DqnSettings(ReplaySettings):
    name: str = redefault(ReplaySettings, "name", "dqn")
    samples_per_step: float = redefault(ReplaySettings, "samples_per_step", 16.0)
    target_tau: float = redefault(ReplaySettings, "target_tau", 1.0)
    target_every_minibatches: int = redefault(ReplaySettings, "target_every_minibatches", 100)
    double: bool = Field(True, description="The online network picks the action that a target values.")
    dueling: bool = Field(True, description="Learn a state's value apart from its actions' advantages.")
    epsilon: Schedule = Field(
        Schedule(start=0.4), description="The chance of a random action, or a schedule."
    )
    epsilon_ladder: float = Field(
        7.0, ge=0, description="The fleet's environments get epsilon to the powers 1 to 1 + this."
    )
    noisy: bool = Field(False, description="Explore with learned noise on the last two layers.")
    atoms: int = Field(1, ge=1, le=1001, description="Above 1, learn each value's distribution.")
    value_range: tuple[float, float] | None = Field(
        None, description="The returns that the atoms span; auto follows the rewards."
    )

    @model_validator(mode="after")
    def _atoms_fit(self) -> Self:
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise ValueError("algo.value_range is [lowest, highest]")
        if self.atoms > 1 and self.loss != "huber":
            raise ValueError("algo.loss needs algo.atoms = 1; a distribution is learned by cross-entropy")
        return self


class RainbowSettings(DqnSettings):
    name: str = redefault(DqnSettings, "name", "rainbow")
    noisy: bool = redefault(DqnSettings, "noisy", True)
    atoms: int = redefault(DqnSettings, "atoms", 51)
    epsilon: Schedule = redefault(DqnSettings, "epsilon", Schedule(start=0.1))


class Dqn(OffPolicyAlgorithm):
    Settings = DqnSettings
    Actor = QActor
    family = "dqn"
    network_settings = ("dueling", "noisy", "atoms", "value_range")
    first_priorities = True

    def check_spaces(self, spec: EnvSpec) -> None:
        if spec.continuous_size or len(spec.discrete_sizes) != 1:
            other = "td3 or ppo" if spec.logits else "sac, td3 or ppo"
            raise BadInput(
                f"{self.name} needs one Discrete action, not {spec.action!s:.300}. Use --algo {other}."
            )

    def outputs(self, spec: EnvSpec) -> int:
        """Its head has `atoms` numbers for the state, if it is dueling, and then as many for each action."""
        return int((spec.logits + self.settings.dueling) * self.settings.atoms)

    def trainer_class(self) -> "type[OffPolicyTrainer]":
        from mqrl.algorithms.dqn.trainer import DqnTrainer

        return DqnTrainer


class Rainbow(Dqn):
    Settings = RainbowSettings
