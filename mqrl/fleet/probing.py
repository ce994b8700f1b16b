"""Asks the probe about a run's environment, and puts what follows from its answer into the config."""

from typing import NamedTuple

from mqrl.config.settings import Config
from mqrl.fleet.supervisor import Supervisor
from mqrl.gateway.fit import external_spec
from mqrl.roles.cores import usable_cores
from mqrl.run.record import Record
from mqrl.wire.spaces import EnvSpec


class Probed(NamedTuple):
    config: Config
    spec: EnvSpec
    weights: int
    imported: list[str] | None  # the files of the modules that the probe had at its end; None if none ran


def with_environment(
    config: Config, stored: Record | None, supervisor: Supervisor, *, code_changed: bool = False
) -> Probed:
    """A stored run is probed again only if its environment's settings or its code have changed."""
    if config.external:
        return Probed(config, external_spec(config), 0, None)
    collector, imported = config.collector, None
    if config.staleness.lockstep and collector.count is None:  # every host must have the same set of slots
        collector = collector.model_copy(update={"count": max(usable_cores() - 1, 1)})
    if stored and not code_changed and (config.env, collector.envs, collector.vector) == (
        stored.config.env, stored.config.collector.envs, stored.config.collector.vector
    ):  # fmt: skip
        spec, weights = stored.spec, stored.weights  # and no copy is started beside those of a live run
    else:
        found = supervisor.ask("probe", {"config": config.table()})
        spec, weights, imported = EnvSpec.from_json(found["spaces"]), found["weights"], found["imported"]
        collector = collector.model_copy(update={"envs": found["envs"]})
    return Probed(config.model_copy(update={"collector": collector}), spec, weights, imported)
