"""`dqn` and `rainbow`, which differ only in their defaults. `actor` explores, and `trainer` learns Q."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from mqrl.algorithms.dqn.actor import QActor
from mqrl.algorithms.interface import Facts, Fitted, OffPolicyAlgorithm
from mqrl.config.algo import ReplaySettings, redefault
from mqrl.config.schedule import Schedule
from mqrl.config.tables import merge
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

if TYPE_CHECKING:
    from mqrl.training.off_policy import OffPolicyTrainer

TARGET_TAU = 0.02  # for each gradient step
DECAY_STEPS = 500_000  # in a run with no --steps
SAMPLES_PER_STEP = 32.0
SHORT_RUN_STEPS = 100_000  # a shorter run trains on as many samples as this one, at up to twice the rate


class DqnSettings(ReplaySettings):
    defaults: ClassVar[dict[str, Any]] = merge(ReplaySettings.defaults, {"network": {"layer_norm": True}})

    name: str = redefault(ReplaySettings, "name", "dqn")
    lr: Schedule = redefault(
        ReplaySettings, "lr", Schedule(kind="linear", start=1e-3, end=5e-5, steps=DECAY_STEPS)
    )
    samples_per_step: float = redefault(ReplaySettings, "samples_per_step", SAMPLES_PER_STEP)
    target_tau: float = redefault(ReplaySettings, "target_tau", TARGET_TAU)
    double: bool = Field(True, description="The online network picks the action that a target values.")
    dueling: bool = Field(True, description="Learn a state's value apart from its actions' advantages.")
    epsilon: Schedule = Field(
        Schedule(kind="linear", start=0.4, end=0.1, steps=DECAY_STEPS),
        description="The share of actions that are random, or a schedule.",
    )
    epsilon_ladder: float = Field(
        4.0, ge=0, description="The fleet's environments get epsilon to the powers 1 to 1 + this."
    )
    hold_steps: int = Field(100, ge=1, le=10_000, description="The most steps that a random action lasts.")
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


class Dqn(OffPolicyAlgorithm):
    Settings = DqnSettings
    Actor = QActor
    family = "dqn"
    network_settings = ("dueling", "noisy", "atoms", "value_range")
    before_the_setting: ClassVar[dict[str, Any]] = {"hold_steps": 1}
    first_priorities = True
    clone_defaults: ClassVar[dict[str, Any]] = {"algo.epsilon": 0.1}

    def fitted_defaults(self, facts: Facts) -> dict[str, Fitted]:
        fitted = {}
        if self.has_images(facts.spec):
            why = "a gradient step on images is costly"
            fitted["algo.samples_per_step"] = Fitted(SAMPLES_PER_STEP / 2, why)
        elif facts.steps and facts.steps < SHORT_RUN_STEPS and self.settings.atoms == 1:  # atoms cost more
            rate = round(SAMPLES_PER_STEP * min(SHORT_RUN_STEPS / facts.steps, 2.0), 0)
            fitted["algo.samples_per_step"] = Fitted(rate, "a short run must learn more from each step")
        if (every := self.settings.target_every_minibatches) > 1:  # or the target would all but stand still
            why = f"the target network moves once in {every:,} gradient steps"
            fitted["algo.target_tau"] = Fitted(min(round(TARGET_TAU * every, 2), 1.0), why)
        elif self.settings.target_tau == 1:  # or there would be no target network to speak of
            fitted["algo.target_every_minibatches"] = Fitted(100, "the target network is copied whole")
        if facts.steps and facts.steps // 2 < self.settings.warmup_steps:
            fitted["algo.warmup_steps"] = Fitted(facts.steps // 2, "the run is too short for more")
        return fitted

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
