"""Whether a run's replay fits in memory, found out before the run is recorded."""

import logging

from mqrl.config.algo import ReplaySettings
from mqrl.errors import BadInput
from mqrl.fleet.place import Place
from mqrl.run.record import Record
from mqrl.training.host import require_room
from mqrl.training.replay.buffer import estimated_bytes
from mqrl.wire.multiagent import JOINT, MultiAgentSchema, TableSchema
from mqrl.wire.schema import size_of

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
    rows = record.schema.parts.get(JOINT) if isinstance(record.schema, MultiAgentSchema) else record.schema
    if isinstance(rows, TableSchema):
        return size_of(rows.columns) * record.config.replay.replay_steps
    return sum(
        estimated_bytes(entry.net_spec, settings)
        for entry in record.policies.values()
        if isinstance(settings := entry.config.algo, ReplaySettings)
    )
