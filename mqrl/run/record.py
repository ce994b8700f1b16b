"""A run's record in the store: its id, its config, its environment's spaces, and the hashes of its code."""

import secrets
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms import algorithm_of
from mqrl.algorithms.interface import Algorithm
from mqrl.config.imports import SourceFile
from mqrl.config.paths import Move, store_location
from mqrl.config.settings import Config
from mqrl.config.shipped import Shipped
from mqrl.errors import BadInput, indented
from mqrl.multiagent.mapping import PolicyEntry, PolicyMapping, find_policy, listed, map_policies
from mqrl.run.catalog import Edition, RawRecord, open_raw_run, read_raw_record
from mqrl.run.configure import checked_config, stored_config
from mqrl.store import Store
from mqrl.store.layout import RunStore
from mqrl.wire.demonstrations import with_demonstrations
from mqrl.wire.schema import Schema
from mqrl.wire.spaces import EnvSpec

MAX_SEGMENT_MB = 1000

SHOWN_POLICIES = 4


@dataclass(frozen=True)
class Record:
    """What a run is. Its algorithm, its policies and its segments' schema all follow from these fields."""

    id: str
    revision: int  # rises with each `train` or `init`
    config: Config
    spec: EnvSpec
    weights: int = 0  # the network's number of weights, where segments are gradients
    task: str = ""  # a random id, drawn each time that the task changes; the first task has none
    code: tuple[SourceFile, ...] | None = None  # None if it was recorded before hashes were kept
    origins: dict[str, Any] = field(
        default_factory=dict
    )  # where each setting came from, as `Origins` stores it
    clock_from: int = 0  # the earlier revision since which `stop.minutes` counts, or 0 for this one
    host: str | None = None  # where the code was hashed
    shipped: Shipped | None = None  # the archive of its code, if the store has one
    changes: int = 0  # that `mqrl set` has made to this revision, with no role restarted

    @classmethod
    def first(cls, config: Config, spec: EnvSpec, weights: int = 0) -> "Record":
        """Returns the first revision of a new run, with a new id."""
        return cls(secrets.token_hex(4), 1, config, spec, weights)

    @property
    def edition(self) -> Edition:
        return self.revision, self.changes

    @property
    def algo_name(self) -> str:
        return self.config.algo.name

    @property
    def task_code(self) -> list[SourceFile]:
        """The user's own files that the environment imports."""
        return [file for file in self.code or () if file.of_task]

    def moved(self, move: Move) -> "Record":
        """Returns the same record, with its files where they are now."""
        return record_of(_raw_record_of(self).moved(move))

    def unpacked(self) -> "Record":
        """Returns the same record, with its files where this host unpacks the shipped code."""
        assert self.shipped
        raw = _raw_record_of(self).with_paths(self.shipped.unpacked)
        return record_of(replace(raw, config=self.shipped.unpacked_config(raw.config)))

    @cached_property
    def algorithm(self) -> Algorithm:
        return algorithm_of(self.config)

    @property
    def mapping(self) -> PolicyMapping:
        """Its policies by name, or nothing if the environment has one agent."""
        return self.policies if self.spec.agents else {}

    def policy(self, name: str | None = None) -> PolicyEntry:
        """Returns the named policy. The name may be left out where the run has only one."""
        return find_policy(self.policies, name)

    @cached_property
    def policies(self) -> PolicyMapping:
        """Its policies by name. A run of one agent has one policy."""
        self.algorithm.check_environment(self.spec)
        if self.config.start.demos and self.spec.agents:
            raise BadInput(f"start.demos is for one agent, and {self.config.env.target} has several.")
        own = type(self.algorithm)
        return map_policies(
            self.algorithm.config, self.spec, lambda config, spec: own(config).network_spec(spec)
        )

    @property
    def net_spec(self) -> NetworkSpec:
        """The specification of the first policy's network."""
        return next(iter(self.policies.values())).net_spec

    @cached_property
    def shapes(self) -> dict[str, NetworkSpec]:
        """For each shape of network, the specification of the first policy that has it."""
        shapes: dict[str, NetworkSpec] = {}
        for entry in self.policies.values():
            shapes.setdefault(entry.shape, entry.net_spec)
        return shapes

    @property
    def net_specs(self) -> list[NetworkSpec]:
        """Every distinct network that acts in this run."""
        return list(self.shapes.values())

    @cached_property
    def schema(self) -> Schema:
        """What each of its segments must look like."""
        usual = self.algorithm.schema(self.spec, self.policies, self.weights)
        return with_demonstrations(usual, self.spec, self.config) if self.config.start.controller else usual

    @cached_property
    def batch_bytes(self) -> int:
        """The size of the segments in one batch, before compression."""
        return self.schema.nbytes() * -(-self.config.batch_size // self.config.segment_size)

    @cached_property
    def queue_bytes(self) -> int:
        """The most that the queue may hold: `queue.max_mb`, or else 16 batches and at least 64 MB."""
        max_mb = self.config.queue.max_mb
        return int(max_mb * 1e6) if max_mb else max(16 * self.batch_bytes, 64_000_000)

    def check_sizes(self) -> None:
        """Raises BadInput if a segment would be too large, the queue too small, or a user's trainer unfit."""
        # Again, since a factory's vector environment may have changed `collector.envs`.
        checked_config({**self.config.table(), "algo": self.config.algo})
        if self.config.plugin and self.config.plugin.replay:
            from mqrl.algorithms.plugins import check_trainer

            check_trainer(self.algorithm, self.policies)
        if (size_mb := self.schema.nbytes() / 1e6) > MAX_SEGMENT_MB:
            raise BadInput(
                f"A segment would take {size_mb:,.0f} MB, over the limit of {MAX_SEGMENT_MB:,} MB. "
                "Lower collector.envs or collector.segment_steps."
            )
        if self.queue_bytes < (least := 4 * (self.batch_bytes + 1000)):
            raise BadInput(
                f"queue.max_mb must hold four batches: set it to {least / 1e6 + 0.01:.2f} or more."
            )


def require_same_spaces(record: Record, found: EnvSpec) -> None:
    """Raises BadInput if the environment that was `found` here differs from the run's."""
    if differences := record.spec.differences(found):
        raise BadInput(
            f"The environment here differs from the run's (run -> here):{indented(differences)}\n"
            "Use the same code and env settings everywhere, or start another run."
        )


def read_record(objects: RunStore) -> Record | None:
    return record_of(raw) if (raw := read_raw_record(objects)) else None


def record_of(raw: RawRecord) -> Record:
    """Parses a stored record's settings and spaces."""
    config, spec = stored_config(raw.config), EnvSpec.from_json(raw.spaces)
    code = None if raw.code is None else tuple(SourceFile(**file) for file in raw.code)
    rest = (raw.weights, raw.task, code, raw.origins, raw.clock_from, raw.host)
    shipped = Shipped(**raw.shipped) if raw.shipped else None
    return Record(raw.id, raw.revision, config, spec, *rest, shipped, raw.changes)


def open_run(store: Store, name: str | None) -> tuple[RunStore, Record]:
    """Finds a run, and returns its objects and its record."""
    objects, raw = open_raw_run(store, name)
    return objects, record_of(raw)


def write_record(objects: RunStore, record: Record) -> None:
    raw = _raw_record_of(record)
    raw = raw.with_paths(record.shipped.original) if record.shipped else raw
    data = {key: value for key, value in vars(raw).items() if key not in ("revision", "changes")}
    if record.config.import_dirs and objects.store.path:
        data["store"] = str(store_location(objects.store.path))
    objects.write_json("config", *record.edition, data)


def _raw_record_of(record: Record) -> RawRecord:
    code = None if record.code is None else [asdict(file) for file in record.code]
    rest = (record.weights, record.task, code, record.origins, record.clock_from, record.host)
    raw = RawRecord(record.id, record.revision, record.config.table(), record.spec.to_json(), *rest)
    return replace(raw, shipped=asdict(record.shipped) if record.shipped else None, changes=record.changes)


def describe(objects: RunStore, record: Record) -> str:
    """Returns the run in a few lines, as a command shows it at its start."""
    config, names = record.config, list(record.spec.agents)
    what = f"{config.algo.name} on {config.env.target}"
    what = f"{what.replace(str(record.shipped.mirror), '')}, as shipped" if record.shipped else what
    lines = [f"Run {objects.run!r} in {objects.store.url}: {what}"]
    for entry in list(record.policies.values())[:SHOWN_POLICIES]:
        spec, masked = entry.spec, ", masked" if entry.spec.mask_in else ""
        if entry.agents:
            who = f"the {'frozen ' * entry.frozen}policy {entry.name!r}" if entry.name else "one policy"
            lines.append(f"{who} plays {listed([names[agent] for agent in entry.agents])}")
        lines.append(f"observations {spec.observation!s:.300}, actions {spec.action!s:.300}{masked}")
        lines.append(f"network {entry.net_spec}")
    if len(record.policies) > SHOWN_POLICIES:
        lines.append(f"and {len(record.policies) - SHOWN_POLICIES:,} more policies")
    if stages := config.curriculum.stages:
        lines.append(f"a curriculum of {len(stages)} stages")
    collector = config.collector
    if config.shares:
        lines.append(f"generations of {config.shares} shares, each played in {collector.envs} environments")
    else:
        size = f"{collector.segment_steps} steps x {collector.envs} environments"
        lines.append(f"segments of {size}, batches of {config.batch_size:,} steps")
    return "\n  ".join(lines)
