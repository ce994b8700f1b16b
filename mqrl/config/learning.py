"""The part of the `[algo]` table that every algorithm has."""

import copy
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from mqrl.config.schedule import Schedule
from mqrl.config.section import Settings

Sends = Literal["trajectories", "gradients", "returns", "joint steps", "games"]


class LearningSettings(Settings):
    model_config = ConfigDict(defer_build=True)  # a process needs the validator of only one algorithm

    defaults: ClassVar[dict[str, Any]] = {}
    """The algorithm's defaults for other tables, such as `{"staleness": {"max_lag": 1}}`."""

    _sends: ClassVar[Sends] = "trajectories"  # private, since users subclass these; read `Config.sends`

    name: str = Field("ppo", description="A built-in algorithm, or an import path.")
    gamma: float = Field(0.99, ge=0, le=1, description="The discount.")
    optimizer: Literal["adam", "rmsprop", "sgd"] = Field(
        "adam", description="`sgd` has a momentum of 0.9, and none in `ars`."
    )
    lr: Schedule = Field(Schedule(start=1e-3), description="The learning rate: a number or a schedule.")
    batch_steps: int = Field(1024, ge=1, le=2**26, description="Env steps an update; at least one segment.")
    max_grad_norm: float = Field(0.5, gt=0, description="Longer gradients are scaled down to this norm.")
    clip_rewards: float | None = Field(None, gt=0, description="Learn from rewards cut to ± this.")

    def least_batch(self, segment_size: int) -> int:
        return max(self.batch_steps, segment_size)


def redefault(parent: type[Settings], name: str, default: Any) -> Any:
    """The parent's field, with its limits and help, under another default."""
    field = copy.copy(parent.model_fields[name])
    field.default = default
    return field
