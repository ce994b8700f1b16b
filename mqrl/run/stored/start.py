"""The weights that a new run starts from, when its settings name other runs."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import replace

from mqrl.algorithms import BUILT_IN, algorithm_of, built_in, names_where
from mqrl.algorithms.auto import choices_for, has_setting
from mqrl.algorithms.interface import Fitted
from mqrl.config.paths import without_folder
from mqrl.config.sections import PolicyStart, StartSettings
from mqrl.config.settings import Config
from mqrl.config.tables import differences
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


def inherited_defaults(store: Store, given: Given) -> dict[str, Fitted]:
    """Returns what a new run takes from the run in `start.run`, so that the weights fit.

    That is the algorithm, if it is left open, and each part of the network's shape that was a default there.
    """
    start = validate(StartSettings, given.table.get("start", {}), "start.")
    if not start.run:
        return {}
    try:
        source = open_run(open_store(start.store) if start.store else store, start.run)[1]
    except NoSuchRun:
        return {}  # it need only exist once the new run is recorded
    theirs, why = source.config.algo.name, f"the run starts from the weights of {start.run!r}"
    fitted, name = {}, given.algorithm
    if given.is_open:
        keys = given.learning_keys
        name = (
            theirs
            if theirs not in BUILT_IN or all(has_setting(theirs, key) for key in keys)
            else choices_for(keys)[0]
        )
        fitted[NAME] = Fitted(name, why)
    if theirs in BUILT_IN and name in BUILT_IN and built_in(theirs).family == built_in(name).family:
        table = source.config.table()
        shape = [
            ("network", key) for key in table["network"] if key not in ("log_std", "image_scale", "options")
        ]
        shape += [("algo", key) for key in built_in(name).network_settings if key in table["algo"]]
        written = {tuple(key) for origin in ("from_file", "typed") for key in source.origins.get(origin, ())}
        fitted |= {
            f"{part}.{key}": Fitted(table[part][key], why)
            for part, key in shape
            if (part, key) not in written
        }
    return fitted


def with_inherited_scales(store: Store, record: Record) -> Record:
    """Returns the record with the fixed scales of the runs that it starts from.

    Weights that were trained under those scales mean nothing under others.
    """
    config = record.config
    for _, _, theirs, _ in _sources(store, record):
        network = {"image_scale": "declared"} if any(image.scale for image in theirs.net_spec.images) else {}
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
        start = entry.start or (common.run and PolicyStart(**common.model_dump(exclude={"archive"})))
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
    keys = {"reward_scale", *algorithm_of(entry.config).network_settings} if entry.config.replay else set()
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
