"""The weights that a new run takes from other runs, and the settings that go with them."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mqrl.algorithms import BUILT_IN, algorithm_of, built_in, names_where
from mqrl.algorithms.auto import choices_for, has_setting
from mqrl.algorithms.interface import Fitted
from mqrl.config.paths import without_folder
from mqrl.config.sections import PolicySettings, PolicyStart, StartSettings
from mqrl.config.settings import Config
from mqrl.config.tables import Table, differences, merge
from mqrl.errors import BadInput, indented
from mqrl.multiagent.mapping import PolicyEntry
from mqrl.multiagent.policy_map import weights_of
from mqrl.run.catalog import NoSuchRun
from mqrl.run.configure import NAME, Given, validate
from mqrl.run.record import Record, open_run
from mqrl.run.stored.versions import load_version
from mqrl.store import Store, open_store
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.tensors import Tensors, dump_tensors

log = logging.getLogger(__name__)


def with_inherited_settings(store: Store, given: Given) -> Given:
    """Adds what a new run takes from the runs that it starts from, so that their weights fit.

    That is the algorithm of `start.run`, if it is left open, and each setting that shapes the weights and
    that the user did not give. The other run may be from a release with other defaults.
    """
    start = validate(StartSettings, given.table.get("start", {}), "start.")
    common = _source(store, start)
    if common and given.is_open:
        name, keys = common.algo_name, given.learning_keys
        if name in BUILT_IN and not all(has_setting(name, key) for key in keys):
            name = choices_for(keys)[0]
        given = replace(given, fitted={NAME: Fitted(name, _why(start))})
    name = choices_for(given.learning_keys)[0] if given.is_open else given.algorithm
    shared = _shape(_config_of(common, None), name, given.table) if common else {}
    inherited = {key: Fitted(value, _why(start)) for key, value in shared.items()}

    policies = given.table.get("policies")
    for policy, table in policies.items() if isinstance(policies, dict) else ():
        own = validate(PolicySettings, table, f"policies.{policy}.").start
        if source := _source(store, own) if own else common:
            theirs = _config_of(source, (own and own.policy) or policy)
            inherited |= {
                f"policies.{policy}.{key}": Fitted(value, _why(own or start))
                for key, value in _shape(theirs, name, merge(given.table, table)).items()
                if (key, value) not in shared.items()
            }
    return replace(given, inherited=inherited)


def _source(store: Store, start: StartSettings | PolicyStart) -> Record | None:
    """Returns the run that `start` names, if it exists. It need not until the new run is recorded."""
    with contextlib.suppress(NoSuchRun):
        if start.run:
            return open_run(open_store(start.store) if start.store else store, start.run)[1]
    return None


def _why(start: StartSettings | PolicyStart) -> str:
    return f"the run starts from the weights of {start.run!r}"


def _config_of(source: Record, policy: str | None) -> Config:
    """Returns the settings of a run's only policy, or of the policy or the table with that name."""
    if len(source.policies) == 1:
        return source.policy().config
    if policy in source.policies:
        return source.policies[policy].config
    return source.config.of_policy(source.config.policies.get(policy or "", PolicySettings()), 0)


def _shape(theirs: Config, algorithm: str, given: Table) -> dict[str, Any]:
    """Returns the settings that shape a source's weights, of those that `algorithm` has and `given` lacks."""
    if algorithm in BUILT_IN and built_in(algorithm).family != _family(theirs):
        return {}  # the weights will be refused for that
    table = theirs.table()
    keys = [("network", key) for key in table["network"] if key not in ("log_std", "image_scale")]
    if "encoder" in given.get("network", {}):  # which may be another one
        keys.remove(("network", "options"))
    if algorithm in BUILT_IN or without_folder(algorithm) == without_folder(theirs.algo.name):
        keys += [("algo", key) for key in sorted(_shaping_keys(theirs)) if key in table["algo"]]
    return {f"{part}.{key}": table[part][key] for part, key in keys if key not in given.get(part, {})}


def _shaping_keys(config: Config) -> set[str]:
    """Returns the settings of `[algo]` that decide the shape or the meaning of the weights."""
    return {"reward_scale", *algorithm_of(config).network_settings} if config.replay else set()


def with_inherited_scales(store: Store, record: Record) -> Record:
    """Returns the record with the fixed scales of the runs that it starts from.

    Weights that were trained under those scales mean nothing under others.
    """
    config = record.config
    for _, _, theirs, _ in _sources(store, record):
        is_own = any(image.scale or image.centered for image in theirs.net_spec.images)
        network = {"image_scale": theirs.config.network.image_scale} if is_own else {}
        fixed = theirs.config.algo.model_dump(include={"reward_scale", "value_range"}, exclude_none=True)
        algo = {key: value for key, value in fixed.items() if getattr(config.algo, key, 0) is None}
        own = {
            "network": config.network.model_copy(update=network),
            "algo": config.algo.model_copy(update=algo),
        }
        config = config.model_copy(update=own)
    if changes := differences(record.config.table(), config.table()):
        log.info("Kept for the starting weights:%s", indented(f"{k}: {text}" for k, text in changes.items()))
    return replace(record, config=config)


def starting_weights(store: Store, record: Record) -> tuple[Bundle, dict[str, bytes]]:
    """Returns a copy of the starting weights, so that the new run does not depend on others' retention."""
    versions: dict[tuple[str, int | str, str | None], tuple[int, Tensors]] = {}
    taken: Tensors = {}
    number = 0
    for entry, start, theirs, objects in _sources(store, record):
        if (key := (start.run, start.version, start.store)) not in versions:
            versions[key] = load_version(objects, start.version)
            log.info("Starting from version %d of %r.", versions[key][0], start.run)
        number, tensors = versions[key]
        _require_fit(start.run, theirs, entry)
        taken |= {entry.prefix + name: array for name, array in weights_of(tensors, theirs).items()}
    parts = {"weights": dump_tensors(taken)}
    return Bundle.of("start", number, 0, parts), parts


def _sources(
    store: Store, record: Record
) -> Iterator[tuple[PolicyEntry, PolicyStart, PolicyEntry, RunStore]]:
    """Yields each policy that starts from another run, with its `start`, its source and their store."""
    common = record.config.start
    opened = functools.cache(lambda run, url: open_run(open_store(url) if url else store, run))
    for entry in record.policies.values():
        start = entry.start or (
            common.run and PolicyStart(**common.model_dump(include={"run", "version", "store"}))
        )
        if not start:
            continue
        objects, source = opened(start.run, start.store)
        try:
            theirs = source.policy(start.policy or (entry.name if len(source.policies) > 1 else None) or None)
        except BadInput as error:
            fault = str(error).replace("This run", f"The run {start.run!r}", 1)
            raise BadInput(f"{fault} Choose with policies.NAME.start.policy.") from None
        yield entry, start, theirs, objects


def _require_fit(run: str, source: PolicyEntry, entry: PolicyEntry) -> None:
    """Raises BadInput unless the weights of the policy `source` fit the policy `entry`."""
    free = {"log_std"} if entry.net_spec.images else {"log_std", "image_scale"}
    keys = _shaping_keys(entry.config)
    theirs, ours = (
        {
            "network": own.network.model_dump(exclude=free),
            "algo": own.algo.model_dump(mode="json", include=keys),
        }
        for own in (source.config, entry.config)
    )
    if (family := _family(entry.config)) != _family(source.config):
        same_family = names_where(lambda other: other.family == family)
        raise BadInput(
            f"The weights of {run!r} are {source.config.algo.name}'s, and {entry.config.algo.name} has "
            f"another kind of network. It can start from those of {same_family or 'its own kind'}. "
            "A run with a replay can learn from another's steps instead, with start.archive."
        )
    settings = [f"{key}: {text}" for key, text in differences(theirs, ours).items()]
    masked_alike = replace(source.spec, mask_in=entry.spec.mask_in, mask_name=entry.spec.mask_name)
    if changed := masked_alike.differences(entry.spec) + settings:  # masks are no part of the weights
        whom = f"the policy {entry.name!r}" if entry.name else "this run"
        raise BadInput(f"The weights of {run!r} do not fit {whom} (there -> here):{indented(changed)}")


def _family(config: Config) -> str:
    """Returns a name that algorithms share if they have one kind of network. A user's has its own."""
    return without_folder(config.algo.name) if config.plugin else algorithm_of(config).family
