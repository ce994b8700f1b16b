"""The schemas of segments from environments with several agents. docs/formats.md says what each array holds.

A step is one step of an environment, however many agents move in it.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from mqrl.errors import Corrupt
from mqrl.wire.schema import (
    F64,
    I64,
    MAX_TOTAL,
    METRICS_BYTES,
    Arrays,
    Layout,
    Schema,
    check_layout,
    check_names,
    check_reports,
    check_steps,
    reports,
    size_of,
)
from mqrl.wire.tensors import Tensors

JOINT = "joint"  # the name of a part that has all agents' steps side by side

Bounds = dict[str, tuple[np.ndarray | float, np.ndarray | float]]


def by_part(arrays: Arrays) -> dict[str, Tensors]:
    """Groups arrays named `PART/NAME` as {PART: {NAME: array}}. Those with no part have an empty PART."""
    parts: dict[str, Tensors] = defaultdict(dict)
    for key, array in arrays.items():
        part, _, name = key.partition("/") if key.find("/") > 0 else ("", "", key)
        parts[part][name] = array
    return dict(parts)


@dataclass(frozen=True)
class MultiAgentSchema:
    """A segment of parts: a trajectory for each policy that learns, under its number, or one joint table."""

    parts: dict[str, Schema]
    policies: list[str]  # by number
    agents: int
    max_steps: int
    info_fields: int

    @property
    def shape(self) -> list[int]:
        numbers = [int(part) for part in self.parts if part != JOINT]
        return [self.max_steps, self.info_fields, *next(iter(self.parts.values())).shape, *numbers]

    def layout(self, episodes: int = 0, returns: int = 0, outcomes: int = 0) -> Layout:
        own = {"steps": ((), I64), "returns": ((returns, 2), F64), "outcomes": ((outcomes, 2), F64)}
        return {**own, **reports(episodes, self.info_fields)}

    def nbytes(self, *, worst_case: bool = False) -> int:
        ends = self.max_steps if worst_case else 0
        parts = sum(part.nbytes(worst_case=worst_case) for part in self.parts.values())
        return parts + size_of(self.layout(ends, ends * self.agents, ends)) + ends * METRICS_BYTES

    def steps(self, arrays: Arrays) -> int:
        return int(arrays["steps"])

    def check(self, arrays: Arrays, steps: int) -> None:
        parts = by_part(arrays)
        own = parts.pop("", {})
        check_names(self.layout(), own)
        check_layout(self.layout(*(own[name].size // 2 for name in ("episodes", "returns", "outcomes"))), own)
        check_steps(self.steps(own), steps, self.max_steps)
        for name, part in parts.items():
            if name not in self.parts:
                raise Corrupt(f"it has the part {name[:40]!r}, which is no policy that learns")
            try:
                self.parts[name].check(part, self.parts[name].steps(part))
            except KeyError as error:
                raise Corrupt(f"the array {name}/{error.args[0]} is missing") from None
            except Corrupt as error:
                policy = name != JOINT and self.policies[int(name)]
                raise Corrupt(f"for the policy {policy!r}, {error}" if policy else str(error)) from None
        check_reports(own)
        (policy, total), points = own["returns"].T, own["outcomes"][:, 1]
        if not np.isin(policy, np.arange(len(self.policies))).all() or (np.abs(total) > MAX_TOTAL).any():
            raise Corrupt("the field 'returns' names no policy, or has an impossible total")
        if ((points < 0) | (points > 1)).any():
            raise Corrupt("the field 'outcomes' has points outside 0 to 1")


@dataclass(frozen=True)
class TableSchema:
    """A segment with a row for each step: the moves of finished games, or the joint steps of agents."""

    columns: Layout  # of one row
    bounds: Bounds  # of a column's values, inclusive
    full_rows: int
    max_rows: int
    info_fields: int = 0
    header: Layout = field(default_factory=dict)  # the arrays that a segment has once

    @property
    def shape(self) -> list[int]:
        return [self.max_rows, self.info_fields]

    def layout(self, rows: int, episodes: int = 0) -> Layout:
        columns = {name: ((rows, *shape), dtype) for name, (shape, dtype) in self.columns.items()}
        return {**columns, **self.header, **reports(episodes, self.info_fields)}

    def nbytes(self, *, worst_case: bool = False) -> int:
        return size_of(
            self.layout(self.max_rows, self.max_rows) if worst_case else self.layout(self.full_rows)
        )

    def steps(self, arrays: Arrays) -> int:
        return next(iter(arrays[next(iter(self.columns))].shape), 0)

    def check(self, arrays: Arrays, steps: int) -> None:
        check_names(self.layout(0), arrays)
        check_steps(self.steps(arrays), steps, self.max_rows)
        check_layout(self.layout(steps, arrays["episodes"].size // 2), arrays)
        check_reports(arrays)
        for name, (low, high) in self.bounds.items():
            values = arrays[name].reshape(steps, -1)
            if (outside := (values < low) | (values > high)).any():
                value, *ends = (np.broadcast_to(x, values.shape)[outside][0] for x in (values, low, high))
                where = "{:g}, outside [{:g}, {:g}]".format(value, *ends)
                raise Corrupt(f"the field {name!r} has a value that is out of range: {where}")
