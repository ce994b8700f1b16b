"""The `[autoscale]` table."""

from typing import Self

from pydantic import Field, model_validator

from mqrl.config.section import Settings


class AutoscaleSettings(Settings):
    min: int = Field(1, ge=1, le=4096, description="The fewest collectors that the autoscaler asks for.")
    max: int = Field(32, ge=1, le=4096, description="The most.")

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min = {self.min} is above max = {self.max}")
        return self
