"""What the trial of an environment is, whether it has one agent or several."""

import numpy as np

from mqrl.roles.checks.findings import Finding, ok, warning
from mqrl.wire.spaces import Leaf

MAX_STEPS, MAX_S = 2000, 5.0
REPEATED_STEPS = 50


def outside_its_space(leaf: Leaf, values: np.ndarray) -> str | None:
    rows = values.reshape(-1, leaf.size)
    low, high = leaf.low, leaf.high
    if rows.dtype.kind == "f":  # rounded as the values were, or one on the edge would fall out
        with np.errstate(over="ignore"):
            low, high = low.astype(rows.dtype), high.astype(rows.dtype)
    bad = ~np.isfinite(rows) | (rows < low) | (rows > high)
    if not bad.any():
        return None
    row, column = np.argwhere(bad)[0]
    where = "".join(f"[{key!r}]" for key in leaf.path)
    where += str([int(n) for n in np.unravel_index(column, leaf.shape)]) if leaf.shape else ""
    if not np.isfinite(value := rows[row, column]):
        return f"observation{where} is {value}. Return finite observations."
    bounds = f"[{low[column]:g}, {high[column]:g}]"
    return f"observation{where} is {float(value):g}, outside {bounds}. Widen observation_space, or clip it."


def seeding(
    differs: int | None, fix: str = "call super().reset(seed=seed), draw from self.np_random,"
) -> Finding:
    if differs is None:
        return ok("seeding", "the same seed and actions give the same episode")
    return warning(
        "seeding",
        f"The same seed and actions gave another {f'step {differs}' if differs else 'first observation'}, so "
        f"scores will not repeat. In reset(), {fix} and clear all state.",
    )
