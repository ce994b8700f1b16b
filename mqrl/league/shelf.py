"""Where policies wait in the store. A version or a checkpoint then holds only a ticket for each."""

from typing import Protocol

import numpy as np

from mqrl.wire.tensors import Tensors

TICKET = "ticket"  # the one tensor of a policy that is on the shelf


class Shelf(Protocol):
    def put(self, parts: dict[str, Tensors]) -> np.ndarray:
        """Stores the parts `acting`, `rest` and `trainer`, and returns their ticket."""

    def get(self, ticket: np.ndarray, part: str) -> Tensors: ...
