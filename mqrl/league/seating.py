"""Who plays each agent in a collector's next episode, and whose moves are learned from."""

from typing import NamedTuple, Protocol

import numpy as np

from mqrl.acting.lanes import Lane
from mqrl.acting.roster import Roster
from mqrl.acting.seats import Side
from mqrl.wire.tensors import Tensors

HAND = 4  # opponents drawn for a segment's new games; each more is one more forward pass a step


class Lineup(NamedTuple):
    """By agent."""

    sides: list[Side]
    lanes: list[Lane | None]  # None for one who does not learn


class Seating(Protocol):
    def begin(self, acting: Tensors) -> None:
        """Before each segment."""

    def deal(self, table: int) -> Lineup: ...


class ByRoster:
    """Each agent has its policy. Of an ensemble, it draws one member for each episode."""

    def __init__(self, roster: Roster, ensemble: int, rng: np.random.Generator) -> None:
        places = {agent: (entry, n) for entry in roster.values() for n, agent in enumerate(entry.agents)}
        self._places, self._ensemble, self._rng = [places[n] for n in range(len(places))], ensemble, rng

    def begin(self, acting: Tensors) -> None:
        pass

    def deal(self, table: int) -> Lineup:
        members = self._rng.integers(self._ensemble, size=len(self._places)).tolist()
        return Lineup(
            [Side(entry.name, member) for (entry, _), member in zip(self._places, members, strict=True)],
            [None if e.frozen else (str(e.number), table * len(e.agents) + n) for e, n in self._places],
        )


class AgainstThePool:
    """The learner's policy has one seat, the other from game to game, and one opponent for a whole game."""

    def __init__(self, policy: str, tables: int, rng: np.random.Generator) -> None:
        self._policy, self._rng = policy, rng
        self._games = list(range(tables))  # so that half of the tables start with either seat

    def begin(self, acting: Tensors) -> None:
        """Until there is a champion, the opponent is the present version."""
        pool, odds = acting["orders.opponents"], acting["orders.odds"]
        self._hand = self._rng.choice(pool, HAND, p=odds).tolist() if len(pool) else [-1]

    def deal(self, table: int) -> Lineup:
        self._games[table] += 1
        sides = [Side(self._policy), Side(self._policy, champion=int(self._rng.choice(self._hand)))]
        lanes: list[Lane | None] = [("0", table), None]
        return Lineup(sides, lanes) if self._games[table] % 2 else Lineup(sides[::-1], lanes[::-1])
