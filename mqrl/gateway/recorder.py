"""Keeps the steps that clients have completed, each with the version that chose its action."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from mqrl.broker.versions import Version
from mqrl.envs.batch import InfoTotals
from mqrl.gateway.observations import Observations
from mqrl.gateway.strips import Strip, lay_out
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema


@dataclass(eq=False)
class Draft:
    """The steps of one credit. An action's reward may come long after the next draft has begun."""

    version: Version
    size: int
    deadline: float
    actions: int = 0
    unanswered: int = 0  # actions whose reward has not come
    closed: bool = False
    strips: list[Strip] = field(default_factory=list)

    def admit(self, count: int, now: float) -> bool:
        """Makes room for so many actions, or else closes. A request is never split between versions."""
        if self.closed or (self.actions and (now >= self.deadline or self.actions + count > self.size)):
            self.closed = True
            return False
        self.actions += count
        self.closed = self.actions >= self.size
        return True


class Recorder:
    def __init__(
        self, schema: TrajectorySchema, observations: Observations, info: list[str], stream: int
    ) -> None:
        self.info = InfoTotals(info)
        self.totals: deque[tuple[float, int]] = deque(maxlen=schema.max_steps * schema.envs)  # return, length
        self._schema, self._observations, self._stream = schema, observations, stream
        self._drafts: list[Draft] = []  # those with strips

    @property
    def has_steps(self) -> bool:
        return bool(self._drafts)

    def new_strip(self, draft: Draft) -> Strip:
        if not draft.strips:
            self._drafts.append(draft)
        draft.strips.append([])
        return draft.strips[-1]

    def take(self) -> list[tuple[Version, Tensors]]:
        """Oldest version first. The last segment carries the returns, as the least likely to be dropped."""
        by_number: dict[int, tuple[Version, list[Strip]]] = {}
        for draft in sorted(self._drafts, key=lambda draft: draft.version.number):
            by_number.setdefault(draft.version.number, (draft.version, []))[1].extend(draft.strips)
            draft.strips = []
        self._drafts = []
        segments = [
            (version, arrays)
            for version, strips in by_number.values()
            for arrays in lay_out(strips, self._schema, self._observations)
        ]
        for _, strips in by_number.values():
            for strip in strips:
                strip.clear()  # which tells its episode to begin another
        for _, arrays in segments:
            # The clock stands still, so a replay never takes a column for the sequel of the last segment's.
            arrays["stream"][0] = self._stream
        if segments:
            episodes = np.array(self.totals, np.float64).reshape(-1, 2)
            segments[-1][1].update(episodes=episodes, info=self.info.take())
            self.totals.clear()
        return segments
