"""Rewrites the table of settings in docs/configuration.md from the settings classes."""

import json
from pathlib import Path

from pydantic import BaseModel

from mqrl import algorithms
from mqrl.config.sections import (
    SAMPLED_SELF_PLAY_DEFAULTS,
    SELF_PLAY_DEFAULTS,
    MlflowSettings,
    PolicySettings,
    PolicyStart,
    WandbSettings,
)
from mqrl.config.settings import Config
from mqrl.config.tables import flatten

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
BUILT_IN = {name: algorithms.built_in(name).Settings for name in algorithms.BUILT_IN}
HEADING = "## Every setting\n"


def reference() -> str:
    rows = ["| key | default | |", "|---|---|---|"]
    for section, field in Config.model_fields.items():
        if section == "algo":
            rows += _algorithm_rows()
        elif section == "track":
            rows += _rows(section, field.annotation)
            rows += _rows("track.wandb", WandbSettings) + _rows("track.mlflow", MlflowSettings)
        elif isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            rows += _rows(section, field.annotation)
        elif section == "policies":
            rows += _rows("policies.NAME", PolicySettings) + _rows("policies.NAME.start", PolicyStart)
        elif section != "plugin":  # which mqrl works out itself
            rows.append(f"| `{section}` | {_shown(field.default)} | {field.description} |")
    return f"{HEADING}\n{_other_defaults()}\n\n" + "\n".join(rows) + "\n"


def _rows(section: str, settings: type[BaseModel]) -> list[str]:
    return [
        f"| `{section}.{name}` | {'' if own.is_required() else _shown(own.default)} | {own.description} |"
        for name, own in settings.model_fields.items()
    ]


def _other_defaults() -> str:
    tables = {f"`{name}`": settings.defaults for name, settings in BUILT_IN.items() if settings.defaults}
    owners: dict[str, list[str]] = {}
    for who, table in (
        tables
        | {
            "Self-play, where its algorithm has none": SELF_PLAY_DEFAULTS,
            "Self-play with `ppo` or `impala`": SAMPLED_SELF_PLAY_DEFAULTS,
        }
    ).items():
        values = ", ".join(f"`{key}` {_shown(value)}" for key, value in flatten(table).items())
        owners.setdefault(values, []).append(who)
    lines = [f"- {', '.join(names)}: {values}" for values, names in owners.items()]
    return "Some algorithms bring other defaults than the table's:\n\n" + "\n".join(lines)


def _algorithm_rows() -> list[str]:
    rows = []
    fields = {name: field for settings in BUILT_IN.values() for name, field in settings.model_fields.items()}
    for name, field in fields.items():
        owners: dict[str, list[str]] = {}  # by default
        for algorithm, settings in BUILT_IN.items():
            if name in settings.model_fields:
                owners.setdefault(_shown(settings.model_fields[name].default), []).append(algorithm)
        default = "; ".join(f"{', '.join(names)}: {value}" for value, names in owners.items())
        if list(owners.values()) == [list(BUILT_IN)]:
            default = next(iter(owners))
        default = _shown(algorithms.AUTO) if name == "name" else default
        rows.append(f"| `algo.{name}` | {default} | {field.description} |")
    return rows


def _shown(value: object) -> str:
    if value is None:
        return "unset"
    return f"`{json.dumps(value.model_dump() if isinstance(value, BaseModel) else value)}`"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + reference())
