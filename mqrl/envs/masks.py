"""Action masks, from the forms that environments give to one row of legal options."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mqrl.envs.batch import Misbehaved
from mqrl.wire.spaces import MASK_KEY, EnvSpec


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
    if len(spec.choices) == 1:
        legal = masks.any(axis=1)
    else:
        legal = np.logical_or.reduceat(masks, spec.choice_columns[:, 0], axis=1)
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
