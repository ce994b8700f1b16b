"""The parts of the `[algo]` table that several algorithms have. Each adds its own, in its folder."""

import copy
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from mqrl.config.schedule import Schedule
from mqrl.config.section import Settings

HINDSIGHT_GOALS = 4  # under which each step is relabelled


class LearningSettings(Settings):
    """What every algorithm has."""

    model_config = ConfigDict(defer_build=True)  # a process needs the validator of only one algorithm

    defaults: ClassVar[dict[str, Any]] = {}
    """The algorithm's defaults for other tables, such as `{"staleness": {"max_lag": 1}}`."""

    # Private names, since users subclass these with fields of any name. `Config` has a property for each.
    _joint_steps: ClassVar[bool] = False

    name: str = Field("ppo", description="`auto`, a built-in algorithm, or an import path.")
    gamma: float = Field(0.99, ge=0, le=1, description="The discount.")
    optimizer: Literal["adam", "rmsprop", "sgd"] = Field(
        "adam", description="`sgd` has a momentum of 0.9, and none in a random search."
    )
    lr: Schedule = Field(Schedule(start=1e-3), description="The learning rate: a number or a schedule.")
    batch_steps: int = Field(1024, ge=1, le=2**26, description="Env steps an update; at least one segment.")
    max_grad_norm: float = Field(0.5, gt=0, description="Longer gradients are scaled down to this norm.")
    clip_rewards: float | None = Field(None, gt=0, description="Learn from rewards cut to ± this.")

    def least_batch(self, segment_size: int) -> int:
        """Returns the fewest steps that make a batch."""
        return max(self.batch_steps, segment_size)

    def _shares(self, envs: int) -> int:
        return 0


def redefault(parent: type[Settings], name: str, default: Any) -> Any:
    """Returns the parent's field, with its limits and help, under another default."""
    field = copy.copy(parent.model_fields[name])
    field.default = default
    return field


class RateSettings(LearningSettings):
    """What every algorithm with a replay has: its size, and how much is trained for each step collected."""

    batch_steps: int = redefault(LearningSettings, "batch_steps", 128)
    max_grad_norm: float = redefault(LearningSettings, "max_grad_norm", 10.0)
    replay_steps: int = Field(200_000, ge=16, le=2**33, description="About how many steps the replay holds.")
    warmup_steps: int = Field(1000, ge=0, description="Steps of random play before learning starts.")
    minibatch_size: int = Field(128, ge=1, le=2**20, description="Samples a gradient step.")
    samples_per_step: float = Field(32.0, gt=0, le=1e6, description="Samples trained a step collected.")
    tolerance_steps: int | None = Field(None, ge=1, description="Collectors' lead; auto is four batches.")
    offline: bool = Field(False, description="Train from `start.archive` or `start.demos` alone.")

    @model_validator(mode="after")
    def _warm_up_fits(self) -> Self:
        if self.warmup_steps > self.replay_steps:
            raise ValueError(
                f"algo.warmup_steps = {self.warmup_steps:,} is more than the replay holds "
                f"(algo.replay_steps = {self.replay_steps:,}); lower the one or raise the other"
            )
        return self

    @property
    def uses_priorities(self) -> bool:
        return False


class ReplaySettings(RateSettings):
    """The settings of a replay of single steps. Subclass it to give your off-policy algorithm its own."""

    defaults: ClassVar[dict[str, Any]] = {
        "staleness": {"max_lag": 10**6, "max_age_s": None},
        "collector": {"envs": 8, "segment_steps": 16},
        "network": {"activation": "relu", "hidden": [128, 128]},
        "eval": {"episodes": 20, "every_s": 2.0},
    }

    n_steps: int = Field(3, ge=1, le=100, description="Rewards summed before a target bootstraps.")
    prioritized: bool = Field(True, description="Sample by the size of the error, not uniformly.")
    priority_exponent: float = Field(0.6, ge=0, le=1, description="How much priorities matter.")
    importance_exponent: Schedule = Field(
        Schedule(kind="linear", start=0.4, end=1.0, steps=1_000_000),
        description="How far importance weights undo the priorities: a number or a schedule.",
    )
    target_tau: float = Field(0.005, gt=0, le=1, description="How far target networks move; 1 is a copy.")
    target_every_minibatches: int = Field(
        1, ge=1, description="Gradient steps between moves of the target networks."
    )
    loss: Literal["huber", "mse"] = Field("huber", description="The loss on a value's error.")
    reward_scale: float | None = Field(
        None, gt=0, description="Rewards are learned from multiplied by this; auto follows their size."
    )
    hindsight: bool | None = Field(
        None, description="Learn from goals that were achieved instead; auto is on where there are goals."
    )

    @property
    def uses_priorities(self) -> bool:
        """Offline, no new step ever retires the increments in which changed priorities are saved."""
        return self.prioritized and not self.offline

    def for_demonstrations(self, rows: int) -> Self:
        """Returns the settings of a replay that holds so many rows, and samples them uniformly."""
        return self.model_copy(
            update={"replay_steps": max(rows, 16), "prioritized": False, "hindsight": False}
        )


class CriticSettings(ReplaySettings):
    """The settings of an actor that climbs its critics. `lr` is the actor's."""

    loss: Literal["huber", "mse"] = redefault(ReplaySettings, "loss", "mse")
    critic_lr: Schedule = Field(
        Schedule(start=1e-3), description="The critics' learning rate, or a schedule."
    )
    critics: int = Field(2, ge=1, le=16, description="A target takes the lowest of so many critics.")
    action_bounds: tuple[float, float] | None = Field(None, description="[low, high] for unbounded actions.")

    @model_validator(mode="after")
    def _bounds_rise(self) -> Self:
        if self.action_bounds and self.action_bounds[0] >= self.action_bounds[1]:
            raise ValueError("algo.action_bounds is [low, high]")
        return self


class AlgoSettings(LearningSettings):
    """What every on-policy algorithm has. Subclass it to give your own algorithm its settings."""

    value_lr_ratio: float = Field(4.0, gt=0, description="The critic's own weights learn this much faster.")
    scale_rewards: bool = Field(True, description="Learn values in units of their running magnitude.")
    absorb_shifts: bool = Field(
        False, description="When the observations' running mean moves, move the first biases to match."
    )


class ActorCriticSettings(AlgoSettings):
    """The settings of policy gradients that make several passes over a batch."""

    epochs: int = Field(1, ge=1, le=1000, description="Passes over each batch.")
    minibatches: int = Field(1, ge=1, le=4096, description="Gradient steps a pass.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="The decay of GAE and of V-trace.")
    entropy: Schedule = Field(Schedule(start=0.005), description="The entropy bonus: a number or a schedule.")
    value_weight: float = Field(0.5, ge=0, description="The weight of the value loss.")
