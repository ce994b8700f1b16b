"""The interface of a batch of copies, and the checked conversion of their observations, rewards and masks."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np

from mqrl.config.sections import EnvSettings
from mqrl.envs.arguments import Arguments
from mqrl.envs.metrics import EpisodeMetrics, Numbers
from mqrl.errors import MqrlError
from mqrl.wire.spaces import MASK_KEY, EnvSpec, Leaf


class Misbehaved(MqrlError):
    """The environment broke Gymnasium's contract."""


class Step(NamedTuple):
    """The result of stepping every copy.

    After an episode's end, `obs` starts the next episode, unless the next step is not `valid`.
    """

    obs: list[np.ndarray]  # one [B, ...] array for each leaf, which the next step may overwrite
    mask: np.ndarray | None  # [B, logits]
    reward: np.ndarray  # [B]
    terminated: np.ndarray  # [B]
    truncated: np.ndarray  # [B], false where terminated
    valid: np.ndarray  # [B], false where the step was spent on a reset
    final: list[list[np.ndarray]]  # for each truncated copy: its last observation's leaves, then any mask
    info: dict[int, Numbers]  # by copy, what this step gave towards its episode's metrics


class Stretch(NamedTuple):
    """Consecutive steps of one copy, relabelled with other goals. `envs/relabelling.py` makes them.

    `arrays` has a row for each relabelled step: which `step` of the stretch it is, `obs.N`, `next.N`,
    `reward`, `terminated`, `truncated` and `reached`. It is empty if the steps could not be relabelled.
    """

    steps: int
    arrays: dict[str, np.ndarray]
    goes_on: bool | None  # whether the copy's episodes go on at their goal, if one has shown that
    fault: str | None  # why there are no arrays, if the user should know


# It gets a copy's number, the count of that copy's valid steps so far, and the stretch that ends with them.
OnStretch = Callable[[int, int, Stretch], None]


class EnvBatch(Protocol):
    """Copies of an environment with one agent, which step together and reset themselves."""

    count: int
    spec: EnvSpec  # known after the first reset
    info: "InfoTotals"
    arguments: Arguments
    metadata: Mapping[str, Any]  # Gymnasium's

    def reset(self, seed: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Returns the first observations and masks. Copy n gets `seed + n`."""

    def step(self, actions: Sequence[np.ndarray]) -> Step:
        """Steps every copy, given one [B, ...] array for each leaf. The copies may overwrite those arrays."""

    def relabel(self, on_stretch: OnStretch) -> None:
        """Makes the copies relabel their steps with other goals. A reset must follow."""

    def render(self) -> Any:
        """Returns a picture of the first copy."""

    def close(self) -> None: ...


class InfoTotals:
    """Reads the charted keys of each step's `info`, and keeps the sums and counts of those in `env.info`.

    What is not a finite number is ignored.
    """

    on_info: Callable[[Any], None] | None = None  # for `mqrl check`, which looks at every key

    def __init__(self, settings: EnvSettings) -> None:
        self.fields, self.metrics = settings.info, EpisodeMetrics(settings.episode_metrics)
        self._totals = np.zeros((len(self.fields), 2))
        keys = [*self.fields, *self.metrics.kinds]
        self._roots = {*keys, *(key.partition(".")[0] for key in keys)}

    def add(self, info: Any) -> Numbers:
        """Counts a step's `info`. Returns the numbers in it that episode metrics are made of."""
        if self.on_info:
            self.on_info(info)
        if type(info) is dict and info.keys().isdisjoint(self._roots):
            return {}
        for n, field in enumerate(self.fields):
            if (number := finite_number(info_value(info, field))) is not None:
                self._totals[n] += (number, 1)
        found = ((key, finite_number(info_value(info, key))) for key in self.metrics.kinds)
        return {key: number for key, number in found if number is not None}

    def charted_part(self, batched: Any) -> Any:
        """Returns a vector environment's `info` without the keys that `add` would pass over."""
        if self.on_info or not isinstance(batched, Mapping):
            return batched
        return {
            key: batched[key]
            for root in self._roots
            if root in batched
            for key in (root, f"_{root}")
            if key in batched
        }

    def add_totals(self, totals: np.ndarray) -> None:
        self._totals += totals

    def take(self) -> np.ndarray:
        """Returns the sums and counts [fields, 2], and starts again from zero."""
        totals, self._totals = self._totals, np.zeros_like(self._totals)
        return totals


def info_value(info: Any, key: str) -> Any:
    """Returns what an `info` has under a key, whose dots may lead into nested dicts, or None."""
    if isinstance(info, Mapping) and key in info:
        return info[key]
    for part in key.split("."):
        info = info.get(part) if isinstance(info, Mapping) else None
    return info


def finite_number(value: Any) -> float | None:
    """Returns a value as a float, unless it is no number, or too large to add up."""
    try:
        return number if value is not None and abs(number := as_number(value)) < 1e80 else None
    except (Misbehaved, OverflowError):
        return None


def leaf_value(leaf: Leaf, obs: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
    """Returns a copy of one leaf of an observation, in its wire dtype and its declared shape.

    `rows` are the leading dimensions of a batched observation.
    """
    where = f"observation {leaf.name!r}" if leaf.path else "observation"
    try:
        given = leaf.pick(obs)
        given = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)  # a tensor of torch's
        if given.dtype.kind not in "fiub":
            numbers = all(isinstance(item, Number) for item in given.flat)  # objects, such as fractions
            given = given.astype(np.float64) if numbers else np.asarray(given.tolist())
        if given.dtype.kind not in "fiub":
            raise TypeError(f"{given.tolist()!r:.60} is not made of numbers")
        with np.errstate(over="ignore", invalid="ignore"):  # named below, or by the learner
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
    """Returns the leaves of a truncated episode's last observation, with discrete values brought in range."""
    return [leaf.nearest(leaf_value(leaf, obs)) for leaf in spec.observation.leaves]


def as_number(value: Any) -> float:
    """Returns a reward as a float. It may be any kind of number, or an array, list or tensor of one."""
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
    """Returns a copy of a vector environment's rewards, as [count] floats."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiub" and values.size == count:
        return values.astype(np.float64).reshape(count)
    numbers = [as_number(value) for value in (values if np.iterable(values) else [values])]
    if len(numbers) != count:
        raise Misbehaved(f"A step of {count} environments gave {len(numbers)} rewards.")
    return np.array(numbers)


def read_mask(spec: EnvSpec, obs: Any, info: Any) -> np.ndarray:
    """Returns the legal options [logits]. If the environment gave no mask this time, all are legal.

    A mask that comes from a method is passed in `info`, under the method's name.
    """
    mask = obs[spec.mask_name] if spec.mask_in == "observation" else info.get(spec.mask_name)
    return np.ones(spec.logits, bool) if mask is None else flat_mask(spec, mask)


def flat_mask(spec: EnvSpec, mask: Any) -> np.ndarray:
    """Returns a mask as [logits] flags.

    It takes one flat array, or arrays nested as the action space is, with None for a part that has no mask.
    """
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
    """Raises Misbehaved unless every row of `masks` allows an option in each discrete part of the action."""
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
