"""What the roles share about live changes and stages: which settings are live, and how a version names them.

`mqrl set` stores the whole record again, under the same revision and the next number of `changes`. The
learner takes it between two updates. Each version then says which change and which stage it was published
under, and collectors follow that.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mqrl.config.schedule import Schedule
from mqrl.config.settings import Config
from mqrl.errors import Missing
from mqrl.run.catalog import Edition, read_raw_record
from mqrl.run.configure import of_any_policy
from mqrl.run.record import Record, record_of
from mqrl.store.layout import RunStore
from mqrl.wire.tensors import Tensors

PLACE = "place"  # the tensor in a version's acting part


class Place(NamedTuple):
    """Where a run stood as a version was made."""

    revision: int
    changes: int
    stage: int

    def as_tensors(self) -> Tensors:
        """Returns what a version holds of it, which is nothing before the first change or stage."""
        return {PLACE: np.array(self, np.int64)} if self.changes or self.stage else {}

    @classmethod
    def of(cls, acting: Tensors) -> "Place":
        return cls(*acting[PLACE].tolist()) if PLACE in acting else cls(0, 0, 0)


def is_live(record: Record, key: str) -> bool:
    """Returns whether the setting with this dotted key can change with no role restarted."""
    table, name, *_ = (*of_any_policy(key).split("."), "")
    if table == "algo":
        # A schedule is looked up at each step, whoever wrote the algorithm.
        is_schedule = isinstance(getattr(record.config.algo, name, None), Schedule)
        return is_schedule or name in record.algorithm.live_settings
    is_argument = table == "curriculum" or (table, name) == ("env", "kwargs")
    return table == "stop" or (is_argument and not record.spec.game)  # a search holds its game itself


def read_edition(objects: RunStore, edition: Edition) -> Record:
    """Returns the record as it was after so many live changes to that revision."""
    if not (raw := read_raw_record(objects, edition)):
        raise Missing(f"The record of revision {edition[0]}, change {edition[1]}, is gone from the store.")
    return record_of(raw)


def with_live_settings(record: Record, other: Record) -> Record:
    """Returns a role's record with another edition's live settings, and with its own paths and overrides."""
    own, new = record.config, other.config
    config: Config = own.model_copy(
        update={
            "algo": new.algo.model_copy(update={"name": own.algo.name}),
            "env": own.env.model_copy(update={"kwargs": new.env.kwargs}),
            "policies": {
                name: policy.model_copy(update={"algo": new.policies[name].algo})
                for name, policy in own.policies.items()
            },
            "curriculum": new.curriculum,
            "stop": new.stop,
        }
    )
    return replace(record, config=config, changes=other.changes, task=other.task)
