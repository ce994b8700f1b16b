"""The parent class of every table of settings."""

from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Settings(BaseModel):
    """A table of settings. It refuses unknown keys, and reads values as people type them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Reads numbers, choices in any case, and "auto" or "none" from text. A boolean is no number."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        options = (annotation, *get_args(annotation))
        if isinstance(value, bool) and bool not in options and (int in options or float in options):
            raise ValueError("should be a number")
        if isinstance(value, list) and get_origin(annotation) is list and _holds_numbers(options[-1]):
            if any(isinstance(item, bool) for item in value):
                raise ValueError("should be a list of numbers")
            return [_as_number(item) for item in value]
        if not isinstance(value, str) or str in options:
            return value
        word = value.strip().lower()
        for choices in (get_args(option) for option in options if get_origin(option) is Literal):
            if matches := [choice for choice in choices if str(choice).lower() == word]:
                return value if value in matches else matches[0]
        if means_unset(value) and type(None) in options:
            return None
        return _as_number(value) if int in options or float in options else value


def means_unset(value: Any) -> bool:
    """Whether a value is "auto" or "none", the words that stand for None, since TOML has no null."""
    return isinstance(value, str) and value.strip().lower() in ("auto", "none")


def _holds_numbers(annotation: Any) -> bool:
    return (get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation) in (int, float)


def _as_number(value: Any) -> Any:
    """Returns the number that a text spells. Anything else is left as it is, for the field to refuse."""
    for number in (int, float) if isinstance(value, str) else ():
        try:
            return number(value.replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            continue
    return value
