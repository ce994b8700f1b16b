"""The `[curriculum]` table: stages of `env.kwargs`, and what ends each."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from mqrl.config.section import Settings
from mqrl.config.tables import flatten

MAX_STAGES = 100


class Stage(Settings):
    """One entry of `curriculum.stages`. It is left at the first of its conditions that is met."""

    kwargs: dict[str, Any] = Field({}, description="Laid over `env.kwargs` during this stage.")
    until_return: float | None = Field(None, description="The mean return that ends it.")
    until_metric: dict[str, float] = Field(
        {}, max_length=64, description="Means of episode metrics that together end it; `-KEY` is at most."
    )
    until_steps: int | None = Field(None, ge=1, description="The steps of its own that end it.")

    @field_validator("until_metric", mode="before")
    @classmethod
    def _by_dotted_key(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            raise ValueError("should give each metric its mean, as in {is_success = 0.9}")
        return flatten(table)

    @property
    def ends(self) -> bool:
        return self.until_return is not None or bool(self.until_metric or self.until_steps)


class CurriculumSettings(Settings):
    """`[curriculum]` leads up to the task through easier ones."""

    stages: list[Stage] = Field(
        [],
        max_length=MAX_STAGES,
        description="[Stages](curricula.md): {kwargs, until_return, until_metric, until_steps}.",
    )

    @model_validator(mode="after")
    def _lead_to_the_last(self) -> Self:
        for number, stage in enumerate(self.stages[:-1], 1):
            if not stage.ends:
                raise ValueError(
                    f"stage {number} of {len(self.stages)} would never end; "
                    "give it until_return, until_metric or until_steps"
                )
        if self.stages and self.stages[-1].ends:
            raise ValueError(
                "the last stage is the task itself, and lasts until the run ends. Add {} after it for "
                "env.kwargs as they are, or give its condition as --target-return or --steps"
            )
        return self

    @property
    def last(self) -> int:
        """The index of the last stage. A run with no curriculum is always in stage 0."""
        return max(len(self.stages) - 1, 0)
