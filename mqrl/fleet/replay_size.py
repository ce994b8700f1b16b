"""Whether a run's replay fits in memory, found out before the run is recorded."""

import logging

from mqrl.algos.allocator import require_room
from mqrl.algos.replay.ring import estimated_bytes
from mqrl.config.replay import ReplaySettings
from mqrl.errors import BadInput
from mqrl.fleet.place import Place
from mqrl.run.record import Record
from mqrl.wire.form import size_of
from mqrl.wire.match import JOINT, MatchFormat
from mqrl.wire.rows import RowsFormat

log = logging.getLogger(__name__)


def check_replay_size(place: Place, record: Record) -> None:
    """Only a warning where the learner may be on another host, or be several ranks."""
    assert record.config.replay
    try:
        require_room(replay_bytes(record), record.config.replay.replay_steps)
    except BadInput as error:
        if place.store.path and not place.redis:
            raise
        log.warning("A learner on this host would refuse the run. %s", error)


def replay_bytes(record: Record) -> int:
    """Of all its policies, when full."""
    assert record.config.replay
    rows = record.form.parts.get(JOINT) if isinstance(record.form, MatchFormat) else record.form
    if isinstance(rows, RowsFormat):
        return size_of(rows.columns) * record.config.replay.replay_steps
    return sum(
        estimated_bytes(entry.plan, settings)
        for entry in record.policies.values()
        if isinstance(settings := entry.config.algo, ReplaySettings)
    )
