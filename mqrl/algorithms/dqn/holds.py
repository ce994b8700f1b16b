"""Random actions that last for steps on end (Dabney et al. 2021, "Temporally-extended ε-greedy exploration").

Random actions that are drawn anew at each step mostly undo each other, and so never reach a distant goal.
"""

import numpy as np

from mqrl.acting.actor import Mask
from mqrl.wire.tensors import Tensors


class Holds:
    """Keeps a random action for n steps with a chance in proportion to 1 / n², for n up to `longest`.

    An environment's state is [its action, 1 + the steps for which that is still to be kept]. It is all zeros
    at the start of an episode, and it is empty if `longest` is 1.
    """

    def __init__(self, longest: int, actions: int) -> None:
        self.state_size = 2 if longest > 1 else 0
        self._actions = actions
        lengths = np.arange(1.0, longest + 1)
        running = np.cumsum(lengths**-2)
        self._running, self._mean_length = running / running[-1], (1 / lengths).sum() / running[-1]

    def start_chance(self, epsilon: np.ndarray | float, first: np.ndarray) -> np.ndarray:
        """Returns the chance that a hold starts, such that a share of about `epsilon` of steps is random.

        No hold reaches into an episode's `first` step, so there the chance is epsilon itself.
        """
        return np.where(first, epsilon, epsilon / (epsilon + self._mean_length * (1 - epsilon)))

    def explore(
        self, greedy: np.ndarray, epsilon: np.ndarray, mask: Mask, state: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each environment's action [B], and its next state."""
        count = len(greedy)
        draws, scores = rng.random(count), rng.random((count, self._actions))
        fresh = (scores if mask is None else np.where(mask, scores, -1)).argmax(axis=1)
        if not self.state_size:
            return np.where(draws < epsilon, fresh, greedy), state
        held, left = state[:, 0].astype(np.int64), state[:, 1] - 1
        goes_on = left > 0
        starts = ~goes_on & (draws < self.start_chance(epsilon, left < 0))
        if mask is not None:  # a hold outlasts its action, if that becomes illegal
            held = np.where(mask[np.arange(count), held], held, fresh)
        action = np.where(goes_on, held, np.where(starts, fresh, greedy))
        steps = np.where(starts, self._running.searchsorted(rng.random(count)) + 1, np.maximum(left, 1))
        return action, np.stack([action, steps], axis=1).astype(np.float32)

    def count_once(
        self, strays: np.ndarray, arrays: Tensors, epsilon: float
    ) -> tuple[np.ndarray, float, int]:
        """Leaves out of a segment's `strays` [T, B] all that could share a hold with an earlier one.

        Also returns the number of holds that are expected to start, and the most that can reach in.
        """
        valid = arrays["valid"]
        if not self.state_size:
            return strays, int(valid.sum()) * epsilon, 0
        action, first = arrays["choice"][..., 0].astype(np.int64), np.ones_like(valid)
        first[1:] = (~valid | arrays["terminated"] | arrays["truncated"])[:-1]
        same = action[1:] == action[:-1]
        if "mask" in arrays:
            same |= ~np.take_along_axis(arrays["mask"][1:], action[:-1, :, None], axis=-1)[..., 0]
        counted, explained = strays.copy(), strays[0]
        for t in range(1, len(valid)):
            explained = explained & same[t - 1] & ~first[t]
            counted[t] &= ~explained
            explained |= strays[t]
        return counted, float(self.start_chance(epsilon, first)[valid].sum()), valid.shape[1]
