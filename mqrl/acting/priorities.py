"""A segment's first priorities, so that the learner need not look at each step before it can sample it."""

from collections.abc import Callable

import numpy as np

from mqrl.config.replay import ReplaySettings
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import Rows


def first_priorities(
    arrays: Tensors, settings: ReplaySettings, value: Callable[..., np.ndarray]
) -> np.ndarray:
    """[T, B]: the size of each step's n-step error, as far as this segment shows it."""
    rows, cells = Rows.of(arrays), arrays["valid"].size
    action = tuple(arrays[name].reshape(cells, arrays[name].shape[-1]) for name in ("choice", "real"))
    taken = value([leaf[:cells] for leaf in rows.obs], None, action)
    reward = rows.padded(learned_rewards(arrays["reward"], settings))
    total, discount, last = n_step_returns(
        np.arange(cells),
        reward,
        rows.padded(arrays["terminated"]),
        rows.padded(arrays["valid"]),
        rows.next,
        settings,
    )
    error = total + discount * value(rows.obs, rows.mask)[last] - taken
    priority: np.ndarray = np.nan_to_num(np.abs(error).astype(np.float32)).reshape(arrays["valid"].shape)
    return priority


def learned_rewards(reward: np.ndarray, settings: ReplaySettings) -> np.ndarray:
    limit = settings.clip_rewards or np.inf
    scaled: np.ndarray = reward.clip(-limit, limit) * np.float32(settings.reward_scale)
    return scaled


def n_step_returns(
    row: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    is_step: np.ndarray,
    next_row: np.ndarray,
    settings: ReplaySettings,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each of `row`: the discounted rewards, the discount after them, and the row to bootstrap from.

    The other arrays are by row. A return is shorter than n steps where it meets a row that is no step: the
    last observation of a truncated episode, or of a segment whose successor has not come.
    """
    total, discount = np.zeros((2, len(row)), np.float32)
    discount += 1
    going = np.ones(len(row), bool)
    for _ in range(settings.n_steps):
        ends = terminated[row]
        total += np.where(going, discount * reward[row], 0)
        discount[going] *= settings.gamma * ~ends[going]
        row = np.where(going, next_row[row], row)
        going &= ~ends & is_step[row]
    return total, discount, row
