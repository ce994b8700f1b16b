"""Asks the probe about a run's environment, and puts what follows from its answer into the config."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from mqrl.config.settings import Config
from mqrl.errors import MqrlError
from mqrl.fleet.supervisor import Supervisor
from mqrl.gateway.protocol import external_spec
from mqrl.run.record import Record
from mqrl.training.host import usable_cores
from mqrl.wire.spaces import EnvSpec

log = logging.getLogger(__name__)

_CHOSEN = {"vector", "envs", "segment_steps"}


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
    if config.staleness.lockstep and config.collector.count is None:  # all hosts must have the same slots
        config = _with_collector(config, count=max(usable_cores() - 1, 1))
    asked = _as_asked(config, stored) if stored else config
    if (
        stored
        and not code_changed
        and _what_is_probed(asked) == _what_is_probed(_as_asked(stored.config, stored))
    ):
        kept = config if asked is config else _kept_apart(asked)
        return Probed(kept, stored.spec, stored.weights, None)  # and no copy starts beside a live run's
    found = supervisor.ask("probe", {"config": (config := asked).table()})
    if stored and stored.code is None and not found.get("proven"):
        found["apart"] = (
            None  # a run from before the probe goes on as it was, unless that is seen to be wrong
        )
    config, spec = with_choices(config, found)
    if found["unfit"] and (1 - found["unfit_share"]) ** config.segment_size < 1e-3:
        raise MqrlError(f"The environment's steps cannot be learned from. {found['unfit']}")
    if line := _choices(spec, found):
        log.info("%s", line)
    for fault in found["faults"]:
        log.warning("The environment gave a value outside its space. %s", fault)
    return Probed(config, spec, found["weights"], found["imported"])


def with_choices(config: Config, found: dict[str, Any]) -> tuple[Config, EnvSpec]:
    """Takes the probe's answer. The spec records what it measured, and why copies are kept apart."""
    (wall_s, cpu_s), apart = found["step_s"], found["apart"]
    probed = {"steps": found["steps"], "step_s": wall_s, "step_cpu_s": cpu_s, "apart": apart}
    probed |= {"instead_of": config.collector.model_dump(include=_CHOSEN)} if apart else {}
    spec = replace(EnvSpec.from_json(found["spaces"]), probed=probed if found["steps"] or apart else None)
    if found["vectorized"] or not (apart or config.collector.vector == "process"):
        return _with_collector(config, envs=found["envs"]), spec
    return _kept_apart(config), spec


def _kept_apart(config: Config) -> Config:
    """Where segments make the batch, they grow, so that it stays as it was."""
    apart = _with_collector(config, vector="process", envs=1)
    if apart.batch_size < config.batch_size and not config.shares:
        return _with_collector(apart, segment_steps=min(config.segment_size, 65536))
    return apart


def _as_asked(config: Config, stored: Record) -> Config:
    """Without what an earlier probe chose, since an environment that has been mended may not need it."""
    before = (stored.spec.probed or {}).get("instead_of")
    if not before or config.collector.vector not in ("auto", "process"):
        return config
    now, chosen = config.collector, stored.config.collector
    return _with_collector(
        config, **{key: before[key] for key in _CHOSEN if getattr(now, key) == getattr(chosen, key)}
    )


def _choices(spec: EnvSpec, found: dict[str, Any]) -> str | None:
    """One line, unless the environment was not played and all of it is used."""
    specs, said = list(spec.agents.values()) or [spec], []
    if found["steps"]:
        said.append(f"a step takes {1000 * found['step_s'][0]:.3g} ms")
        said += [f"masks come from {source}" for source in {s.mask_source for s in specs if s.mask_in}]
    if left_out := list(dict.fromkeys(part for own in specs for part in own.left_out)):
        said.append(f"left out, as no network can take it: {', '.join(left_out):.400}")
    if found["apart"]:
        said.append(f"each copy gets a process of its own, as {found['apart']}")
    elif any(finding["name"] == "copies" for finding in found["findings"]):
        said.append("copies can share a process")
    return f"Probed the environment: {'; '.join(said)}." if said else None


def _what_is_probed(config: Config) -> object:
    return config.env, config.collector.envs, config.collector.vector


def _with_collector(config: Config, **settings: Any) -> Config:
    return config.model_copy(update={"collector": config.collector.model_copy(update=settings)})
