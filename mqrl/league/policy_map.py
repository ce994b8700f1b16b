"""Holds a few of many policies in modules that are ready to run, and swaps the others in as needed."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

Key = TypeVar("Key", bound=Hashable)
Asked = TypeVar("Asked", contravariant=True)
Module = TypeVar("Module")


class Keeper(Protocol[Asked, Module]):
    """Knows what the modules are, and where a policy is while it has none."""

    def shape(self, key: Asked) -> Hashable:
        """Policies of one shape fit each other's modules."""

    def take_in(self, key: Asked, spare: Module | None) -> Module:
        """Puts the policy into `spare`, or else into a new module."""

    def put_away(self, key: Asked, module: Module) -> None: ...


class PolicyMap(Generic[Key, Module]):
    """When it is full, the least recently used policy makes room."""

    def __init__(self, capacity: int, keeper: Keeper[Key, Module]) -> None:
        self.capacity = capacity
        self.resident: OrderedDict[Key, Module] = OrderedDict()  # least recently used first
        self.swaps = 0
        self._keeper = keeper

    def __getitem__(self, key: Key) -> Module:
        """Good until the next look-up, which may give its module to another policy."""
        if key in self.resident:
            self.resident.move_to_end(key)
        else:
            self.resident[key] = self._keeper.take_in(key, self._make_room(key))
        return self.resident[key]

    def _make_room(self, key: Key) -> Module | None:
        if len(self.resident) < self.capacity:
            return None
        oldest, module = next(iter(self.resident.items()))
        self._keeper.put_away(oldest, module)
        del self.resident[oldest]
        self.swaps += 1
        return module if self._keeper.shape(oldest) == self._keeper.shape(key) else None
