"""A sweep's state, as small JSON objects under `NAME/sweep/`. docs/formats.md specifies them.

Configs and results are written once, by the holder of a trial's lease, under the generation of that lease.
The highest generation counts, so a host that wakes from a freeze overwrites nothing. `mqrl runs` needs this
module, so it imports little.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from mqrl.errors import Corrupt, require_format
from mqrl.run.catalog import plan_key
from mqrl.store import Missing, Store
from mqrl.store.layout import FORMAT, to_json

Curve = list[list[float]]  # [steps, score] pairs, in rising order of steps

_KEY = re.compile(r"/sweep/([a-z]+)/(\d+)-(\d+)(?:\.[0-9a-f]+)?\.json$")


@dataclass(frozen=True)
class Plan:
    """What a sweep's first command settled, for all later ones and all hosts."""

    file: dict[str, Any]  # the `identity` of its file
    space: dict[str, dict[str, Any]]
    method: str
    seed: int  # the first of a config's seeds
    seeds: int
    metric: str
    algo: str | None  # what `auto` chose, if the file left that open
    curves: str  # whose scores the trials are pruned by: "training" or "evaluator"
    code: dict[str, str]  # the hash of each of the user's files, by its name

    @property
    def sign(self) -> int:
        return sign_of(self.metric)


@dataclass(frozen=True)
class Result:
    """How a trial ended."""

    state: str  # finished, pruned or failed
    score: float | None = None  # by `eval.metric`
    mean: float | None = None  # the return in the same episodes
    version: int | None = None  # the one that has this score
    sample: bool = False  # whether it scored with sampled actions
    steps: int = 0
    reached: bool = False  # whether it met the target return
    curve: Curve = field(default_factory=list)
    problem: str | None = None


@dataclass(frozen=True)
class Standing:
    """Where a config stands, going by the results of its trials."""

    state: str  # open, finished, pruned or failed
    score: float | None  # the mean over its seeds that have one
    rank: tuple[float, ...]  # higher is better


class StoredSweep:
    """One sweep in a store, as far as it has been read. No object is read twice."""

    def __init__(self, store: Store, name: str, plan: Plan) -> None:
        self.store, self.name, self.plan = store, name, plan
        self.configs: dict[int, dict[str, Any]] = {}  # the swept settings, by config
        self.results: dict[int, Result] = {}  # by trial
        self.rescores: dict[int, dict[str, Any]] = {}  # by trial
        self.leases: dict[int, dict[str, int]] = {}  # by trial: each key, with its generation
        self._read: set[str] = set()

    @classmethod
    def open(cls, store: Store, name: str) -> "StoredSweep | None":
        """Reads the sweep of that name, or returns None if the store has none."""
        try:
            sweep = cls(store, name, Plan(**read_object(store, plan_key(name))))
        except Missing:
            return None
        sweep.refresh()
        return sweep

    def write_plan(self) -> None:
        self.store.put(plan_key(self.name), to_json(asdict(self.plan)))

    def refresh(self) -> None:
        """Lists the sweep's objects, and reads those that are new."""
        leases: dict[int, dict[str, int]] = {}
        newest: dict[tuple[str, int], str] = {}
        for found in filter(None, map(_KEY.search, self.store.keys(f"{self.name}/sweep/"))):
            if found[1] == "leases":
                leases.setdefault(int(found[2]), {})[found.string] = int(found[3])
            else:
                newest[found[1], int(found[2])] = found.string  # the keys are sorted
        for (kind, number), key in newest.items():
            if key not in self._read:
                self._note(kind, number, key, read_object(self.store, key))
        self.leases = leases

    def write(self, kind: str, number: int, generation: int, fields: Mapping[str, Any]) -> None:
        """Stores one of the `configs`, `results` or `rescores`."""
        self.store.put(key := f"{self.stem(kind, number, generation)}.json", to_json(fields))
        self._note(kind, number, key, fields)

    def stem(self, kind: str, number: int, generation: int) -> str:
        return f"{self.name}/sweep/{kind}/{number:07d}-{generation:06d}"

    def run(self, trial: int) -> str:
        return f"{self.name}-{trial}"

    def trials_of(self, config: int) -> range:
        return range(config * self.plan.seeds, (config + 1) * self.plan.seeds)

    @property
    def trials(self) -> list[int]:
        """The trials of all the configs that have been drawn."""
        return [trial for config in sorted(self.configs) for trial in self.trials_of(config)]

    def settings(self, trial: int) -> dict[str, Any]:
        """Returns the settings that a trial has over those of the file."""
        config, nth = divmod(trial, self.plan.seeds)
        return self.configs[config] | ({"seed": self.plan.seed + nth} if self.plan.seeds > 1 else {})

    def standing(self, config: int) -> Standing:
        """Ranks a config by its mean score. Ties go to the higher return, and then to the fewer steps.

        One that failed under some seeds ranks below all that finished under each.
        """
        results = [self.results[trial] for trial in self.trials_of(config) if trial in self.results]
        states = {result.state for result in results} | (
            {"open"} if len(results) < self.plan.seeds else set()
        )
        state = next(name for name in ("pruned", "open", "finished", "failed") if name in states)
        scores = [result.score for result in results if result.score is not None]
        means = [result.mean for result in results if result.mean is not None]
        score, steps = fmean(scores) if scores else None, sum(result.steps for result in results)
        rank = (state == "finished", bool(scores), "failed" not in states, self.plan.sign * (score or 0))
        return Standing(state, score, (*rank, fmean(means or [0]), -steps))

    def ranking(self) -> list[int]:
        """Returns the configs, best first."""
        return sorted(sorted(self.configs), key=lambda config: self.standing(config).rank, reverse=True)

    def _note(self, kind: str, number: int, key: str, fields: Mapping[str, Any]) -> None:
        if kind == "configs":
            self.configs[number] = fields["settings"]
        elif kind == "results":
            self.results[number] = Result(**fields)
        elif kind == "rescores":
            self.rescores[number] = dict(fields)
        self._read.add(key)


def read_object(store: Store, key: str) -> dict[str, Any]:
    """Returns the fields of one of a sweep's objects, or raises Missing."""
    try:
        fields: dict[str, Any] = json.loads(store.get(key))
    except ValueError:
        raise Corrupt(f"{key} in {store.url} is damaged. Restore it, or pick another --run.") from None
    require_format(fields.pop("format", None), FORMAT, key)
    return fields


def sign_of(metric: str) -> int:
    """Returns the factor that makes higher scores the better ones under this `eval.metric`."""
    return -1 if metric.startswith("-") else 1
