"""`ppo`: proximal policy optimisation. Its update is in `trainer`."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from mqrl.algorithms.interface import Algorithm, Facts, Fitted, log_range
from mqrl.config.algo import ActorCriticSettings, redefault
from mqrl.config.schedule import Schedule
from mqrl.config.sections import SAMPLED_SELF_PLAY_DEFAULTS

if TYPE_CHECKING:
    from mqrl.training.on_policy import Trainer

LONG_RUN_STEPS = 250_000  # a shorter run ends before its critic has learned to look further ahead
LARGE_FLEET_FROM_S = 0.01  # of a step; the learner can then use over a hundred copies
FOR_BOX_ACTIONS = {
    "collector.segment_steps": 64,
    "algo.batch_steps": 2048,
    "algo.epochs": 8,
    "algo.minibatches": 8,
    "algo.entropy": 0.0,
}
FOR_BOX_CLONES = {"collector.segment_steps": 32, "algo.batch_steps": 512}
# On a board the policy soon grows certain, and the critic must be heard in the trunk that the two share.
FOR_BOARDS = {
    "algo.batch_steps": 2048,
    "algo.lr": 2e-3,
    "algo.epochs": 2,
    "algo.gae_lambda": 0.9,
    "algo.entropy": 0.05,
    "algo.value_weight": 4.0,
    "algo.value_lr_ratio": 1.0,
}


class PpoSettings(ActorCriticSettings):
    lr: Schedule = redefault(
        ActorCriticSettings, "lr", Schedule(kind="linear", start=1e-3, end=1e-4, steps=1_000_000)
    )
    absorb_shifts: bool = redefault(ActorCriticSettings, "absorb_shifts", True)
    epochs: int = redefault(ActorCriticSettings, "epochs", 4)
    minibatches: int = redefault(ActorCriticSettings, "minibatches", 4)
    entropy: Schedule = redefault(ActorCriticSettings, "entropy", Schedule(start=0.01))
    clip: float = Field(0.2, gt=0, description="How far an update may move an action's probability.")


class Ppo(Algorithm):
    Settings = PpoSettings
    search_space = Algorithm.search_space | {
        "algo.entropy": log_range(1e-4, 0.05),
        "algo.gae_lambda": {"choices": [0.8, 0.9, 0.95, 0.98]},
        "algo.epochs": {"choices": [2, 4, 8]},
    }
    live_settings = (*Algorithm.live_settings, "clip")
    self_play_defaults = SAMPLED_SELF_PLAY_DEFAULTS
    before_the_setting: ClassVar[dict[str, Any]] = {"absorb_shifts": False}

    def fitted_defaults(self, facts: Facts) -> dict[str, Fitted]:
        if _is_slow(facts):
            why = "slow steps take many copies, whose segments would otherwise be very short"
            return self._fitted_learning(facts) | {"staleness.max_lag": Fitted(5, why)}
        return self._fitted_learning(facts)

    def defaults_for_a_clone(self, facts: Facts) -> dict[str, Fitted]:
        fitted = super().defaults_for_a_clone(facts)
        if (
            self.config.start.demos
            and not facts.spec.agents
            and not self.network_spec(facts.spec).shares_trunk
        ):
            fitted |= dict.fromkeys(
                ("algo.epochs", "algo.minibatches"), Fitted(8, "a run with demonstrations is to save steps")
            )
            if not facts.spec.logits:
                fitted["algo.gae_lambda"] = Fitted(0.8, "the critic starts fitted, and can be trusted sooner")
                fitted["network.log_std"] = Fitted(-0.6, "a clone learns from how its actions vary")
        return fitted

    def _fitted_learning(self, facts: Facts) -> dict[str, Fitted]:
        """Fits the defaults of a single agent to its network, its actions and its budget."""
        spec, fitted = facts.spec, {}
        if spec.agents:
            return {}
        net_spec = self.network_spec(spec)
        if not spec.continuous_size and any(image.encoder == "board" for image in net_spec.images):
            return {key: Fitted(value, "the network reads a board") for key, value in FOR_BOARDS.items()}
        if net_spec.shares_trunk:
            return {}
        if not spec.logits:
            fitted = {
                key: Fitted(value, "the actions are continuous") for key, value in FOR_BOX_ACTIONS.items()
            }
            if self.config.start.demos and not _is_slow(facts):
                fitted |= {
                    key: Fitted(value, "a clone needs only small changes")
                    for key, value in FOR_BOX_CLONES.items()
                }
            if self.settings.batch_steps != PpoSettings().batch_steps:  # the user's, which segments must fit
                del fitted["collector.segment_steps"]
        if (facts.steps or 0) >= LONG_RUN_STEPS:
            fitted["algo.gamma"] = Fitted(0.995, f"the run has {LONG_RUN_STEPS:,} steps or more")
        return fitted

    def trainer_class(self) -> "type[Trainer]":
        from mqrl.algorithms.ppo.trainer import PpoTrainer

        return PpoTrainer


def _is_slow(facts: Facts) -> bool:
    return bool(facts.step and facts.step.wall_s >= LARGE_FLEET_FROM_S)
