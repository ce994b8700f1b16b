"""A run's record in the store: its id, its config and its environment's spaces."""

import re
import secrets
from dataclasses import dataclass
from functools import cached_property

from mqrl.acting.plan import Plan
from mqrl.config.settings import Config
from mqrl.config.validation import validate
from mqrl.errors import BadInput, Corrupt, MqrlError, nearest
from mqrl.store import Store
from mqrl.store.layout import RunStore
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.trajectory import TrajectoryFormat

FORMAT = 1

MAX_SEGMENT_MB = 1000

_NAME = re.compile(r"\w([\w .+=,-]{0,62}[\w+=-])?")


class NoSuchRun(BadInput):
    """The store does not hold that run, or not yet."""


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


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name) or len(name.encode()) > 200:
        raise BadInput(
            f"{name[:80]!r} cannot name a run. Use up to 64 letters, digits, spaces and . _ - + = , "
            "starting and ending with a letter or digit."
        )
    return name


def run_names(store: Store) -> list[str]:
    return [
        name for name in store.folders() if _NAME.fullmatch(name) and RunStore(store, name).bundles("config")
    ]


def find_run(store: Store, name: str | None) -> RunStore:
    """With no name, the store's only run."""
    if name is not None and RunStore(store, checked_name(name)).bundles("config"):
        return RunStore(store, name)
    known = run_names(store)
    if not known:
        raise NoSuchRun(f"The store {store.url} holds no run. Start one with `mqrl train` or `mqrl init`.")
    if name is not None:
        raise NoSuchRun(f"The store {store.url} holds no run {name!r}. {nearest(name, known)}")
    if len(known) > 1:
        raise BadInput(f"The store {store.url} holds several runs: {', '.join(known)}. Name one with --run.")
    return RunStore(store, known[0])


def latest_revision(objects: RunStore) -> int:
    return max((bundle.number for bundle in objects.bundles("config")), default=0)


def read_record(objects: RunStore) -> Record | None:
    if not (bundles := objects.bundles("config")):
        return None
    try:
        data = objects.read_json(bundles[-1], "record")
    except Corrupt as error:
        raise Corrupt(
            f"The run's record is damaged: {error}. Restore it, or delete it to use the one before."
        ) from None
    require_format(data, f"The run {objects.run!r}")
    return Record(
        data["id"], bundles[-1].number, Config.from_stored(data["config"]), EnvSpec.from_json(data["spaces"])
    )


def open_run(store: Store, name: str | None) -> tuple[RunStore, Record]:
    objects = find_run(store, name)
    if not (record := read_record(objects)):
        raise NoSuchRun(f"The run {objects.run!r} has just been removed from {store.url}.")
    return objects, record


def write_record(objects: RunStore, record: Record) -> None:
    data = {
        "format": FORMAT,
        "id": record.id,
        "config": record.config.table(),
        "spaces": record.spec.to_json(),
    }
    objects.write_json("config", record.revision, 0, data)


def require_format(data: dict[str, object], what: str) -> None:
    if data.get("format") != FORMAT:
        raise MqrlError(
            f"{what} is in format {data.get('format')}, and this mqrl reads format {FORMAT}. Upgrade mqrl."
        )
