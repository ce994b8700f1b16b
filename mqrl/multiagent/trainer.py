"""The learning half of a run with several agents: each policy's trainer, replay and returns."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mqrl.config.algo import ReplaySettings
from mqrl.config.settings import Config
from mqrl.multiagent.league import OpponentPool
from mqrl.multiagent.mapping import PolicyEntry, PolicyMapping
from mqrl.multiagent.policy_map import POINTER, PolicyMap, PolicyStore
from mqrl.training.gpu.transfer import Parts
from mqrl.training.interface import Trainable, prefixed
from mqrl.training.replay.shards import Shard
from mqrl.training.replay_trainer import replay_status
from mqrl.wire.multiagent import by_part
from mqrl.wire.tensors import Tensors, under


class Replays:
    """The replays of all policies, stored as one. They stay in memory, even while a policy is swapped out."""

    def __init__(self, entries: list[PolicyEntry]) -> None:
        own = {e.prefix: (e.net_spec, s) for e in entries if isinstance(s := e.config.algo, ReplaySettings)}
        self.by_prefix = {prefix: Shard(*pair) for prefix, pair in own.items()}
        self._marks: deque[list[int]] = deque()  # every head, at each increment that is still needed
        self._tail = 0

    @property
    def head(self) -> int:
        return sum(replay.head for replay in self.by_prefix.values())

    @property
    def steps(self) -> int:
        return sum(replay.steps for replay in self.by_prefix.values())

    @property
    def tail(self) -> int:
        """The sum of the heads at the newest increment that no replay needs any more."""
        tails = [replay.tail for replay in self.by_prefix.values()]
        while self._marks and all(head <= tail for head, tail in zip(self._marks[0], tails, strict=True)):
            self._tail = sum(self._marks.popleft())
        return self._tail

    def take_increment(self) -> Tensors | None:
        taken = {prefix: replay.take_increment() or {} for prefix, replay in self.by_prefix.items()}
        if not any(taken.values()):
            return None
        self._marks.append([replay.head for replay in self.by_prefix.values()])
        return {prefix + name: array for prefix, own in taken.items() for name, array in own.items()}

    def apply_increment(self, increment: Tensors) -> None:
        heads = self._marks[-1].copy() if self._marks else [0] * len(self.by_prefix)
        for n, (prefix, replay) in enumerate(self.by_prefix.items()):
            if own := under(prefix, increment):
                replay.apply_increment(own)
                heads[n] = replay.head
        self._marks.append(heads)

    def save(self) -> Tensors:
        saved = {prefix: replay.save() for prefix, replay in self.by_prefix.items()}
        return {
            f"replay.{prefix}{name}": array for prefix, own in saved.items() for name, array in own.items()
        }

    def restore(self, arrays: Tensors) -> None:
        for prefix, replay in self.by_prefix.items():
            replay.restore(under(f"replay.{prefix}", arrays))


class Population(Trainable):
    """Trains each policy on its own agents' steps, a few at a time, through the policy map.

    Each tensor of a version or a checkpoint is under its policy's prefix.
    """

    replay: Replays | None

    def __init__(
        self,
        mapping: PolicyMapping,
        config: Config,
        policy_store: PolicyStore,
        make: Callable[[PolicyEntry], Any],
    ) -> None:
        self._make_trainer = make
        self.map = PolicyMap[str, Any](config.policy_map.capacity, self)
        self.replay = Replays(list(mapping.values())) if config.replay else None
        self._mapping, self._config, self._policy_store = mapping, config, policy_store
        self._away: dict[str, Parts] = {}  # `acting`, `rest` and `trainer`; each may be only a pointer
        # What paces each replay. It stays here with the replay, where status and a rollback find it.
        self._counts: dict[str, Tensors] = {}

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> dict[str, Any]:
        charts: dict[str, Any] = {}
        for name, own in self._trajectories(segments):
            numbers = self.map[name].update(own, updates, steps)
            charts |= {f"policies/{name}/{key}" if name else key: value for key, value in numbers.items()}
        return charts | {"swaps": self.map.swaps}

    def remember(self, segments: Sequence[Tensors]) -> None:
        for name, own in self._trajectories(segments):
            if own:
                self.map[name].remember(own)

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        self._mapping = {
            name: replace(entry, config=of_policy[name]) for name, entry in self._mapping.items()
        }
        for name, trainer in self.map.resident.items():
            trainer.apply_settings(of_policy[name], {})

    def status_fields(self) -> dict[str, Any]:
        return {"replay": self.replay and replay_status(self.replay.steps, list(self._counts.values()))}

    def weights(self) -> Parts:
        own = {
            name: self._without_exploration_if_frozen(name, trainer.weights())
            for name, trainer in self._resident().items()
        }
        return self._joined(self._away | own, "acting", "rest")

    def weights_later(self) -> Callable[[], Parts] | None:
        copies = {name: trainer.weights_later() for name, trainer in self._resident().items()}
        if not (copies and all(copies.values())):
            return None
        away = dict(self._away)
        return lambda: self._joined(
            away | {name: self._without_exploration_if_frozen(name, wait()) for name, wait in copies.items()},
            "acting",
            "rest",
        )

    def load_weights(self, arrays: Tensors) -> None:
        """Loads each policy that has weights in `arrays`, and leaves the others as they are."""
        for name, entry in self._mapping.items():
            if own := under(entry.prefix, arrays):
                self.map[name].load_weights(own)

    def save(self) -> Tensors:
        resident = {
            name: {"trainer": _swapped_state(trainer.save())} for name, trainer in self._resident().items()
        }
        arrays = self._joined(self._away | resident, "trainer")["trainer"]
        for name, own in self._counts.items():
            arrays |= {
                f"counts.{self._mapping[name].prefix}{key}": count.copy() for key, count in own.items()
            }
        return arrays | (self.replay.save() if self.replay else {})

    def restore(self, arrays: Tensors) -> None:
        if self.replay:
            self.replay.restore(arrays)
        self.map.resident.clear()
        for name, entry in self._mapping.items():
            own = _swapped_state(under(entry.prefix, arrays))
            self._counts[name] = {k: a.copy() for k, a in under(f"counts.{entry.prefix}", arrays).items()}
            self._away[name] = dict.fromkeys(("acting", "rest", "trainer"), own)
            if POINTER not in own or entry.frozen:  # its version is known only once it has been in a trainer
                self.map[name]
            else:  # if it is gone, collectors would wait for it in silence, and no update would ever ask
                self._policy_store.get(own[POINTER], "acting")

    def shape(self, key: str) -> Hashable:
        return self._mapping[key].shape

    def take_in(self, key: str, spare: Any) -> Any:
        entry, state = self._mapping[key], self._away.get(key, {}).get("trainer")
        # A policy's first weights come from building it, once.
        trainer: Any = spare if spare and state else self._make_trainer(entry)
        if self.replay:
            trainer.replay = self.replay.by_prefix[entry.prefix]
            trainer.counts = self._counts.setdefault(key, trainer.counts)
        if state:
            state = self._policy_store.get(state[POINTER], "trainer") if POINTER in state else state
            trainer.adopt(entry.config)
            trainer.restore(state | {f"counts.{k}": count for k, count in self._counts.get(key, {}).items()})
        self._away.pop(key, None)
        return trainer

    def put_away(self, key: str, module: Any) -> None:
        parts = self._without_exploration_if_frozen(key, module.weights()) | {
            "trainer": _swapped_state(module.save())
        }
        if self._config.policy_map.spill == "store":
            pointer = self._policy_store.put(parts)
            self._away[key] = {part: {POINTER: pointer} for part in parts}
        else:
            self._away[key] = {part: {n: a.copy() for n, a in own.items()} for part, own in parts.items()}

    def _trajectories(self, segments: Sequence[Tensors]) -> list[tuple[str, list[Tensors]]]:
        """Returns each policy's trajectories. Resident policies come first, which saves swaps."""
        split = [by_part(segment) for segment in segments]
        shares = {
            name: [parts[str(entry.number)] for parts in split if str(entry.number) in parts]
            for name, entry in self._mapping.items()
            if not entry.frozen
        }
        due = [(name, own) for name, own in shares.items() if own or self._config.offline]
        return sorted(due, key=lambda share: share[0] not in self.map.resident)

    def _resident(self) -> Mapping[str, Any]:
        """Returns the trainers that are in the map, after building each policy that has no weights yet."""
        for name in self._mapping:
            if name not in self._away and name not in self.map.resident:
                self.map[name]
        return self.map.resident

    def _joined(self, by_policy: Mapping[str, Parts], *wanted: str) -> Parts:
        """Joins the policies' parts, with each tensor under its policy's prefix."""
        joined: Parts = {part: {} for part in wanted}
        for name, entry in self._mapping.items():
            for part in wanted:
                joined[part] |= prefixed(entry.prefix, by_policy[name][part])
        return joined

    def _without_exploration_if_frozen(self, name: str, parts: Parts) -> Parts:
        """Zeroes the exploration of a frozen policy, which has nothing to explore for."""
        if not self._mapping[name].frozen:
            return parts
        still = {key: np.zeros_like(x) for key, x in parts["acting"].items() if key.startswith("orders.")}
        return parts | {"acting": parts["acting"] | still}


def _swapped_state(state: Tensors) -> Tensors:
    """Returns the part of a trainer's state that is swapped: all but the replay and its counts."""
    return {name: array for name, array in state.items() if not name.startswith(("replay.", "counts."))}


WINDOW_EPISODES = 100


class MultiAgentTrainer(Trainable):
    """Wraps the trainer of all the policies, and keeps each one's recent returns and the opponent pool."""

    def __init__(self, trainer: Trainable, mapping: PolicyMapping, pool: OpponentPool | None) -> None:
        self.trainer, self.replay, self._pool = trainer, trainer.replay, pool
        self._names = list(mapping)
        self._returns = [deque[float](maxlen=WINDOW_EPISODES) for _ in mapping]

    def remember(self, segments: Sequence[Tensors]) -> None:
        self.trainer.remember(segments)

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        self.trainer.apply_settings(config, of_policy)

    def forget_returns(self) -> None:
        for own in self._returns:
            own.clear()

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        for segment in segments:
            for number, total in segment["returns"].tolist():
                self._returns[int(number)].append(total)
            if self._pool:
                self._pool.count(segment["outcomes"])
        charts = dict(self.trainer.update(segments, updates, steps))
        charts |= {
            f"policies/{name}/return": mean for name, mean in self._means().items() if mean is not None
        }
        if self._pool and (scores := self._pool.scores()):
            charts["league/score_against_champion"] = list(scores.values())[-1]
        return charts

    def status_fields(self) -> dict[str, Any]:
        return self.trainer.status_fields() | {
            "policies": {name: {"return_mean": mean} for name, mean in self._means().items()} or None,
            "league": self._pool and {"scores": {str(v): share for v, share in self._pool.scores().items()}},
        }

    def weights(self) -> Parts:
        return _with_acting(self.trainer.weights(), self._opponents())

    def weights_later(self) -> Callable[[], Parts] | None:
        if (wait := self.trainer.weights_later()) is None:
            return None
        opponents = self._opponents()
        return lambda: _with_acting(wait(), opponents)

    def load_weights(self, arrays: Tensors) -> None:
        self.trainer.load_weights(arrays)

    def save(self) -> Tensors:
        returns = [(number, total) for number, own in enumerate(self._returns) for total in own]
        arrays = {"policy_returns": np.array(returns, np.float64).reshape(-1, 2)}
        return {**self.trainer.save(), **arrays, **({"league.pool": self._pool.save()} if self._pool else {})}

    def restore(self, arrays: Tensors) -> None:
        self.trainer.restore(arrays)
        for number, own in enumerate(self._returns):
            own.clear()
            own.extend(arrays["policy_returns"][arrays["policy_returns"][:, 0] == number, 1].tolist())
        if self._pool:
            self._pool.restore(arrays["league.pool"])

    def _means(self) -> dict[str, float | None]:
        """Returns the mean recent return of each policy that has a name."""
        named = ((name, own) for name, own in zip(self._names, self._returns, strict=True) if name)
        return {name: sum(own) / len(own) if own else None for name, own in named}

    def _opponents(self) -> Tensors:
        return self._pool.exploration() if self._pool else {}


def _with_acting(parts: Parts, more: Tensors) -> Parts:
    return parts | {"acting": parts["acting"] | more}
