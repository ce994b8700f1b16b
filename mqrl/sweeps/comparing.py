"""What sets runs apart: their scores, and the settings in which they differ. `mqrl runs` needs it quickly."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from mqrl.api.terminal import number
from mqrl.config.paths import without_folder
from mqrl.config.tables import without_credentials
from mqrl.run.catalog import RawRecord
from mqrl.sweeps.stored import sign_of

Key = tuple[str, ...]

# These have a column of their own, or make no difference to training.
_NOT_COMPARED = {("seed",), ("env", "target"), ("algo", "name"), ("import_dirs",), ("track",)}
_ABSENT = object()


def figure_of(score: Mapping[str, Any], metric: str) -> float | None:
    """Returns the value of `eval.metric` in one of the evaluator's scores, or None if no episode gave it."""
    if metric == "return":
        return score.get("mean")
    merit = score.get("merit", [None])[0]
    return None if merit in (None, -sys.float_info.max) else sign_of(metric) * merit


def differing_settings(records: Mapping[str, RawRecord]) -> dict[str, dict[str, Any]]:
    """Returns, for each run, its values of the settings that differ among the runs on its environment.

    Only those count that a user gave to one of them, since many others follow from those.
    """
    found: dict[str, dict[str, Any]] = {name: {} for name in records}
    by_environment = defaultdict[str, dict[str, RawRecord]](dict)
    for name, record in records.items():
        by_environment[_environment(record)][name] = record
    for group in by_environment.values():
        given = {key for record in group.values() for key in _given_keys(record)}
        for key in sorted(given - _NOT_COMPARED):
            if any(key[:depth] in given or key[:depth] in _NOT_COMPARED for depth in range(1, len(key))):
                continue
            values = {name: _value(record.config, key) for name, record in group.items()}
            first = next(iter(values.values()))
            for name, value in values.items() if any(own != first for own in values.values()) else ():
                if value is not _ABSENT:
                    found[name][".".join(key)] = without_credentials(value, key[-1])
    return found


def seed_groups(records: Mapping[str, RawRecord]) -> list[list[str]]:
    """Gathers the runs that differ only in their seeds and their limits. Each run is in one group."""
    settings, alike = differing_settings(records), defaultdict[str, list[str]](list)
    for name, record in records.items():
        own = {key: value for key, value in settings[name].items() if not key.startswith("stop.")}
        alike[json.dumps([_environment(record), record.algo_name, own], sort_keys=True)].append(name)
    groups = []
    for names in alike.values():  # runs with one seed are no sample of seeds
        are_seeds = len({records[name].config["seed"] for name in names}) == len(names)
        groups += [names] if are_seeds else [[name] for name in names]
    return groups


def settings_text(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value_text(without_credentials(value, key))}" for key, value in settings.items())


def value_text(value: Any) -> str:
    """Formats a setting's value briefly, much as `--set` takes it."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}={value_text(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(value_text, value))}]"
    if isinstance(value, float) or value is None:
        return number(value).replace(",", "")
    return value if isinstance(value, str) else json.dumps(value)


def _environment(record: RawRecord) -> str:
    return without_folder(record.config["env"]["target"])


def _given_keys(record: RawRecord) -> Iterator[Key]:
    """Yields the keys that the user gave. An older record does not say, so there it yields them all."""
    if record.origins:
        yield from map(tuple, (*record.origins["from_file"], *record.origins["typed"]))
        return
    for name, section in record.config.items():
        yield from ((name, key) for key in section) if isinstance(section, dict) else ()


def _value(table: Any, key: Key) -> Any:
    for name in key:
        table = table.get(name, _ABSENT) if isinstance(table, dict) else _ABSENT
    return table
