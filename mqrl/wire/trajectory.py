"""The usual segment, a trajectory: T steps of B copies. docs/formats.md says what each array holds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mqrl.config.algo import HINDSIGHT_GOALS
from mqrl.errors import Corrupt
from mqrl.wire.schema import (
    BOOL,
    F32,
    I64,
    METRICS_BYTES,
    Arrays,
    Layout,
    check_layout,
    check_names,
    check_reports,
    reports,
    size_of,
)
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import under

HINDSIGHT = "hindsight/"  # starts the names of the arrays that hold relabelled steps


@dataclass(frozen=True)
class TrajectorySchema:
    """The arrays of a trajectory of up to `max_steps` steps in each of `envs` columns."""

    spec: EnvSpec
    max_steps: int
    envs: int
    state_size: int
    info_fields: int
    priorities: bool = False
    hindsight: bool = False  # whether it may carry a trajectory of relabelled steps

    @cached_property
    def relabelled(self) -> "TrajectorySchema":
        """The trajectory under `HINDSIGHT`. It has room to spare, since steps come an episode at a time."""
        steps = self.max_steps * self.envs * HINDSIGHT_GOALS * 3 // 2
        return _Relabelled(self.spec, steps, 1, 0, 0, self.priorities)

    @property
    def shape(self) -> list[int]:
        return [self.max_steps, self.envs, self.info_fields]

    def layout(self, steps: int, truncations: int = 0, episodes: int = 0) -> Layout:
        """Returns each array's shape and dtype, for so many steps, truncations and finished episodes."""
        spec, grid = self.spec, (steps, self.envs)
        arrays: Layout = {}
        for n, leaf in enumerate(spec.observation.leaves):
            arrays[f"obs.{n}"] = ((steps + 1, self.envs, *leaf.shape), leaf.wire_dtype)
            arrays[f"final.{n}"] = ((truncations, *leaf.shape), leaf.wire_dtype)
        discrete = np.dtype(np.uint8 if spec.discrete_sizes.max(initial=0) <= 256 else np.int32)
        arrays |= {
            "choice": ((*grid, len(spec.discrete_sizes)), discrete),
            "real": ((*grid, spec.continuous_size), F32),
        }
        arrays |= dict.fromkeys(("logp", "reward"), (grid, F32))
        arrays |= dict.fromkeys(("terminated", "truncated", "valid"), (grid, BOOL))
        arrays |= {**reports(episodes, self.info_fields), "stream": ((2,), I64)}
        if spec.mask_in:
            shapes = {"mask": grid, "last_mask": (self.envs,), "final_mask": (truncations,)}
            arrays |= {name: ((*shape, spec.logits), BOOL) for name, shape in shapes.items()}
        if self.priorities:
            arrays["priority"] = (grid, F32)
        if self.state_size:
            arrays["state"] = ((self.envs, self.state_size), F32)
        return arrays

    def nbytes(self, *, worst_case: bool = False) -> int:
        """Returns a full segment's size before compression. In the worst case, every step ends an episode."""
        ends = self.max_steps * self.envs if worst_case else 0
        relabelled = self.relabelled.nbytes(worst_case=worst_case) if self.hindsight else 0
        return size_of(self.layout(self.max_steps, ends, ends)) + ends * METRICS_BYTES + relabelled

    def steps(self, arrays: Arrays) -> int:
        return int(np.count_nonzero(arrays["valid"]))

    def check(self, arrays: Arrays, steps: int) -> None:
        if self.hindsight and (part := under(HINDSIGHT, arrays)):
            self.check({name: own for name, own in arrays.items() if not name.startswith(HINDSIGHT)}, steps)
            try:
                self.relabelled.check(part, np.size(part.get("valid", ())))
            except Corrupt as error:
                raise Corrupt(f"among its relabelled steps, {error}") from None
            return
        check_names(self.layout(0), arrays)
        length = arrays["valid"].shape[0] if arrays["valid"].ndim else 0
        if not 1 <= length <= self.max_steps:
            raise Corrupt(f"it has {length} steps of each environment; the run allows 1 to {self.max_steps}")
        layout = self.layout(length, int(np.count_nonzero(arrays["truncated"])), arrays["episodes"].size // 2)
        check_layout(layout, arrays, self._field)
        if (valid := self.steps(arrays)) != steps or not steps:
            raise Corrupt(f"it has {valid} steps where its entry says {steps}")
        self._check_ranges(arrays)

    def _check_ranges(self, arrays: Arrays) -> None:
        spec, discrete = self.spec, arrays["choice"]
        if (arrays["terminated"] & arrays["truncated"]).any():
            raise Corrupt("a step is both 'terminated' and 'truncated'")
        check_reports(arrays)
        if not 0 <= arrays["stream"][1] < 2**62:
            raise Corrupt("the field 'stream' has an impossible count of steps")
        if ((discrete < 0) | (discrete >= spec.discrete_sizes)).any():
            raise Corrupt("the action is outside the action space")
        if spec.mask_in:
            columns = spec.discrete_columns[np.arange(len(spec.discrete_sizes)), discrete]
            if not np.take_along_axis(arrays["mask"], columns, axis=-1).all():
                raise Corrupt("the action is one that its mask forbids")
        for n, leaf in enumerate(spec.observation.leaves):
            for name in (f"obs.{n}", f"final.{n}") if leaf.kind != "box" else ():
                values = arrays[name].reshape(-1, leaf.size)
                if ((values < leaf.low) | (values > leaf.high)).any():
                    raise Corrupt(
                        f"{self._field(name)} is outside the observation space: {leaf.misfit(values)}"
                    )

    def _field(self, name: str) -> str:
        """Names an array for a message, in the user's terms."""
        kind, _, n = name.partition(".")
        if not n:
            return f"the field {name!r}"
        leaf = self.spec.observation.leaves[int(n)].name
        return ("the observation" if kind == "obs" else "the final observation") + (leaf and f" {leaf!r}")


class _Relabelled(TrajectorySchema):
    def layout(self, steps: int, truncations: int = 0, episodes: int = 0) -> Layout:
        flags = {"reached": ((steps, 1), BOOL), "goes_on": ((1,), BOOL), "stops": ((1,), BOOL)}
        return super().layout(steps, truncations, episodes) | flags


@dataclass(frozen=True)
class Rows:
    """A trajectory with one row for each observation.

    Those of the steps come first, in time order. Then come the last ones, and then the final ones of
    truncated steps.
    """

    obs: list[np.ndarray]  # [rows, ...] for each leaf
    mask: np.ndarray | None  # [rows, logits]
    next: np.ndarray  # [rows], the row that a step led to; any other row names itself

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> "Rows":
        (length, envs), finals = arrays["valid"].shape, len(arrays["final.0"])
        grid = (length + 1) * envs
        count = sum(name.startswith("obs.") for name in arrays)
        leaves = [(arrays[f"obs.{n}"], arrays[f"final.{n}"]) for n in range(count)]
        obs = [np.concatenate([rows.reshape(grid, *final.shape[1:]), final]) for rows, final in leaves]
        after = np.arange(grid + finals)
        after[: length * envs] += envs
        after[np.flatnonzero(arrays["truncated"])] = grid + np.arange(finals)
        if "mask" not in arrays:
            return cls(obs, None, after)
        mask = np.concatenate(
            [arrays["mask"].reshape(length * envs, -1), arrays["last_mask"], arrays["final_mask"]]
        )
        mask[~mask.any(axis=1)] = True  # an episode's last mask may be empty
        return cls(obs, mask, after)

    def padded(self, per_step: np.ndarray) -> np.ndarray:
        """Turns [T, B, ...] into [rows, ...], with zeros in the rows that are not steps."""
        cells = per_step.shape[0] * per_step.shape[1]
        rows = np.zeros((len(self.next), *per_step.shape[2:]), per_step.dtype)
        rows[:cells] = per_step.reshape(cells, *per_step.shape[2:])
        return rows
