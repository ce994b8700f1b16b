"""A segment that is a table, with a row for each step: the moves of finished games, or joint steps."""

from dataclasses import dataclass, field

import numpy as np

from mqrl.errors import Corrupt
from mqrl.wire.form import (
    BOOL,
    F32,
    I64,
    Arrays,
    Layout,
    check_layout,
    check_names,
    check_reports,
    check_steps,
    reports,
    size_of,
)
from mqrl.wire.spaces import EnvSpec

Bounds = dict[str, tuple[np.ndarray | float, np.ndarray | float]]


@dataclass(frozen=True)
class RowsFormat:
    columns: Layout  # of one row
    bounds: Bounds  # of a column's values, inclusive
    full_rows: int
    max_rows: int
    info_fields: int = 0
    header: Layout = field(default_factory=dict)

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


def game_format(spec: EnvSpec, full_rows: int, games: int) -> RowsFormat:
    """The moves of whole games, for `alphazero`. Values are the mover's, from -1 to 1.

    `visits` are the search's shares, `searched` its value, and `outcome` how the game ended. `champion` is
    the version that searched, or -1 if that was the segment's own.
    """
    assert spec.game
    leaf = spec.observation.leaves[0]
    columns = {"obs.0": (leaf.shape, F32), "mask": ((spec.logits,), BOOL), "visits": ((spec.logits,), F32)}
    columns |= dict.fromkeys(("searched", "outcome"), ((), F32))
    bounds: Bounds = {"visits": (0, 1), "searched": (-1, 1), "outcome": (-1, 1)}
    most = full_rows + games * spec.game["max_moves"]
    return RowsFormat(columns, bounds, full_rows, most, header={"champion": ((), I64)})


def joint_format(spec: EnvSpec, rows: int, ensemble: int) -> RowsFormat:
    """Steps of all agents at once, for `maddpg`.

    Agent A has `A.obs.N`, `A.next.N`, `A.choice`, `A.real` and, with masks, `A.mask` and `A.next_mask`.
    With a column an agent, `acts` says who moved, `goes_on` who has a next observation, and `member` which
    sub-policy each has in this episode.
    """
    each = (len(spec.agents),)
    columns: Layout = {"reward": (each, F32), "acts": (each, BOOL), "goes_on": (each, BOOL)}
    columns["member"] = (each, np.dtype(np.uint8))
    bounds: Bounds = {"member": (0, ensemble - 1)}
    for agent, own in enumerate(spec.agents.values()):
        for n, leaf in enumerate(own.observation.leaves):
            names = (f"{agent}.obs.{n}", f"{agent}.next.{n}")
            columns |= dict.fromkeys(names, (leaf.shape, leaf.wire_dtype))
            bounds |= dict.fromkeys(names if leaf.kind != "box" else (), (leaf.low, leaf.high))
        columns[f"{agent}.choice"] = ((len(own.choices),), np.dtype(np.int32))
        columns[f"{agent}.real"] = ((own.reals,), F32)
        bounds |= {f"{agent}.choice": (0, own.choices - 1), f"{agent}.real": (-1, 1)}
        if own.mask_in:
            columns |= dict.fromkeys((f"{agent}.mask", f"{agent}.next_mask"), ((own.logits,), BOOL))
    return RowsFormat(columns, bounds, rows, rows)
