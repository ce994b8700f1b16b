"""The actors of a process that plays several policies: those of the present version, and past champions."""

from collections.abc import Callable, Hashable

from mqrl.acting.actor import Actor
from mqrl.acting.roster import PolicyEntry, Roster
from mqrl.acting.seats import Side
from mqrl.league.policy_map import PolicyMap
from mqrl.league.shelf import TICKET, Shelf
from mqrl.wire.tensors import Tensors, under


def weights_of(tensors: Tensors, entry: PolicyEntry, member: int = 0) -> Tensors:
    """One policy's part of a version, under the names that it would have in a run of its own."""
    own = under(entry.prefix, tensors)
    return own | under(f"member.{member}.", own) if member else own


class Cast:
    """Weights are loaded when a side is first to move, so a policy that does not play costs nothing."""

    def __init__(
        self,
        roster: Roster,
        make_actor: Callable[[PolicyEntry], Actor],
        capacity: int,
        shelf: Shelf | None = None,
        champion: Callable[[int], Tensors | None] = lambda number: None,
    ) -> None:
        self._roster, self._make_actor, self._shelf, self._champion = roster, make_actor, shelf, champion
        self._map = PolicyMap[Side, Actor](capacity, self)
        self._outdated: set[Side] = set()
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

    def __getitem__(self, side: Side) -> Actor:
        return self.take_in(side, self._map[side]) if side in self._outdated else self._map[side]

    def shape(self, key: Side) -> Hashable:
        return self._roster[key.policy].shape

    def take_in(self, key: Side, spare: Actor | None) -> Actor:
        entry = self._roster[key.policy]
        past = self._champion(key.champion) if key.champion >= 0 else None
        weights = weights_of(past or self._acting, entry, key.member)
        if TICKET in weights:
            assert self._shelf
            weights = self._shelf.get(weights[TICKET], "acting")
        actor = spare or self._make_actor(entry)
        actor.settings = entry.config.algo
        actor.load(weights)
        actor.begin(*self._place)
        self._outdated.discard(key)
        return actor

    def put_away(self, key: Side, module: Actor) -> None:
        self._outdated.discard(key)
