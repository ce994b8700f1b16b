"""What a run's segments must look like, and the checks that every kind of segment shares.

Each kind has `episodes` [E, 2], the return and length of each episode that ended, and `info` [fields, 2],
the sum and count of each charted `info` field. It has `metrics` [M, 3] only if those episodes gave any: a row
of `episodes`, a metric's id and its value.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mqrl.errors import Corrupt

Layout = dict[str, tuple[tuple[int, ...], np.dtype]]
Arrays = Mapping[str, np.ndarray]

F32, F64, I64, BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)

MAX_TOTAL = 1e100

METRICS = "metrics"
METRICS_BYTES = 66 * 3 * 8  # the most that one episode has: `env.episode_info`, and the two keys of success


class Schema(Protocol):
    """The arrays that one run's segments must have."""

    @property
    def shape(self) -> list[int]:
        """The sizes that a resume may change. Segments that were made with other sizes no longer fit."""

    def nbytes(self, *, worst_case: bool = False) -> int:
        """Returns a full segment's size before compression."""

    def steps(self, arrays: Arrays) -> int:
        """Returns how many env steps a valid segment stands for."""

    def check(self, arrays: Arrays, steps: int) -> None:
        """Raises Corrupt, naming the field, unless the arrays are safe to learn from."""


@dataclass(frozen=True)
class SummarySchema:
    """A segment that holds what a collector made of its steps, such as a gradient, and not the steps."""

    fields: Layout
    max_steps: int
    max_episodes: int
    info_fields: int
    optional: frozenset[str] = frozenset()  # the fields that segments of 0.1.0 lack

    @property
    def shape(self) -> list[int]:
        return [self.max_steps, self.max_episodes, self.info_fields]

    def layout(self, episodes: int) -> Layout:
        return {**self.fields, "steps": ((), I64), **reports(episodes, self.info_fields)}

    def nbytes(self, *, worst_case: bool = False) -> int:
        return size_of(self.layout(self.max_episodes)) + worst_case * self.max_episodes * METRICS_BYTES

    def steps(self, arrays: Arrays) -> int:
        return int(arrays["steps"])

    def check(self, arrays: Arrays, steps: int) -> None:
        layout = self.layout(np.size(arrays.get("episodes", ())) // 2)
        layout = {name: kind for name, kind in layout.items() if name in arrays or name not in self.optional}
        check_names(layout, arrays)
        check_layout(layout, arrays)
        check_reports(arrays)
        check_steps(self.steps(arrays), steps, self.max_steps)
        if "observations" in arrays:
            mean, variance = arrays["observations"]
            if (variance < 0).any() or np.abs([mean, variance]).max(initial=0) > MAX_TOTAL:
                raise Corrupt("the field 'observations' has an impossible mean or variance")
        for name in {"rewards", "scores", "peaks", "strays", "pictures"} & arrays.keys():
            if np.abs(arrays[name]).max(initial=0) > MAX_TOTAL:
                raise Corrupt(f"the field {name!r} has an impossible total")


def reports(episodes: int, info_fields: int) -> Layout:
    """Returns the layout of `episodes` and `info`, which every kind of segment has."""
    return {"episodes": ((episodes, 2), F64), "info": ((info_fields, 2), F64)}


def size_of(layout: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def check_names(layout: Layout, arrays: Arrays) -> None:
    """Raises Corrupt unless the arrays have exactly the layout's names, and perhaps `metrics`."""
    if missing := (layout.keys() ^ arrays.keys()) - {METRICS}:
        raise Corrupt(f"the array {min(missing)[:40]!r} is missing or unexpected")


def check_layout(
    layout: Layout, arrays: Arrays, field: Callable[[str], str] = "the field {!r}".format
) -> None:
    """Raises Corrupt unless each array has its shape and dtype, with finite numbers and proper bools."""
    for name, (shape, dtype) in layout.items():
        array = arrays[name]
        if array.shape != shape or array.dtype != dtype:
            raise Corrupt(f"{field(name)} is {array.dtype}{list(array.shape)}, not {dtype}{list(shape)}")
        if not array.size:
            continue
        if dtype.kind == "f" and not all_finite(array):
            raise Corrupt(f"{field(name)} has a NaN or infinite value: {array[~np.isfinite(array)][0]}")
        if dtype.kind == "b" and array.tobytes().translate(None, b"\0\1"):
            raise Corrupt(f"{field(name)} has a flag that is neither true nor false")


def all_finite(array: np.ndarray) -> bool:
    """Whether no value is NaN or infinite.

    The sum of squares shows that in one pass and with no memory. It may also overflow, so a failure is
    checked again.
    """
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def check_reports(arrays: Arrays) -> None:
    """Raises Corrupt if `episodes` or `info` has a negative count or a huge total, or `metrics` is unfit."""
    if (metrics := arrays.get(METRICS)) is not None:
        check_layout({METRICS: ((metrics.size // 3, 3), F64)}, arrays)
        if np.abs(metrics).max(initial=0) > MAX_TOTAL:
            raise Corrupt(f"the field {METRICS!r} has an impossible total")
    for name in ("episodes", "info"):
        array = arrays[name]
        # These are summed again for charts, where they must stay finite.
        if array.size and (np.abs(array).max() > MAX_TOTAL or array[:, 1].min() < 0):
            raise Corrupt(f"the field {name!r} has a negative count or an impossible total")


def check_steps(found: int, claimed: int, most: int) -> None:
    """Raises Corrupt unless a segment has the steps that its queue entry claims, and no more than `most`."""
    if found != claimed or not 0 < found <= most:
        raise Corrupt(f"it has {found} steps where its entry says {claimed}, and the run allows 1 to {most}")
