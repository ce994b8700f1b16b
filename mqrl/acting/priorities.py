"""N-step returns, and from them the first priorities of a segment's steps.

Collectors work those out, so that the learner need not evaluate each step before it can sample it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mqrl.config.algo import ReplaySettings
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import Rows


class ValueUnits(NamedTuple):
    """How a version's values relate to rewards, after `algo.reward_scale`."""

    unit: float  # of its values; 0 until the learner has seen a reward
    limit: float  # rewards are clipped to ± this
    span: tuple[float, float]  # of its atoms, unless `algo.value_range` fixes that

    @classmethod
    def of(cls, acting: Tensors) -> "ValueUnits":
        """Reads them from the acting part of a version."""
        low, high = acting.get("scale.span", (0, 0))
        span = (float(low), float(high)) if low or high else (-1.0, 1.0)
        return cls(float(acting.get("scale.unit", 1)), float(acting.get("scale.limit", 0)) or math.inf, span)


def first_priorities(
    arrays: Tensors, settings: ReplaySettings, units: ValueUnits, value: Callable[..., np.ndarray]
) -> np.ndarray:
    """Returns the size of each step's n-step error [T, B], as far as this segment shows it."""
    rows, cells = Rows.of(arrays), arrays["valid"].size
    action = tuple(arrays[name].reshape(cells, arrays[name].shape[-1]) for name in ("choice", "real"))
    taken = value([leaf[:cells] for leaf in rows.obs], None, action)
    reward = rows.padded(learned_rewards(arrays["reward"], settings))
    # Until the learner knows the unit, this segment's own rewards stand in for it.
    unit = 1.0 if settings.reward_scale else units.unit or float(np.abs(reward).max()) or 1.0
    with np.errstate(invalid="ignore"):  # the learner refuses a reward that is not finite
        total, discount, last = n_step_returns(
            np.arange(cells),
            lambda row: in_units(reward[row], units.limit, unit),
            rows.padded(arrays["terminated"]),
            rows.padded(arrays["valid"]),
            rows.next,
            settings,
        )
    error = total + discount * value(rows.obs, rows.mask)[last] - taken
    priority: np.ndarray = np.nan_to_num(np.abs(error).astype(np.float32)).reshape(arrays["valid"].shape)
    return priority


def learned_rewards(reward: np.ndarray, settings: ReplaySettings) -> np.ndarray:
    """Returns rewards after `algo.clip_rewards` and `algo.reward_scale`, as a replay keeps them."""
    limit = settings.clip_rewards or np.inf
    scaled: np.ndarray = reward.clip(-limit, limit) * np.float32(settings.reward_scale or 1)
    return scaled


def in_units(reward: np.ndarray, limit: float, unit: float) -> np.ndarray:
    """Returns rewards clipped to ± `limit` and divided by `unit`, as a value target has them.

    Both numbers follow the data, so they are applied when a step is sampled.
    """
    limit = min(limit, 1e38)
    scaled: np.ndarray = np.minimum(np.maximum(reward, -limit), limit) / np.float32(unit)
    return scaled


def n_step_returns(
    row: np.ndarray,
    reward_at: Callable[[np.ndarray], np.ndarray],
    terminated: np.ndarray,
    is_step: np.ndarray,
    next_row: np.ndarray,
    settings: ReplaySettings,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns, for each of `row`, its discounted rewards, the discount after them, and the bootstrap row.

    The arrays are by row. A return is shorter than n steps where it meets a row that is no step: the last
    observation of a truncated episode, or of a segment whose successor has not come.
    """
    total, discount = np.zeros((2, len(row)), np.float32)
    discount += 1
    going = np.ones(len(row), bool)
    for _ in range(settings.n_steps):
        ends = terminated[row]
        total += np.where(going, discount * reward_at(row), 0)
        discount[going] *= settings.gamma * ~ends[going]
        row = np.where(going, next_row[row], row)
        going &= ~ends & is_step[row]
    return total, discount, row
