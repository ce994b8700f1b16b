"""Sends the steps that a collector's copies have relabelled, as a second trajectory inside its segments."""

import logging
from collections import deque
from collections.abc import Callable

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.rollout import Sampler
from mqrl.acting.trajectories import TrajectoryBuilder
from mqrl.envs.batch import EnvBatch, Stretch
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import HINDSIGHT, Rows, TrajectorySchema

log = logging.getLogger(__name__)


class HindsightSampler:
    """Adds relabelled steps to another sampler's segments. They are no env steps, so no ledger counts them.

    An episode is relabelled as it ends. Its steps then wait here for room, so segments keep a bounded size.
    """

    def __init__(
        self, make: Callable[[], Sampler], envs: EnvBatch, actor: Actor, schema: TrajectorySchema
    ) -> None:
        """`make` returns the sampler that plays `envs` with `actor`."""
        self._actor, self._schema = actor, schema.relabelled
        self._stretches: list[tuple[int, int, Stretch]] = []
        self._is_playing = self._has_warned = False
        envs.relabel(self._note)
        self._sampler = make()
        # Each copy's actions and masks since its last stretch, a segment at a time; and the steps before.
        self._moves: list[list[Tensors]] = [[] for _ in range(envs.count)]
        self._before = [0] * envs.count
        self._waiting = deque[Tensors]()
        self._stream = np.array([actor.rng.spawn(1)[0].integers(2**63), 0])
        self._goes_on: list[bool | None] = [None] * envs.count  # as each copy last said
        self.episodes = 0  # whose relabelled steps have all been sent, so that recycling loses none

    @property
    def failure(self) -> Exception | None:
        return self._sampler.failure

    def load(self, acting: Tensors) -> None:
        self._sampler.load(acting)

    def begin(self, rank: int, fleet: int, length: int | None = None) -> None:
        self._sampler.begin(rank, fleet, length)

    def record(self, should_end: Callable[[], bool]) -> Tensors | None:
        self._is_playing = True
        if (arrays := self._sampler.record(should_end)) is None:
            return None
        self._keep_moves(arrays)
        for given in self._stretches:
            self._take(*given)
        self._stretches.clear()
        if self._waiting:
            arrays |= {HINDSIGHT + name: array for name, array in self._trajectory().items()}
        if not self._waiting:
            self.episodes = self._sampler.episodes
        return arrays

    def _note(self, copy: int, taken: int, stretch: Stretch) -> None:
        if self._is_playing:  # a controller may have the copies first
            self._stretches.append((copy, taken, stretch))

    def _keep_moves(self, arrays: Tensors) -> None:
        valid, moves = arrays["valid"], {name: arrays[name] for name in ("choice", "real")}
        if "mask" in arrays:
            rows = Rows.of(arrays)
            assert rows.mask is not None
            after = rows.mask[rows.next[: valid.size]].reshape(arrays["mask"].shape)
            moves |= {"mask": arrays["mask"], "next_mask": after}
        for copy in np.flatnonzero(valid.any(axis=0)).tolist():
            self._moves[copy].append({name: own[valid[:, copy], copy] for name, own in moves.items()})

    def _take(self, copy: int, taken: int, stretch: Stretch) -> None:
        """Gives a stretch's steps their actions, which its copy has seen only in the environment's form."""
        self._goes_on[copy] = stretch.goes_on
        if stretch.fault and not self._has_warned:
            self._has_warned = True
            log.warning("Some episodes are left out of hindsight, as %s.", stretch.fault)
        moves, end = _joined(self._moves[copy]), taken - self._before[copy]
        if end > len(moves.get("choice", ())):  # another copy failed in that step, which is in no segment
            return
        if stretch.arrays:
            steps = stretch.arrays["step"] + (end - stretch.steps)
            self._waiting.append(stretch.arrays | {name: own[steps] for name, own in moves.items()})
        self._moves[copy] = [{name: own[end:] for name, own in moves.items()}]
        self._before[copy] = taken

    def _oldest(self, most: int) -> Tensors:
        """Removes and returns up to so many of the steps that wait."""
        taken = []
        while most and self._waiting:
            steps = self._waiting.popleft()
            if len(steps["step"]) > most:
                self._waiting.appendleft({name: own[most:] for name, own in steps.items()})
            taken.append({name: own[:most] for name, own in steps.items()})
            most -= len(taken[-1]["step"])
        return _joined(taken)

    def _trajectory(self) -> Tensors:
        """Lays the oldest steps out in one column, which the next such trajectory continues."""
        steps, leaves = self._oldest(self._schema.max_steps), range(len(self._schema.spec.observation.leaves))
        length, cut = len(steps["step"]), steps["truncated"]
        builder, cells = TrajectoryBuilder(self._schema, length, padded=False), (slice(length), 0)
        after, masks = [steps[f"next.{n}"] for n in leaves], steps.get("next_mask", np.zeros((length, 0)))
        builder.set_observations(cells, [steps[f"obs.{n}"] for n in leaves], steps.get("mask"))
        builder.set_observations(length, [own[-1] for own in after], masks[-1])
        builder.set_finals([own[cut] for own in after], masks[cut])
        builder.set_actions(cells, steps["choice"], steps["real"], 0)
        builder.set_outcomes(cells, steps["reward"], steps["terminated"], cut, True)
        arrays = builder.finish(length)
        arrays |= {"stream": self._stream.copy(), "reached": steps["reached"][:, None]}
        self._stream[1] += length
        goes_on = any(self._goes_on)
        arrays |= {
            "goes_on": np.array([goes_on]),
            "stops": np.array([not goes_on and False in self._goes_on]),
        }
        # First priorities are for the ends that the replay will see.
        judged = arrays | {"terminated": arrays["terminated"] | (arrays["reached"] & (not goes_on))}
        self._actor.annotate(judged)
        return judged | {"terminated": arrays["terminated"]}


def _joined(parts: list[Tensors]) -> Tensors:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts else {}
