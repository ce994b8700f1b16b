"""Nested tables of settings: read from TOML or `--set`, merged, compared and written."""

import codecs
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mqrl.errors import BadInput

Table = dict[str, Any]

MAX_FILE_BYTES = 1 << 20


def read_toml(file: Path) -> Table:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read the config {file.absolute()}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{file} is over 1 MB, the limit for a config.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{file} is not UTF-8 text at line {line}. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{file} is not valid TOML: {error}.") from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts as {dotted key: value}. A value is TOML, and a bare word is a string."""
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
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if text[0] in "[{":
            raise BadInput(
                f"The value of {key} is not valid TOML ({error}). Strings inside it need quotes."
            ) from None
    try:
        return float(text) if text[-1].isdigit() and "." in text else text  # TOML refuses `.5`
    except ValueError:
        return text


def nest(values: Mapping[str, Any]) -> Table:
    """{"algo.lr": 1} as {"algo": {"lr": 1}}."""
    table: Table = {}
    for key, value in values.items():
        branch = value
        for part in reversed(key.split(".")):
            branch = {part.strip(): branch}
        table = merge(table, branch)
    return table


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values.update(flatten(value, f"{prefix}{key}."))
        else:
            values[prefix + key] = value
    return values


def merge(under: Table, over: Table) -> Table:
    merged = dict(under)
    for key, value in over.items():
        below = merged.get(key)
        both_tables = isinstance(value, dict) and isinstance(below, dict)
        merged[key] = merge(under[key], value) if both_tables and not _new_kind(under[key], value) else value
    return merged


def _new_kind(under: Table, over: Table) -> bool:
    """A schedule of another kind replaces the one below it, whose keys would not fit."""
    kinds = ("constant", "linear", "cosine", "piecewise")
    return under.get("kind") in kinds and over.get("kind", under["kind"]) != under["kind"]


def differences(old: Table, new: Table) -> dict[str, str]:
    """{dotted key: "old -> new"} for each setting that differs."""
    before, after = flatten(old), flatten(new)
    return {
        key: f"{_show(before.get(key))} -> {_show(after.get(key))}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    }


def _show(value: Any) -> str:
    return "none" if value is None else repr(value)
