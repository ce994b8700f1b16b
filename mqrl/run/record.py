"""A run's record in the store: its id, its config and its environment's spaces."""

import secrets
from dataclasses import dataclass
from functools import cached_property

from mqrl.acting.plan import Plan
from mqrl.config.settings import Config
from mqrl.config.validation import validate
from mqrl.errors import BadInput
from mqrl.run.catalog import FORMAT, Head, open_head, read_head
from mqrl.store import Store
from mqrl.store.layout import RunStore
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.trajectory import TrajectoryFormat

MAX_SEGMENT_MB = 1000


@dataclass(frozen=True)
class Record:
    id: str
    revision: int  # rises with each `train` or `init`
    config: Config
    spec: EnvSpec

    @classmethod
    def first(cls, config: Config, spec: EnvSpec) -> "Record":
        return cls(secrets.token_hex(4), 1, config, spec)

    @cached_property
    def plan(self) -> Plan:
        return Plan.of(self.spec, self.config.network, self.config.algo)

    @property
    def plans(self) -> list[Plan]:
        """Every distinct network that acts in this run."""
        return [self.plan]

    @cached_property
    def form(self) -> TrajectoryFormat:
        collector, info, replay = self.config.collector, self.config.env.info, self.config.replay
        return TrajectoryFormat(
            self.spec,
            collector.segment_steps,
            collector.envs,
            self.plan.state_size,
            len(info),
            bool(replay and replay.uses_priorities),
        )

    @cached_property
    def batch_bytes(self) -> int:
        """Before compression."""
        return self.form.nbytes() * -(-self.config.batch_size // self.config.segment_size)

    @cached_property
    def queue_bytes(self) -> int:
        max_mb = self.config.queue.max_mb
        return int(max_mb * 1e6) if max_mb else max(16 * self.batch_bytes, 64_000_000)

    def check_sizes(self) -> None:
        # Again, since a factory's vector environment may have changed `collector.envs`.
        validate(Config, {**self.config.table(), "algo": self.config.algo})
        if (size_mb := self.form.nbytes() / 1e6) > MAX_SEGMENT_MB:
            raise BadInput(
                f"A segment would take {size_mb:,.0f} MB, over the limit of {MAX_SEGMENT_MB:,} MB. "
                "Lower collector.envs or collector.segment_steps."
            )
        if self.queue_bytes < (least := 4 * (self.batch_bytes + 1000)):
            raise BadInput(
                f"queue.max_mb must hold four batches: set it to {least / 1e6 + 0.01:.2f} or more."
            )


def require_same_spaces(record: Record, found: EnvSpec) -> None:
    if differences := record.spec.differences(found):
        listed = "".join(f"\n  {line[:400]}" for line in differences)
        raise BadInput(
            f"The environment here differs from the run's (run -> here):{listed}\n"
            "Use the same code and env settings everywhere, or start another run."
        )


def read_record(objects: RunStore) -> Record | None:
    return record_of(head) if (head := read_head(objects)) else None


def record_of(head: Head) -> Record:
    return Record(head.id, head.revision, Config.from_stored(head.config), EnvSpec.from_json(head.spaces))


def open_run(store: Store, name: str | None) -> tuple[RunStore, Record]:
    objects, head = open_head(store, name)
    return objects, record_of(head)


def write_record(objects: RunStore, record: Record) -> None:
    data = {
        "format": FORMAT,
        "id": record.id,
        "config": record.config.table(),
        "spaces": record.spec.to_json(),
    }
    objects.write_json("config", record.revision, 0, data)
