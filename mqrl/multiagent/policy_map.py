"""Where policies wait in the store. A version or a checkpoint then holds only a ticket for each.

Holds a few of many policies in modules that are ready to run, and swaps the others in as needed.

The actors of a process that plays several policies: those of the present version, and past champions.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.multiagent.episode import PolicyId
from mqrl.multiagent.league import Champions
from mqrl.multiagent.mapping import PolicyEntry, PolicyMapping
from mqrl.wire.tensors import Tensors, under

POINTER = "ticket"  # the one tensor of a policy that is on the shelf


class PolicyStore(Protocol):
    def put(self, parts: dict[str, Tensors]) -> np.ndarray:
        """Stores the parts `acting`, `rest` and `trainer`, and returns their ticket."""

    def get(self, ticket: np.ndarray, part: str) -> Tensors: ...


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


def weights_of(tensors: Tensors, entry: PolicyEntry, member: int = 0) -> Tensors:
    """One policy's part of a version, under the names that it would have in a run of its own."""
    own = under(entry.prefix, tensors)
    return own | under(f"member.{member}.", own) if member else own


class ActorCache:
    """Weights are loaded when a side is first to move, so a policy that does not play costs nothing."""

    def __init__(
        self,
        mapping: PolicyMapping,
        make_actor: Callable[[PolicyEntry], Actor],
        capacity: int,
        policy_store: PolicyStore | None = None,
        champions: Champions | None = None,
    ) -> None:
        self._mapping, self._make_actor, self._policy_store, self._champions = (
            mapping,
            make_actor,
            policy_store,
            champions,
        )
        self._map = PolicyMap[PolicyId, Actor](capacity, self)
        self._outdated: set[PolicyId] = set()
        self._place = (0, 1)

    def load(self, acting: Tensors) -> None:
        self._acting = acting
        self._outdated = {side for side in self._map.resident if side.champion < 0}

    def begin(self, rank: int, fleet: int) -> None:
        self._place = (rank, fleet)
        for side, actor in self._map.resident.items():
            if side not in self._outdated:
                actor.begin(rank, fleet)

    def make_room_for(self, sides: int) -> None:
        """All who move in one step are kept, since they would otherwise be swapped at every step."""
        self._map.capacity = max(self._map.capacity, sides)

    def __getitem__(self, side: PolicyId) -> Actor:
        return self.take_in(side, self._map[side]) if side in self._outdated else self._map[side]

    def shape(self, key: PolicyId) -> Hashable:
        return self._mapping[key.policy].shape

    def take_in(self, key: PolicyId, spare: Actor | None) -> Actor:
        entry = self._mapping[key.policy]
        past = self._champions.weights(key.champion) if self._champions and key.champion >= 0 else None
        weights = weights_of(past or self._acting, entry, key.member)
        if POINTER in weights:
            assert self._policy_store
            weights = self._policy_store.get(weights[POINTER], "acting")
        actor = spare or self._make_actor(entry)
        actor.settings = entry.config.algo
        actor.load(weights)
        actor.begin(*self._place)
        self._outdated.discard(key)
        return actor

    def put_away(self, key: PolicyId, module: Actor) -> None:
        self._outdated.discard(key)
