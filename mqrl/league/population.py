"""Trains each policy of a run on its own agents' moves, a few at a time, through the policy map."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from mqrl.acting.roster import Roster
from mqrl.algos.choose import make_trainer
from mqrl.config.settings import Config
from mqrl.league.policy_map import PolicyMap
from mqrl.league.replays import Replays
from mqrl.league.shelf import TICKET, Shelf
from mqrl.wire.tensors import Tensors, under

Parts = dict[str, Tensors]


class Population:
    """Each tensor of a version or a checkpoint is under its policy's prefix."""

    def __init__(self, roster: Roster, config: Config, shelf: Shelf) -> None:
        self.map = PolicyMap[str, Any](config.policy_map.capacity, self)
        self.replay = Replays(list(roster.values())) if config.replay else None
        self._roster, self._config, self._shelf = roster, config, shelf
        self._away: dict[str, Parts] = {}  # `acting`, `rest` and `trainer`; each may be only a ticket
        # What paces each replay. It stays here with the replay, where status and a rollback find it.
        self._counts: dict[str, Tensors] = {}

    def update_parts(self, segments: Sequence[Parts], updates: int, steps: int) -> dict[str, Any]:
        charts: dict[str, Any] = {}
        for name, own in self._shares(segments):
            numbers = self.map[name].update(own, updates, steps)
            charts |= {f"policies/{name}/{key}" if name else key: value for key, value in numbers.items()}
        return charts | {"swaps": self.map.swaps}

    def remember_parts(self, segments: Sequence[Parts]) -> None:
        for name, own in self._shares(segments):
            if own:
                self.map[name].remember(own)

    def summary(self) -> dict[str, float]:
        """Of the replays."""
        steps, trained, earned = (
            sum(int(own.get(key, 0)) for own in self._counts.values())
            for key in ("gradient_steps", "trained", "earned")
        )
        return {
            "replay_steps": self.replay.steps if self.replay else 0,
            "gradient_steps": steps,
            "samples_per_step": trained / max(earned, 1),
        }

    def weights(self) -> Parts:
        return self._gathered(("acting", "rest"))

    def load_weights(self, arrays: Tensors) -> None:
        """Of the policies that it has."""
        for name, entry in self._roster.items():
            if own := under(entry.prefix, arrays):
                self.map[name].load_weights(own)

    def save(self) -> Tensors:
        arrays = self._gathered(("trainer",))["trainer"]
        for name, own in self._counts.items():
            arrays |= {f"counts.{self._roster[name].prefix}{key}": count.copy() for key, count in own.items()}
        return arrays | (self.replay.save() if self.replay else {})

    def restore(self, arrays: Tensors) -> None:
        if self.replay:
            self.replay.restore(arrays)
        self.map.resident.clear()
        for name, entry in self._roster.items():
            own = _its_own(under(entry.prefix, arrays))
            self._counts[name] = {k: a.copy() for k, a in under(f"counts.{entry.prefix}", arrays).items()}
            self._away[name] = dict.fromkeys(("acting", "rest", "trainer"), own)
            if TICKET not in own or entry.frozen:  # its version is known only once it has been in a trainer
                self.map[name]

    def shape(self, key: str) -> Hashable:
        return self._roster[key].shape

    def take_in(self, key: str, spare: Any) -> Any:
        entry, state = self._roster[key], self._away.get(key, {}).get("trainer")
        # A policy's first weights come from building it, once.
        trainer: Any = spare if spare and state else make_trainer(entry.config, entry.spec)
        if self.replay:
            trainer.replay = self.replay.by_prefix[entry.prefix]
            trainer.counts = self._counts.setdefault(key, trainer.counts)
        if state:
            state = self._shelf.get(state[TICKET], "trainer") if TICKET in state else state
            trainer.adopt(entry.config)
            trainer.restore(state | {f"counts.{k}": count for k, count in self._counts.get(key, {}).items()})
        self._away.pop(key, None)
        return trainer

    def put_away(self, key: str, module: Any) -> None:
        parts = self._parts(key, module, ("acting", "rest", "trainer"))
        if self._config.policy_map.spill == "store":
            ticket = self._shelf.put(parts)
            self._away[key] = {part: {TICKET: ticket} for part in parts}
        else:
            self._away[key] = {part: {n: a.copy() for n, a in own.items()} for part, own in parts.items()}

    def _shares(self, segments: Sequence[Parts]) -> list[tuple[str, list[Tensors]]]:
        """Each policy's trajectories. Those in the map come first, or each would leave before its turn."""
        shares = {
            name: [parts[str(entry.number)] for parts in segments if str(entry.number) in parts]
            for name, entry in self._roster.items()
            if not entry.frozen
        }
        due = [(name, own) for name, own in shares.items() if own or self._config.offline]
        return sorted(due, key=lambda share: share[0] not in self.map.resident)

    def _gathered(self, wanted: tuple[str, ...]) -> Parts:
        for name in self._roster:
            if name not in self._away and name not in self.map.resident:
                self.map[name]
        gathered: Parts = defaultdict(dict)
        for name, entry in self._roster.items():
            parts = self._away.get(name) or self._parts(name, self.map.resident[name], wanted)
            for part in wanted:
                gathered[part] |= {entry.prefix + key: array for key, array in parts[part].items()}
        return dict(gathered)

    def _parts(self, name: str, trainer: Any, wanted: tuple[str, ...]) -> Parts:
        parts: Parts = trainer.weights() if "acting" in wanted else {}
        if parts and self._roster[name].frozen:  # it has nothing to explore for
            parts["acting"] |= {
                k: np.zeros_like(a) for k, a in parts["acting"].items() if k.startswith("orders.")
            }
        return parts | ({"trainer": _its_own(trainer.save())} if "trainer" in wanted else {})


def _its_own(state: Tensors) -> Tensors:
    """What is swapped: all but the replay and its counts."""
    return {name: array for name, array in state.items() if not name.startswith(("replay.", "counts."))}
