"""Spaces written by hand, for a run with no Python environment. Their keys are Gymnasium's arguments."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from mqrl.config.section import Settings
from mqrl.config.validation import validate
from mqrl.errors import BadInput, nearest

MAX_DEPTH = 8
EXAMPLE = '{ kind = "box", shape = [4] } or { kind = "discrete", n = 2 }'

Size = Annotated[int, Field(ge=1, le=10**7)]


class Box(Settings):
    """The arguments of a `Box` space."""

    shape: list[Size] | None = None  # by default, that of the bounds
    low: Any = None  # a number, "-inf" or nested lists of them; by default, the least of the dtype
    high: Any = None
    dtype: Literal[
        "float32", "float64", "uint8", "uint16", "uint32", "int8", "int16", "int32", "int64", "bool"
    ] = "float32"


class Discrete(Settings):
    """The arguments of a `Discrete` space."""

    n: Size
    start: int = Field(0, ge=-(2**31), le=2**31)


class MultiDiscrete(Settings):
    """The arguments of a `MultiDiscrete` space."""

    nvec: Any
    start: Any = 0


class MultiBinary(Settings):
    """The arguments of a `MultiBinary` space."""

    n: Any


class Dict(Settings):
    """The parts of a `Dict` space, by name."""

    spaces: dict[str, Any]


class Tuple(Settings):
    """The parts of a `Tuple` space."""

    spaces: list[Any]


KINDS: dict[str, type[Settings]] = {
    "box": Box,
    "discrete": Discrete,
    "multi_discrete": MultiDiscrete,
    "multi_binary": MultiBinary,
    "dict": Dict,
    "tuple": Tuple,
}


def read_space(table: Any, where: str) -> Settings:
    """Validates the top level of a space's table. `where` is its dotted key."""
    if not isinstance(table, dict) or "kind" not in table:
        raise BadInput(f"{where} should be a table with a kind, such as {EXAMPLE}.")
    if where.count(".spaces.") > MAX_DEPTH:
        raise BadInput(f"{where[:80]} is nested more than {MAX_DEPTH} deep. Flatten it.")
    word = str(table["kind"]).strip().lower().replace("_", "")
    kind = next((kind for name, kind in KINDS.items() if name.replace("_", "") == word), None)
    if kind is None:
        raise BadInput(f"{where}.kind cannot be {table['kind']!r:.40}. {nearest(word, KINDS)}")
    return validate(kind, {key: value for key, value in table.items() if key != "kind"}, f"{where}.")


def with_spelt_infinities(value: Any) -> Any:
    """Replaces each infinity with "inf" or "-inf", since TOML has them and a record's JSON does not."""
    if isinstance(value, dict):
        return {key: with_spelt_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_spelt_infinities(item) for item in value]
    return str(value) if isinstance(value, float) and math.isinf(value) else value
