"""A demonstration, which is a trajectory of one column with a mark, and how a version asks for more of them.

Its steps are a controller's or a data set's, so it has no probabilities, priorities or memory.
"""

from dataclasses import dataclass

import numpy as np

from mqrl.config.settings import Config
from mqrl.wire.schema import Arrays, Schema
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.trajectory import TrajectorySchema

MARK = "demonstration"  # the name of an empty array, which only such segments have

# In the acting part of a version: the episodes that the controller has yet to play. While it is there, no
# collector plays the version's weights. It is 0 while the learner clones, and -1 for good in an offline run.
EPISODES_LEFT = "orders.demo_episodes"
STEPS_KEPT = "orders.demo_steps"  # beside it: the steps so far, which show that some collector is playing


def marked(trajectory: Arrays) -> dict[str, np.ndarray]:
    return {**trajectory, MARK: np.zeros(0, np.uint8)}


def rows_in(demonstration: Arrays) -> int:
    """Returns the number of its observations, each of which takes a row of a replay."""
    return len(demonstration["obs.0"]) + len(demonstration["final.0"])


@dataclass(frozen=True)
class WithDemonstrations:
    """The schema of a run whose collectors send demonstrations first, and then its `usual` segments."""

    usual: Schema
    demonstrations: TrajectorySchema

    @property
    def shape(self) -> list[int]:
        return self.usual.shape

    def nbytes(self, *, worst_case: bool = False) -> int:
        return max(own.nbytes(worst_case=worst_case) for own in (self.usual, self.demonstrations))

    def steps(self, arrays: Arrays) -> int:
        return (self.demonstrations if MARK in arrays else self.usual).steps(arrays)

    def check(self, arrays: Arrays, steps: int) -> None:
        schema = self.demonstrations if MARK in arrays else self.usual
        schema.check({name: array for name, array in arrays.items() if name != MARK}, steps)


def with_demonstrations(usual: Schema, spec: EnvSpec, config: Config) -> WithDemonstrations:
    """A demonstration's one column may have as many steps as a whole segment of the run's."""
    return WithDemonstrations(usual, TrajectorySchema(spec, config.segment_size, 1, 0, len(config.env.info)))
