"""A sum tree that samples and updates a whole minibatch in a few NumPy calls."""

import numpy as np

WIDTH = 16  # children a node: five levels hold a million leaves


class SumTree:
    """A parent is always summed afresh from its children, so rounding never builds up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # [nodes, WIDTH] each, from the leaves up
        while size > 1 or not self._levels:
            size = -(-size // WIDTH)
            self._levels.append(np.zeros((size, WIDTH)))
        self.leaves = self._levels[0].reshape(-1)

    def set(self, index: np.ndarray, values: np.ndarray) -> None:
        self.leaves[index] = values
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            index = index // WIDTH
            if len(index) > len(below):
                index = np.arange(len(below))
            above.reshape(-1)[index] = np.einsum("ij->i", below[index])

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Leaves in proportion to their values: one from each of `count` equal shares of the total."""
        node, rows = np.zeros(count, np.int64), np.arange(count)
        left = (rows + rng.random(count)) / count * self._levels[-1].sum()
        for level in reversed(self._levels):
            children = level[node]
            cumulative = children.cumsum(axis=1)
            # Kept just inside the node, or rounding could step past its last child that is not 0.
            left = np.clip(left, 0, np.nextafter(cumulative[:, -1], 0))
            child = (cumulative > left[:, None]).argmax(axis=1)
            left -= cumulative[rows, child] - children[rows, child]
            node = node * WIDTH + child
        return node
