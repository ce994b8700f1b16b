"""`sac`: soft actor-critic. Here are its settings; `actor` explores, and `trainer` learns."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from mqrl.algorithms.interface import Facts, Fitted, OffPolicyAlgorithm, log_range
from mqrl.algorithms.sac.actor import SquashedGaussianActor
from mqrl.config.algo import CriticSettings, redefault
from mqrl.config.schedule import Schedule
from mqrl.config.tables import merge
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

if TYPE_CHECKING:
    from mqrl.training.off_policy import OffPolicyTrainer


_CRITIC_RATE = Schedule(kind="linear", start=1e-3, end=1e-4, steps=1_000_000)
# An actor that keeps up with its critics follows their first mistakes, and settles on a poor gait.
_ACTOR_RATE = Schedule(kind="linear", start=3e-4, end=3e-5, steps=1_000_000)
_RATIO = 3.4  # which gives the temperature about the critics' rate
WARM_UP_RANGE = (500, 5000)  # steps
LONGEST_WARM_UP_S = 600.0  # of one copy's time


class SacSettings(CriticSettings):
    defaults: ClassVar[dict[str, Any]] = merge(
        CriticSettings.defaults,
        {
            "collector": {"envs": 1, "segment_steps": 32},
            "network": {"hidden": [128, 128, 128], "layer_norm": True},
        },
    )

    name: str = redefault(CriticSettings, "name", "sac")
    lr: Schedule = redefault(CriticSettings, "lr", _ACTOR_RATE)
    critic_lr: Schedule = redefault(CriticSettings, "critic_lr", _CRITIC_RATE)
    batch_steps: int = redefault(CriticSettings, "batch_steps", 64)
    minibatch_size: int = redefault(CriticSettings, "minibatch_size", 256)
    samples_per_step: float = redefault(CriticSettings, "samples_per_step", 256.0)
    prioritized: bool = redefault(CriticSettings, "prioritized", False)
    n_steps: int = redefault(CriticSettings, "n_steps", 1)
    target_tau: float = redefault(CriticSettings, "target_tau", 0.01)
    atoms: int = Field(51, ge=1, le=1001, description="Above 1, learn each value's distribution.")
    actor_every_minibatches: int = Field(
        2, ge=1, description="Gradient steps of the critics for each of the actor's."
    )
    simultaneous: bool = Field(
        True, description="The actor climbs the critics as they were before their step, on a second core."
    )
    temperature: float = Field(0.2, gt=0, description="Entropy's first weight, against scaled rewards.")
    temperature_lr_ratio: float = Field(
        _RATIO, gt=0, description="It learns this much faster than the actor."
    )
    entropy_per_dimension: float = Field(
        -0.5, description="The entropy to keep, for each float of an action."
    )
    target_entropy: float | None = Field(None, description="The whole action's, in place of that.")
    hold_steps: int = Field(32, ge=1, le=10_000, description="The most steps that a random action lasts.")
    newest_of: int = Field(2, ge=1, le=16, description="Each sample is the newest of so many draws.")


class Sac(OffPolicyAlgorithm):
    Settings = SacSettings
    live_settings = (
        *OffPolicyAlgorithm.live_settings,
        "actor_every_minibatches",
        "temperature_lr_ratio",
        "entropy_per_dimension",
        "target_entropy",
    )
    Actor = SquashedGaussianActor
    samples = True
    family = "sac"
    search_space = OffPolicyAlgorithm.search_space | {
        "algo.lr": log_range(5e-5, 1e-3),
        "algo.critic_lr": log_range(2e-4, 3e-3),
    }
    network_settings = ("critics", "action_bounds", "atoms")
    before_the_setting: ClassVar[dict[str, Any]] = {
        "atoms": 1,
        "actor_every_minibatches": 1,
        "simultaneous": False,
        "entropy_per_dimension": -1.0,
        "temperature_lr_ratio": 1.0,
        "hold_steps": 1,
        "newest_of": 1,
    }
    fixed_settings = (*OffPolicyAlgorithm.fixed_settings, "temperature")
    first_priorities = True
    clone_defaults: ClassVar[dict[str, Any]] = {"algo.temperature": 0.01}

    def fitted_defaults(self, facts: Facts) -> dict[str, Fitted]:
        fitted, samples_per_step = {}, self.settings.samples_per_step
        if facts.gpu:
            fitted["network.hidden"] = Fitted([512, 512, 512], "the learner will have a GPU")
        elif self.has_images(facts.spec):
            samples_per_step = min(samples_per_step, 32.0)
            fitted["algo.samples_per_step"] = Fitted(32.0, "a gradient step on images is costly")
        if self.settings.loss == "huber":
            fitted["algo.atoms"] = Fitted(1, "algo.loss is for single values")
        if self.config.external:
            fitted["collector.envs"] = Fitted(4, "a gateway's clients share each segment")
        if self.config.starts_from_weights or self.settings.offline or self.config.start.demos:
            return fitted
        return fitted | self._slow_start(facts, samples_per_step)

    def _slow_start(self, facts: Facts, samples_per_step: float) -> dict[str, Fitted]:
        """A policy that trusts its first critics gets stuck, so a run starts as slowly as it can afford."""
        s, budget, (least, most) = self.settings, facts.steps or math.inf, WARM_UP_RANGE
        in_time = LONGEST_WARM_UP_S / facts.step.wall_s if facts.step and facts.step.wall_s else most
        steps = max(min(budget / 10, s.replay_steps / 10, in_time, most), min(least, budget / 2))
        # The temperature must fall again, which it does at the actor's pace: this share of the default one.
        actor_steps = samples_per_step / (s.minibatch_size * s.actor_every_minibatches)
        pace = min(2 * actor_steps * s.lr.at(0) * s.temperature_lr_ratio / (_ACTOR_RATE.at(0) * _RATIO), 1.0)
        why = "the run can afford that slow a start"
        return {
            "algo.warmup_steps": Fitted(int(steps), why),
            "algo.temperature": Fitted(round(max(steps * pace, least) / 2500, 2), why),
        }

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
