"""Reads a sweep's file: its `[sweep]` table, the space in that, and the config that the rest of it is."""

import copy
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from mqrl.config.paths import expand_home, note_import_dirs
from mqrl.config.section import Settings
from mqrl.config.tables import Table, flatten, merge, nest, read_toml
from mqrl.config.validation import validate
from mqrl.errors import BadInput
from mqrl.run.configure import read_given

# By dotted key: {"choices"}, or {"low", "high", "log"}. In a plan, int bounds mean whole numbers.
Space = dict[str, dict[str, Any]]

USUAL_TRIALS = 20
MAX_TRIALS = 10_000

_FORMS = "Write { low = 1e-5, high = 1e-2, log = true } or { choices = [1, 2] }."


class SweepSettings(Settings):
    """`[sweep]` says what `mqrl sweep` searches, and how."""

    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    seeds: int = Field(1, ge=1, le=100)
    parallel: int = Field(1, ge=1, le=256)
    method: Literal["tpe", "random", "grid"] = "tpe"
    prune: bool = True
    space: dict[str, Any] | None = None


class Dimension(Settings):
    """The values that one setting may take: a range, or a list."""

    low: int | float | None = Field(None, ge=-1e15, le=1e15)
    high: int | float | None = Field(None, ge=-1e15, le=1e15)
    log: bool = False
    choices: list[Any] | None = Field(None, max_length=MAX_TRIALS)


@dataclass(frozen=True)
class SweepFile:
    """A sweep's file as it was read, with the command's options over it. Later edits reach no trial."""

    path: Path
    settings: SweepSettings
    space: Space | None  # None leaves it to the algorithm, and an empty one repeats the config
    table: Table  # the config, with its paths as they are written

    @property
    def identity(self) -> Table:
        """What each command of one sweep must agree on. The number of trials and the pruning may change."""
        space = "the algorithm's" if self.space is None else self.space or "none, so only seeds"
        return {
            **self.table,
            "sweep": {**self.settings.model_dump(include={"seeds", "method"}), "space": space},
        }

    def config(self, settings: Mapping[str, Any]) -> Table:
        """Returns the config under these settings, with paths that hold in any folder."""
        given = read_given(str(self.path), settings, copy.deepcopy(self.table))
        note_import_dirs(given.table, given.folders)
        return given.table

    def configs_in(self, space: Space) -> int:
        """Returns how many configs the sweep is to try. None is tried twice."""
        usual = MAX_TRIALS if self.settings.method == "grid" else USUAL_TRIALS
        return int(min(self.settings.trials or usual, size_of(space)))


def read_sweep_file(file: str, overrides: Mapping[str, Any]) -> SweepFile:
    """Reads the file and checks its `[sweep]`. `overrides` has dotted keys."""
    if not file.strip().lower().endswith(".toml"):
        raise BadInput(f"A sweep is described by a .toml file with a [sweep] table, not by {file[:80]!r}.")
    path = expand_home(file.strip())
    table = merge(nest(read_toml(path)), typed := nest(overrides))
    if not isinstance(own := table.pop("sweep", {}), dict):
        raise BadInput("sweep is a table. Write [sweep], and under it lines such as trials = 12.")
    settings = validate(SweepSettings, own, "sweep.")
    space = dict(sorted(_dimensions(settings.space or {}), key=lambda d: d[0])) or None
    if space is None and "seeds" in own and (settings.trials == 1 or not own.keys() & {"trials", "method"}):
        space = {}
    if space is None and settings.method == "grid":
        raise BadInput(
            'A grid needs a space, as in sweep.space = { "algo.lr" = { choices = [1e-4, 1e-3] } }.'
        )
    for key in space or ():
        if key in ("eval", "eval.metric"):
            raise BadInput(f"sweep.space cannot have {key}: scores by two metrics cannot be compared.")
        if key == "seed" and settings.seeds > 1:
            raise BadInput("sweep.space has seed, and so has sweep.seeds. Remove one of them.")
        if key in flatten(typed):
            raise BadInput(f"An option sets {key}, and sweep.space searches it. Remove one of them.")
    return SweepFile(path, settings, space, table)


def values_of(dimension: Mapping[str, Any]) -> list[Any] | range | None:
    """Returns every value of a plan's dimension, or None if it is a range of floats."""
    if "choices" in dimension:
        return list(dimension["choices"])
    return range(dimension["low"], dimension["high"] + 1) if isinstance(dimension["low"], int) else None


def size_of(space: Space) -> float:
    """Returns the number of configs in a plan's space, which may be infinite."""
    return math.prod(math.inf if (own := values_of(d)) is None else float(len(own)) for d in space.values())


def _dimensions(table: Table, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each dimension with its dotted key. TOML nests a key that has no quotes, and that is undone."""
    for name, value in table.items():
        key = prefix + name.strip()
        if isinstance(value, list):
            yield key, _checked(key, {"choices": value})
        elif not (isinstance(value, dict) and value):
            raise BadInput(f"In sweep.space, {key} = {value!r:.80} is no range and no list. {_FORMS}")
        elif "choices" in value or not all(isinstance(inner, dict | list) for inner in value.values()):
            yield key, _checked(key, value)
        else:
            yield from _dimensions(value, f"{key}.")


def _checked(key: str, table: Table) -> dict[str, Any]:
    where = f"sweep.space.{key}"
    own = validate(Dimension, table, f"{where}.")
    if own.choices is not None:
        if table.keys() != {"choices"} or not own.choices:
            raise BadInput(f"{where} needs one choice or more, and nothing beside them. {_FORMS}")
        try:
            distinct = {json.dumps(choice, allow_nan=False, sort_keys=True): choice for choice in own.choices}
        except (TypeError, ValueError):
            raise BadInput(f"{where} can hold only finite numbers, strings, lists and tables.") from None
        return {"choices": list(distinct.values())}
    if own.low is None or own.high is None:
        raise BadInput(f"{where} needs both low and high. {_FORMS}")
    if own.low >= own.high:
        raise BadInput(f"{where} has low = {own.low:g}, which is not below high = {own.high:g}.")
    if own.log and own.low <= 0:
        raise BadInput(f"{where} has log = true, so its low must be above 0.")
    return {"low": own.low, "high": own.high, "log": own.log}
