"""What a trainer must work out together with the other ranks that train the same run."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Gradients = Callable[[Tensor], Sequence[Tensor]]


class ProcessGroup:
    """The ranks of a learner. This class is a single rank, and `learner.ranks` subclasses it for several.

    Every rank must make the same calls in the same order.
    """

    rank = 0
    size = 1

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Returns each rank's array, stacked as [size, ...]. They must have one shape."""
        return array[None]

    def mean(self, total: Tensor, count: Tensor) -> Tensor:
        """Returns the sum of all ranks' totals over the sum of their counts."""
        return total / count.clamp(min=1)

    def partition(self, members: np.ndarray, parts: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Splits the true cells of all ranks' [T, B] at random. Returns this rank's flat indices by part."""
        cells = np.flatnonzero(members)
        return np.array_split(cells[rng.permutation(len(cells))], min(parts, len(cells)))

    def gradients(self, parameters: Sequence[Tensor]) -> Gradients:
        """Returns a function from a loss to its gradient, averaged over the ranks."""
        return lambda loss: torch.autograd.grad(loss, parameters, materialize_grads=True)


ALONE = ProcessGroup()
