"""A sum tree that samples and updates a whole minibatch in a few NumPy calls."""

import numpy as np

WIDTH = 16  # children a node
MAX_ROOTS = 8192  # up to here, one running sum over a level is quicker than the levels above it


class SumTree:
    """A parent is always summed afresh from its children, so rounding never builds up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # [nodes, WIDTH] each, from the leaves up
        while size > MAX_ROOTS or not self._levels:
            size = -(-size // WIDTH)
            self._levels.append(np.zeros((size, WIDTH)))
        self._roots = np.zeros(size)
        self._parents = [*(level.reshape(-1) for level in self._levels[1:]), self._roots]
        self.leaves = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._roots.sum())

    def set(self, index: np.ndarray, values: np.ndarray) -> None:
        self.leaves[index] = values
        for children, parents in zip(self._levels, self._parents, strict=True):
            index = index // WIDTH if len(index) < len(children) else np.arange(len(children))
            parents[index] = children.take(index, axis=0).sum(axis=1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Leaves in proportion to their values, spread evenly over the whole."""
        running = self._roots.cumsum()
        shares = (np.arange(count) + rng.random(count)) * (running[-1] / count)
        node = running.searchsorted(np.minimum(shares, np.nextafter(running[-1], 0)), side="right")
        # A fresh draw within each node: what is left of the first could round past its last child.
        for level, draw in zip(
            reversed(self._levels), rng.random((len(self._levels), count, 1)), strict=True
        ):
            running = level.take(node, axis=0).cumsum(axis=1)
            node = node * WIDTH + (running > draw * running[:, -1:]).argmax(axis=1)
        return node
