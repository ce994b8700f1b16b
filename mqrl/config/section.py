"""The parent class of every table of settings."""

from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Settings(BaseModel):
    """Refuses unknown keys, and reads values as people type them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        options = (annotation, *get_args(annotation))
        if isinstance(value, bool) and bool not in options and (int in options or float in options):
            raise ValueError("should be a number")
        if not isinstance(value, str) or str in options:
            return value
        word = value.strip().lower()
        if get_origin(annotation) is Literal:
            return word
        if word in ("auto", "none") and type(None) in options:  # TOML has no null
            return None
        if int in options or float in options:
            for number in (int, float):
                try:
                    return number(word)
                except ValueError:
                    continue
        return value
