"""Validates a table, and turns pydantic's complaints into sentences with the nearest valid name."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from mqrl.config.sections import NetworkSettings, PolicySettings
from mqrl.errors import BadInput, nearest

Model = TypeVar("Model", bound=BaseModel)

# By built-in algorithm, its settings' names. They are asked for only to suggest one.
Algorithms = Callable[[], Mapping[str, Collection[str]]]

_MEAN = "mean '"
_NETWORK_KEYS = [f"network.{name}" for name in NetworkSettings.model_fields]


def validate(
    model: type[Model], table: Mapping[str, Any], prefix: str = "", algorithms: Algorithms = dict
) -> Model:
    """Returns the table as a `model`, or raises BadInput. `prefix` goes before each key that it names."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(model, prefix, problem, algorithms) for problem in error.errors())
        raise BadInput("\n".join(list(problems)[:10])) from None


def _explain(model: type[BaseModel], prefix: str, problem: Mapping[str, Any], algorithms: Algorithms) -> str:
    """Turns one of pydantic's errors into a sentence."""
    key = prefix + ".".join(str(part) for part in problem["loc"])
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:  # name the whole key, as it was typed
            inner, value = next(iter(value.items()))
            key = f"{key}.{inner}"
        if own := re.match(r"policies\.[^.]*\.", key):  # as if that policy's table were the whole config
            within = prefix[own.end() :]
            known = _keys(model, within) if within else [*_keys(PolicySettings, ""), *_NETWORK_KEYS]
            hint = _suggest(key[own.end() :], list(known), within, algorithms())
            return f"There is no setting {key!r}. {hint.replace(_MEAN, _MEAN + own[0])}"
        hint = _suggest(re.sub(r"\.\d+(?=\.)", "", key), list(_keys(model, prefix)), prefix, algorithms())
        return f"There is no setting {key!r}. {hint}"
    if problem["type"] == "missing":
        return f"The setting {key} is missing."
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        return f"{key} cannot be {value!r}. {nearest(str(value), choices)}"
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key} should be a table of settings, not {value!r}."
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "list_type" and not isinstance(value, dict):
        items = value if re.fullmatch(r"[\d, ]+", str(value)) else repr(value)
        message = f"should be a list, in brackets: [{items}]"
    elif problem["type"] in ("int_parsing", "float_parsing"):
        message = "should be a plain number, written like 1000, 1_000_000, 0.99 or 3e-4"
    elif problem["type"] == "int_parsing_size":
        message = "is too large"
    elif problem["type"] == "string_type":
        message = "should be text, in quotes"
    if isinstance(value, dict):
        if problem["loc"]:
            return f"{key}: {message}."
        starts_with_a_key = "." in message.partition(" ")[0]
        return f"{message}." if starts_with_a_key else f"{message[0].upper()}{message[1:]}."
    key = key.removesuffix(".start") if key.startswith("algo.") else key
    return f"{key} = {repr(value)[:80]}: {message}."


def _suggest(key: str, known: list[str], prefix: str, algorithms: Mapping[str, Collection[str]]) -> str:
    """Returns a hint about which setting an unknown key may have meant."""
    if not known:
        return "The encoder takes no options."
    section, _, field = key.rpartition(".")
    owners = [name for name, settings in algorithms.items() if field in settings]
    if owners and key == f"algo.{field}":
        return f"It belongs to --algo {owners[0]}."
    if owners and not prefix:
        return f"Did you mean 'algo.{field}'?"
    moved = [name for name in known if name.endswith(f".{field}")]
    if len(moved) == 1:
        return f"Did you mean {moved[0]!r}?"
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
    if section and siblings:
        return nearest(field, siblings).replace("mean '", f"mean '{section}.")
    if prefix:
        return nearest(key, known)
    known = known + [f"algo.{name}" for settings in algorithms.values() for name in settings]
    by_field = {name.rpartition(".")[2]: name for name in reversed(known)}
    if not section and (close := difflib.get_close_matches(key.lower(), by_field, n=1, cutoff=0.75)):
        return f"Did you mean {by_field[close[0]]!r}?"
    return nearest(key, known) or "`mqrl config TARGET` prints every setting."


def _keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yields the dotted key of every setting in a model."""
    for name, field in model.model_fields.items():
        yield prefix + name
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from _keys(inner, f"{prefix}{name}.")
