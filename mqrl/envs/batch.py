"""Many environments as one, with the same behaviour whatever they are underneath."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.errors import MqrlError
from mqrl.wire.spaces import EnvSpec, Leaf


class Misbehaved(MqrlError):
    """The environment broke Gymnasium's contract."""


class Step(NamedTuple):
    """After an episode's end, `obs` starts the next one, unless the next step is not `valid`."""

    obs: list[np.ndarray]  # one [B, ...] a leaf; good until the next step
    mask: np.ndarray | None  # [B, logits]
    reward: np.ndarray  # [B]
    terminated: np.ndarray  # [B]
    truncated: np.ndarray  # [B], false where terminated
    valid: np.ndarray  # [B], false where the step was spent on a reset
    final: list[list[np.ndarray]]  # the last observation of each truncated environment, in order


class EnvBatch(Protocol):
    count: int
    spec: EnvSpec  # known after the first reset
    info: "InfoTotals"

    def reset(self, seed: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Observations and masks. Environment n gets `seed + n`."""

    def step(self, actions: Sequence[np.ndarray]) -> Step:
        """Takes one [B, ...] array a leaf, which the environments may overwrite."""

    def render(self) -> Any:
        """The first environment's picture."""

    def close(self) -> None: ...


class InfoTotals:
    """Sums and counts of the charted `info` fields. What is not a finite number is ignored."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = fields
        self._totals = np.zeros((len(fields), 2))

    def add(self, info: Any) -> None:
        for n, field in enumerate(self.fields):
            value = info
            for key in [field] if isinstance(info, Mapping) and field in info else field.split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if isinstance(value, Real) and abs(value) < 1e300:  # type: ignore[operator]
                self._totals[n] += (float(value), 1)

    def take(self) -> np.ndarray:
        totals, self._totals = self._totals, np.zeros_like(self._totals)
        return totals


def leaf_value(leaf: Leaf, obs: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
    """A copy of one leaf of an observation, in the shape that the space declares."""
    where = f"observation {leaf.name!r}" if leaf.path else "observation"
    try:
        value = np.array(leaf.pick(obs), leaf.wire_dtype)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise Misbehaved(f"The {where} is missing, or does not fit its space: {error!r}.") from None
    shape = (*rows, *leaf.shape)
    if value.shape == shape:
        return value
    if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        raise Misbehaved(f"The {where} has shape {value.shape}, and its space says {shape}.")
    return value.reshape(shape)


def as_numbers(values: Any, count: int, what: str = "reward") -> np.ndarray:
    """[count] floats from ints, floats, NumPy scalars and arrays of one."""
    try:
        numbers = np.array(values, np.float64).reshape(count)
    except (ValueError, TypeError):
        try:
            numbers = np.array([np.asarray(value, np.float64).item() for value in values]).reshape(count)
        except (ValueError, TypeError):
            raise Misbehaved(f"Each {what} must be one number, but a step gave {values[0]!r:.80}.") from None
    return numbers
