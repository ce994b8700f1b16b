"""A run's archive: every segment that it consumed, in order, exactly once."""

import os
from collections.abc import Iterator

from mqrl.errors import BadInput, Corrupt, indented
from mqrl.run.catalog import chosen_run, chosen_store
from mqrl.run.record import Record, open_run
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.increments import newest_first
from mqrl.store import Missing, Store, open_store
from mqrl.store.layout import RunStore
from mqrl.wire.segment import decode
from mqrl.wire.tensors import Tensors, load_tensors


def read_archive(run: str | None = None, store: str | os.PathLike[str] | None = None) -> Iterator[Tensors]:
    """Yields each archived segment as a dict of NumPy arrays, oldest first. It needs no Redis or torch.

    `run` and `store` default to MQRL_RUN and MQRL_STORE, and then to the only run in `./runs`.
    """
    return segments(open_run(chosen_store(store), chosen_run(run or None))[0])


def segments(objects: RunStore) -> Iterator[Tensors]:
    state = newest_state(objects)
    if not (state and state["archive"]["newest"]):
        raise BadInput(f"The run {objects.run!r} has no archive. Train it with --set archive.enabled=true.")

    def each() -> Iterator[Tensors]:
        try:
            for bundle, _ in reversed(list(newest_first(objects, state["archive"]))):
                messages = load_tensors(objects.read(bundle, "tensors"))
                for n in range(len(messages)):
                    yield decode(messages[str(n)].tobytes()).arrays
        except (Missing, Corrupt) as error:
            raise Corrupt(f"The archive of {objects.run!r} is damaged: {error}") from None

    return each()


def starting_archive(store: Store, record: Record) -> Iterator[Tensors]:
    """The segments that `start.archive` names. Refuses at once those that this run could not learn from."""
    start = record.config.start
    objects, source = open_run(open_store(start.store) if start.store else store, start.archive)
    changed = source.spec.differences(record.spec)
    if not changed and any(
        leaf.kind == "box" and not leaf.bounded.all() for leaf in record.spec.action.leaves
    ):
        # Actions are stored relative to their bounds, and an on-policy run's have none.
        differ = source.net_spec.bounds != record.net_spec.bounds
        changed = (
            [f"algo.action_bounds: {source.net_spec.bounds} -> {record.net_spec.bounds}"] if differ else []
        )
    theirs, ours = (own.algorithm.describe_segments(own.policies) for own in (source, record))
    if not changed and theirs != ours:
        changed = [f"segments: {theirs} -> {ours}"]
    rows, room = 3 * source.config.segment_size, getattr(record.config.algo, "replay_steps", 0)
    if changed:
        raise BadInput(
            f"The archive of {start.archive!r} does not fit this run (there -> here):{indented(changed)}"
        )
    if rows > room:
        raise BadInput(
            f"algo.replay_steps must be {rows:,} or more, to hold three of the archive's segments."
        )
    return segments(objects)
