"""`sac`: soft actor-critic. Here are its settings; `actor` explores, and `trainer` learns."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from mqrl.algorithms.interface import Facts, Fitted, OffPolicyAlgorithm
from mqrl.algorithms.sac.actor import SquashedGaussianActor
from mqrl.config.algo import CriticSettings, redefault
from mqrl.config.schedule import Schedule
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

if TYPE_CHECKING:
    from mqrl.training.off_policy import OffPolicyTrainer


_RATE = Schedule(kind="linear", start=1e-3, end=2e-4, steps=1_000_000)
WARM_UP_RANGE = (500, 5000)  # steps
LONGEST_WARM_UP_S = 600.0  # of one copy's time


class SacSettings(CriticSettings):
    defaults: ClassVar[dict[str, Any]] = {
        "collector": {"envs": 1, "segment_steps": 32},
        "network": {"hidden": [128, 128, 128], "layer_norm": True},
    }

    name: str = redefault(CriticSettings, "name", "sac")
    lr: Schedule = redefault(CriticSettings, "lr", _RATE)
    critic_lr: Schedule = redefault(CriticSettings, "critic_lr", _RATE)
    batch_steps: int = redefault(CriticSettings, "batch_steps", 64)
    minibatch_size: int = redefault(CriticSettings, "minibatch_size", 256)
    samples_per_step: float = redefault(CriticSettings, "samples_per_step", 256.0)
    prioritized: bool = redefault(CriticSettings, "prioritized", False)
    n_steps: int = redefault(CriticSettings, "n_steps", 3)
    target_tau: float = redefault(CriticSettings, "target_tau", 0.01)
    atoms: int = Field(51, ge=1, le=1001, description="Above 1, learn each value's distribution.")
    actor_every_minibatches: int = Field(
        2, ge=1, description="Gradient steps of the critics for each of the actor's."
    )
    simultaneous: bool = Field(
        True, description="The actor climbs the critics as they were before their step, on a second core."
    )
    temperature: float = Field(0.2, gt=0, description="Entropy's first weight, against scaled rewards.")
    entropy_per_dimension: float = Field(
        -0.5, description="The entropy to keep, for each float of an action."
    )
    target_entropy: float | None = Field(None, description="The whole action's, in place of that.")
    hold_steps: int = Field(32, ge=1, le=10_000, description="The most steps that a random action lasts.")
    newest_of: int = Field(2, ge=1, le=16, description="Each sample is the newest of so many draws.")


class Sac(OffPolicyAlgorithm):
    Settings = SacSettings
    Actor = SquashedGaussianActor
    family = "sac"
    network_settings = ("critics", "action_bounds", "atoms")
    before_the_setting: ClassVar[dict[str, Any]] = {
        "atoms": 1,
        "actor_every_minibatches": 1,
        "simultaneous": False,
        "entropy_per_dimension": -1.0,
        "hold_steps": 1,
        "newest_of": 1,
    }
    fixed_settings = (*OffPolicyAlgorithm.fixed_settings, "temperature")
    first_priorities = True

    def fitted_defaults(self, facts: Facts) -> dict[str, Fitted]:
        """A run starts slowly, as far as it can afford: a policy that trusts its first critics gets stuck."""
        affordable = [min(facts.steps or math.inf, self.settings.replay_steps) / 10, WARM_UP_RANGE[1]]
        if facts.step and facts.step.wall_s:
            affordable.append(LONGEST_WARM_UP_S / facts.step.wall_s)
        warmup_steps, why = (
            max(int(min(affordable)), WARM_UP_RANGE[0]),
            "the run can afford that slow a start",
        )
        fitted = {
            "algo.warmup_steps": Fitted(warmup_steps, why),
            "algo.temperature": Fitted(warmup_steps / 2500, why),
        }
        if facts.gpu:
            fitted["network.hidden"] = Fitted([512, 512, 512], "the learner will have a GPU")
        elif self.has_images(facts.spec):
            fitted["algo.samples_per_step"] = Fitted(32.0, "a gradient step on images is costly")
        return fitted

    def check_spaces(self, spec: EnvSpec) -> None:
        if spec.logits:
            one_discrete = len(spec.discrete_sizes) == 1 and not spec.continuous_size
            other = "dqn, td3 or ppo" if one_discrete else "td3 or ppo"
            raise BadInput(f"sac needs Box actions, not {spec.action!s:.300}. Use --algo {other}.")
        super().check_spaces(spec)

    def outputs(self, spec: EnvSpec) -> int:
        return 2 * spec.continuous_size

    def trainer_class(self) -> "type[OffPolicyTrainer]":
        from mqrl.algorithms.sac.trainer import SacTrainer

        return SacTrainer
