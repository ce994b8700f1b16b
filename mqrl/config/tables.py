"""Nested tables of settings: reading them from TOML or `--set`, merging them and comparing them."""

import io
import json
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mqrl.errors import BadInput

Table = dict[str, Any]

MAX_FILE_BYTES = 1 << 20

_QUERY = re.compile(r"(?<=[?&])([\w.-]+)=[^&#\s]*")  # a parameter of a URL
_CREDENTIAL = re.compile(
    r"authorization|(password|passwd|secret|token|(api|access|licen[cs]e|secret).?key)$", re.IGNORECASE
)


def read_toml(file: Path) -> Table:
    """Reads a config file, in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends."""
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read the config {file.absolute()}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{file} is over 1 MB, the limit for a config.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{file} is not UTF-8 text at line {line}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not valid TOML: {error}.{_point_at(text, str(error))}") from None


def _point_at(text: str, complaint: str) -> str:
    """Returns the line at fault, and what is wrong with it where the eye cannot tell."""
    if not (position := re.search(r"at line (\d+), column (\d+)", complaint)):
        return ""
    line = text.split("\n")[int(position[1]) - 1]
    found, hint = line[int(position[2]) - 1 :][:1], ""
    if not found.isascii():
        hint = f"\nIt has a {unicodedata.name(found, 'strange character').lower()}. Retype it in plain ASCII."
    elif re.search(r'"[^"]*\\', line):
        hint = "\nA backslash between double quotes is an escape. Put a path in single quotes."
    elif found.isalpha() and "Invalid value" in complaint:
        hint = "\nText needs quotes, and true and false are lower case."
    return f"\n  {''.join(c if c.isprintable() else ' ' for c in line.strip()[:120])}{hint}"


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses `KEY=VALUE` texts into {dotted key: value}. A value is TOML, and a bare word is a string."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key or not text:
            raise BadInput(f"--set takes KEY=VALUE, such as algo.lr=3e-4, not {assignment!r}.")
        values[key] = _parse_value(key, text)
    return values


def _parse_value(key: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text[0] not in "[{\"'" and ("#" in text or "\n" in text):
        return text  # TOML would cut it short
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError) as error:
        if text[0] in "[{":
            raise BadInput(
                f"The value of {key} is not valid TOML ({error}). Strings inside it need quotes."
            ) from None
    try:
        return float(text) if text[-1].isdigit() and "." in text else text  # TOML refuses `.5`
    except ValueError:
        return text


def run_overrides(
    settings: Mapping[str, Any],
    algo: Any = None,
    collectors: Any = None,
    seed: Any = None,
    steps: Any = None,
    minutes: Any = None,
    target_return: Any = None,
) -> dict[str, Any]:
    """Returns `settings` together with the options that are short names for settings, by dotted key."""
    named = {"algo.name": algo, "collector.count": collectors, "seed": seed}
    named |= {"stop.steps": steps, "stop.minutes": minutes, "stop.target_return": target_return}
    return {**settings, **{key: value for key, value in named.items() if value is not None}}


def nest(values: Mapping[str, Any]) -> Table:
    """Turns {"algo.lr": 1} into {"algo": {"lr": 1}}."""
    table: Table = {}
    for key, value in values.items():
        branch = value
        for part in reversed(key.split(".")):
            branch = {part.strip(): branch}
        table = merge(table, branch)
    return table


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns {"algo": {"lr": 1}} into {"algo.lr": 1}."""
    values = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values.update(flatten(value, f"{prefix}{key}."))
        else:
            values[prefix + key] = value
    return values


def without_credentials(value: Any, name: str = "") -> Any:
    """Returns a value with `***` for the credentials in each URL, and for text that is named as a key."""
    if isinstance(value, dict):
        return {key: without_credentials(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item, name) for item in value]
    if isinstance(value, str):
        return (
            "***" if _CREDENTIAL.search(name) else _QUERY.sub(_masked, re.sub(r"://\S*@", "://***@", value))
        )
    return "***" if re.search("passw|secret", name.lower()) and type(value) is int else value


def _masked(parameter: re.Match[str]) -> str:
    return f"{parameter[1]}=***" if _CREDENTIAL.search(parameter[1]) else parameter[0]


def merge(under: Table, over: Table, path: tuple[str, ...] = ()) -> Table:
    """Returns `under` with `over` laid on it, table by table. A schedule of another kind is replaced."""
    merged = dict(under)
    for key, value in over.items():
        below = merged.get(key)
        if isinstance(value, dict) and isinstance(below, dict):
            replaced = path == ("algo",) and _takes_other_keys(below, value)
            merged[key] = value if replaced else merge(below, value, (*path, key))
        else:
            merged[key] = value
    return merged


def _takes_other_keys(under: Table, over: Table) -> bool:
    """Whether two schedules are of kinds whose keys do not fit each other."""
    groups = {"constant": "start", "linear": "decay", "cosine": "decay", "piecewise": "points"}
    old, new = (groups.get(str(table.get("kind")).strip().lower()) for table in (under, over))
    return bool(old and new) and old != new


def differences(old: Table, new: Table) -> dict[str, str]:
    """Returns {dotted key: "old -> new"} for each setting that differs."""
    return {key: as_arrow(*pair) for key, pair in changed_values(old, new).items()}


def changed_values(old: Table, new: Table) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each setting that differs, by dotted key."""
    before, after = flatten(old), flatten(new)
    for own, other in ((before, after), (after, before)):
        # A schedule that replaces a number, or that a number replaces, is one change.
        for key in [key for key, value in other.items() if isinstance(value, float) and f"{key}.kind" in own]:
            parts = [name for name in own if name.startswith(f"{key}.")]
            own[key] = {name.removeprefix(f"{key}."): own.pop(name) for name in parts}
    return {
        key: (before.get(key), after.get(key))
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    }


def as_arrow(old: Any, new: Any) -> str:
    return " -> ".join("none" if value is None else repr(value) for value in (old, new))
