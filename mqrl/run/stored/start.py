"""The weights that a new run takes from others."""

import functools
import logging
from typing import Any

from mqrl.acting.roster import PolicyEntry
from mqrl.config.agents import PolicyStart
from mqrl.config.settings import Config
from mqrl.config.tables import differences
from mqrl.errors import BadInput, indented
from mqrl.league.cast import weights_of
from mqrl.run.record import Record, open_run
from mqrl.run.stored.versions import load_version
from mqrl.store import Store, open_store
from mqrl.store.layout import Bundle
from mqrl.wire.tensors import Tensors, dump_tensors

log = logging.getLogger(__name__)

_FAMILIES = {"rainbow": "dqn", "td3": "ddpg"}


def starting_weights(store: Store, record: Record) -> tuple[Bundle, dict[str, bytes]]:
    """A copy, so that the new run does not depend on the others' retention."""

    @functools.cache
    def read(run: str, version: int | str, url: str | None) -> tuple[Record, int, Tensors]:
        objects, source = open_run(open_store(url) if url else store, run)
        number, tensors = load_version(objects, version)
        log.info("Starting from version %d of %r.", number, run)
        return source, number, tensors

    common, number = record.config.start, 0
    taken: Tensors = {}
    for entry in record.policies.values():
        start = entry.start or (common.run and PolicyStart(**common.model_dump(exclude={"archive"})))
        if not start:
            continue
        source, number, tensors = read(start.run, start.version, start.store)
        try:
            theirs = source.policy(start.policy or (entry.name if len(source.policies) > 1 else None) or None)
        except BadInput as error:
            fault = str(error).replace("This run", f"The run {start.run!r}", 1)
            raise BadInput(f"{fault} Choose with policies.NAME.start.policy.") from None
        _require_fit(start.run, theirs, entry)
        taken |= {entry.prefix + name: array for name, array in weights_of(tensors, theirs).items()}
    parts = {"weights": dump_tensors(taken)}
    return Bundle.of("start", number, 0, parts), parts


def _require_fit(run: str, source: PolicyEntry, entry: PolicyEntry) -> None:
    theirs, ours = (
        {"network": {**e.config.network.model_dump(), "log_std": 0}, "algo": _head(e.config)}
        for e in (source, entry)
    )
    if _head(source.config)["family"] != _head(entry.config)["family"]:
        raise BadInput(
            f"The weights of {run!r} are {source.config.algo.name}'s, and {entry.config.algo.name} has "
            "another kind of network. Weights carry over among ppo, impala, a3c and your own algorithms, "
            "between dqn and rainbow, and between ddpg and td3. A run with a replay can learn from another's "
            "steps instead, with start.archive."
        )
    settings = [f"{key}: {text}" for key, text in differences(theirs, ours).items()]
    if changed := source.spec.differences(entry.spec) + settings:
        whom = f"the policy {entry.name!r}" if entry.name else "this run"
        raise BadInput(f"The weights of {run!r} do not fit {whom} (there -> here):{indented(changed)}")


def _head(config: Config) -> dict[str, Any]:
    """What an algorithm's settings say about the shape and meaning of its weights."""
    name, table = config.algo.name, config.algo.model_dump(mode="json")
    family = _FAMILIES.get(name, name) if config.replay or config.sends == "returns" else "on-policy"
    keys = ("dueling", "noisy", "atoms", "value_range", "critics", "action_bounds", "reward_scale")
    return {"family": family, **{key: table.get(key) for key in keys if config.replay}}
