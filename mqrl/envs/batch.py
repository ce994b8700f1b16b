"""Many environments as one, with the same behaviour whatever they are underneath.

Action masks, from the forms that environments give to one row of legal options.
"""

import contextlib
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.errors import MqrlError
from mqrl.wire.spaces import MASK_KEY, EnvSpec, Leaf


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
    final: list[list[np.ndarray]]  # of each truncated environment: the last observation, then any mask


class EnvBatch(Protocol):
    count: int
    spec: EnvSpec  # known after the first reset
    info: "InfoTotals"
    metadata: Mapping[str, Any]  # Gymnasium's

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
            with contextlib.suppress(Misbehaved):
                if value is not None and abs(number := as_number(value)) < 1e80:
                    self._totals[n] += (number, 1)

    def take(self) -> np.ndarray:
        totals, self._totals = self._totals, np.zeros_like(self._totals)
        return totals


def leaf_value(leaf: Leaf, obs: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
    """A copy of one leaf of an observation, in the shape that the space declares."""
    where = f"observation {leaf.name!r}" if leaf.path else "observation"
    try:
        given = leaf.pick(obs)
        given = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)  # a tensor of torch's
        if given.dtype.kind not in "fiub":
            numbers = all(isinstance(item, Number) for item in given.flat)  # objects, such as fractions
            given = given.astype(np.float64) if numbers else np.asarray(given.tolist())
        if given.dtype.kind not in "fiub":
            raise TypeError(f"{given.tolist()!r:.60} is not made of numbers")
        with np.errstate(
            over="ignore", invalid="ignore"
        ):  # what does not fit is named below, or by the learner
            value = given.astype(leaf.wire_dtype, order="C")
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise Misbehaved(f"The {where} is missing, or does not fit its space: {error!r}.") from None
    if given.dtype != value.dtype and value.dtype.kind != "f" and (changed := value != given).any():
        raise Misbehaved(
            f"The {where} has the value {given[changed].flat[0]}, which its space's dtype, {leaf.dtype}, "
            "cannot hold. Convert the observation, or declare the dtype that it has."
        )
    shape = (*rows, *leaf.shape)
    if value.shape == shape:
        return value
    if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        raise Misbehaved(f"The {where} has shape {value.shape}, and its space says {shape}.")
    return value.reshape(shape)


def last_leaves(spec: EnvSpec, obs: Any) -> list[np.ndarray]:
    """Of the observation with which an episode was truncated."""
    return [leaf.nearest(leaf_value(leaf, obs)) for leaf in spec.observation.leaves]


def as_number(value: Any) -> float:
    """The present value of a reward of any numeric type, or of an array, list or tensor of one."""
    if isinstance(value, float | int):
        return float(value)
    try:
        number = value.item() if hasattr(value, "item") else np.asarray(value).item()
        if not isinstance(number, str | bytes):
            return float(number)
    except (ValueError, TypeError, RuntimeError):
        pass
    raise Misbehaved(f"Each reward must be one number, but a step gave {value!r:.80}.")


def as_numbers(values: Any, count: int) -> np.ndarray:
    """A copy of a vector environment's rewards, as [count] floats."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiub" and values.size == count:
        return values.astype(np.float64).reshape(count)
    numbers = [as_number(value) for value in (values if np.iterable(values) else [values])]
    if len(numbers) != count:
        raise Misbehaved(f"A step of {count} environments gave {len(numbers)} rewards.")
    return np.array(numbers)


def read_mask(spec: EnvSpec, obs: Any, info: Any) -> np.ndarray:
    """[logits]. A method's answer comes in `info`. Where that has no mask this time, everything is legal."""
    mask = obs[spec.mask_name] if spec.mask_in == "observation" else info.get(spec.mask_name)
    return np.ones(spec.logits, bool) if mask is None else flat_mask(spec, mask)


def flat_mask(spec: EnvSpec, mask: Any) -> np.ndarray:
    """Takes one flat array, or arrays nested as the action space is, with None for a part with no mask."""
    if isinstance(mask, np.ndarray) and mask.dtype != object and mask.size == spec.logits:
        return _flags(mask.reshape(-1))
    try:
        flat = _flatten(mask) if not isinstance(mask, Mapping) else None
    except (TypeError, ValueError):
        flat = None
    if flat is None or flat.size != spec.logits:
        try:
            flat = np.concatenate([_of_leaf(leaf, mask) for leaf in spec.action.leaves if leaf.kind != "box"])
        except (LookupError, TypeError, ValueError):
            flat = None
    if flat is None or flat.size != spec.logits:
        raise Misbehaved(
            f"The {spec.mask_name} {mask!r:.80} does not fit the actions {spec.action}. "
            f"It needs {spec.logits} flags: one for each option, and two for each bit of a MultiBinary. "
            "If it is no mask of these actions, set env.mask=none."
        )
    return flat


def require_legal_actions(spec: EnvSpec, masks: np.ndarray) -> None:
    if len(spec.discrete_sizes) == 1:
        legal = masks.any(axis=1)
    else:
        legal = np.logical_or.reduceat(masks, spec.discrete_columns[:, 0], axis=1)
    if not legal.all():
        raise Misbehaved(
            f"The {spec.mask_name} is empty, but the episode has not ended. "
            "Allow at least one action, such as a pass, or end the episode."
        )


def _of_leaf(leaf: Any, mask: Any) -> np.ndarray:
    part = leaf.pick(mask)
    return np.ones(leaf.counts.sum(), bool) if part is None else _flatten(part)


def _flatten(mask: Any) -> np.ndarray:
    if mask is None or isinstance(mask, Mapping | str):
        raise TypeError("not an array")
    if isinstance(mask, tuple | list) and not all(np.isscalar(item) for item in mask[:1]):
        return np.concatenate([_flatten(item) for item in mask])
    return _flags(np.asarray(mask, np.float64).reshape(-1))


def _flags(values: np.ndarray) -> np.ndarray:
    flags: np.ndarray = values != 0
    # A list of legal actions, or a mask that is added to logits, would be read as something else.
    if values.dtype != bool and np.count_nonzero(flags != values):
        raise Misbehaved(
            f"The {MASK_KEY} has the value {values[flags != values][0]}. "
            "It needs 1 or True for each legal option, and 0 or False for each other."
        )
    return flags
