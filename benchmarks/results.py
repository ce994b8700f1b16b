"""The runs of `benchmarks.speed`, as they are kept in JSON, and the figures that are made of them."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.comparisons import Row, runs_once
from benchmarks.processes import BenchmarkError
from benchmarks.workloads import Run


@dataclass(frozen=True)
class Part:
    """One workload's runs, which took turns on one machine."""

    hardware: str
    versions: dict[str, dict[str, str]]
    rounds: int
    runs: dict[str, list[Run]] = field(default_factory=dict)


Results = dict[str, Part]  # by workload


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float
    unsolved: int
    runs: int
    rounds: int

    @property
    def is_lower_bound(self) -> bool:
        """Whether the median rests on a run that was stopped at its limit."""
        return 2 * self.unsolved >= self.runs


def figure(results: Results, row: Row, runner: str) -> Figure | None:
    part = results.get(row.workload)
    if part is None or not (runs := part.runs.get(runner)):
        return None
    values = [getattr(run, row.figure) for run in runs]
    unsolved = sum(run.solved is False for run in runs)
    rounds = 1 if runs_once(row.workload, runner) else part.rounds
    return Figure(statistics.median(values), min(values), max(values), unsolved, len(runs), rounds)


def save(results: Results, file: Path) -> None:
    (draft := file.with_suffix(".new")).write_text(json.dumps(results, indent=1, default=asdict) + "\n")
    draft.replace(file)


def load(file: Path) -> Results:
    results = {}
    try:
        for workload, part in json.loads(file.read_text()).items():
            runs = {runner: [Run(**run) for run in runs] for runner, runs in part["runs"].items()}
            results[workload] = Part(**{**part, "runs": runs})
    except FileNotFoundError:
        raise BenchmarkError(f"There are no results: no run has been saved in {file}.") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise BenchmarkError(f"{file} holds no results of this benchmark. Name another folder.") from None
    return results
