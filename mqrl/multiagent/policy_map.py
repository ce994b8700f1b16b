"""Keeps a few of many policies in modules that are ready to run, and swaps the others in as they are needed.

The learner caches trainers this way, and a process that plays caches actors. A policy that is swapped out may
wait in the store, and a version or a checkpoint then holds only a pointer to it.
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

POINTER = "ticket"  # the name of the one tensor that stands for a policy which is kept in the store


class PolicyStore(Protocol):
    """Keeps policies in the store, each under a pointer."""

    def put(self, parts: dict[str, Tensors]) -> np.ndarray:
        """Stores a policy's parts `acting`, `rest` and `trainer`, and returns the pointer to them."""

    def get(self, pointer: np.ndarray, part: str) -> Tensors:
        """Returns one part of the policy that the pointer names."""


Key = TypeVar("Key", bound=Hashable)
Asked = TypeVar("Asked", contravariant=True)
Module = TypeVar("Module")


class Keeper(Protocol[Asked, Module]):
    """Moves policies into and out of modules for a `PolicyMap`."""

    def shape(self, key: Asked) -> Hashable:
        """Returns a key that is equal for policies that fit each other's modules."""

    def take_in(self, key: Asked, spare: Module | None) -> Module:
        """Loads the policy into `spare`, or else into a new module, and returns that."""

    def put_away(self, key: Asked, module: Module) -> None:
        """Saves whatever must outlast the policy's time in this module."""


class PolicyMap(Generic[Key, Module]):
    """A cache of modules by policy. When it is full, the least recently used policy makes room."""

    def __init__(self, capacity: int, keeper: Keeper[Key, Module]) -> None:
        self.capacity = capacity
        self.resident: OrderedDict[Key, Module] = OrderedDict()  # least recently used first
        self.swaps = 0
        self._keeper = keeper

    def __getitem__(self, key: Key) -> Module:
        """Returns the policy's module. The next look-up may give that module to another policy."""
        if key in self.resident:
            self.resident.move_to_end(key)
        else:
            self.resident[key] = self._keeper.take_in(key, self._make_room(key))
        return self.resident[key]

    def _make_room(self, key: Key) -> Module | None:
        """Evicts a policy if the map is full, and returns its module if that fits `key`."""
        if len(self.resident) < self.capacity:
            return None
        oldest, module = next(iter(self.resident.items()))
        self._keeper.put_away(oldest, module)
        del self.resident[oldest]
        self.swaps += 1
        return module if self._keeper.shape(oldest) == self._keeper.shape(key) else None


def weights_of(tensors: Tensors, entry: PolicyEntry, member: int = 0) -> Tensors:
    """Returns one policy's part of a version, under the names that it would have in a run of its own."""
    own = under(entry.prefix, tensors)
    return own | under(f"member.{member}.", own) if member else own


class ActorCache:
    """The actors of a process that plays several policies: those of the present version, and past champions.

    Weights are loaded when a policy is first to move, so one that does not play costs nothing.
    """

    def __init__(
        self,
        mapping: PolicyMapping,
        make_actor: Callable[[PolicyEntry], Actor],
        capacity: int,
        policy_store: PolicyStore | None = None,
        champions: Champions | None = None,
    ) -> None:
        self._mapping, self._make_actor = mapping, make_actor
        self._policy_store, self._champions = policy_store, champions
        self._map = PolicyMap[PolicyId, Actor](capacity, self)
        self._outdated: set[PolicyId] = set()
        self._rank_and_fleet = (0, 1)

    def load(self, acting: Tensors) -> None:
        self._acting = acting
        self._outdated = {player for player in self._map.resident if player.champion < 0}

    def begin(self, rank: int, fleet: int) -> None:
        self._rank_and_fleet = (rank, fleet)
        for player, actor in self._map.resident.items():
            if player not in self._outdated:
                actor.begin(rank, fleet)

    def make_room_for(self, players: int) -> None:
        """Grows to hold all who move in one step, since they would otherwise be swapped at every step."""
        self._map.capacity = max(self._map.capacity, players)

    def __getitem__(self, player: PolicyId) -> Actor:
        return self.take_in(player, self._map[player]) if player in self._outdated else self._map[player]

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
        actor.begin(*self._rank_and_fleet)
        self._outdated.discard(key)
        return actor

    def put_away(self, key: PolicyId, module: Actor) -> None:
        self._outdated.discard(key)
