"""A rank other than 0. It does what the leader says, and needs neither Redis nor the store."""

import json
from typing import Any

import torch

from mqrl.algos.gpu.device import explaining_memory
from mqrl.errors import BadInput
from mqrl.roles.learner import threads
from mqrl.roles.ranks.division import backend, make_share
from mqrl.roles.ranks.group import PROTOCOL, Group
from mqrl.run.catalog import Head
from mqrl.run.record import Record, record_of


def follow(group: Group) -> tuple[int, str | None]:
    """Returns the exit status that it was dismissed with, and the reason if the run was refused."""
    trainer: Any = None
    while True:
        match group.receive(0):
            case ["prepare", protocol, stored] if protocol == PROTOCOL:
                trainer = None  # two replays need not fit at once
                record = record_of(Head(*json.loads(stored)))
                trainer = _prepare(group, record)
            case ["join", chosen]:
                group.reduce_on(chosen)
                trainer.join(group)
            case ["update" | "remember" | "restore" | "load_weights" as call, *arguments]:
                with explaining_memory(record.config):
                    getattr(trainer, call)(*arguments)
            case ["save"]:
                group.send(0, trainer.replay.save())
            case ["take_increment"]:
                group.send(0, trainer.replay.take_increment())
            case ["apply_increment", increment]:
                trainer.replay.apply_increment(increment)
            case ["leave", status, refusal]:
                return status, refusal
            case _:
                raise BadInput("Rank 0 runs another version of mqrl. Install the same one on every host.")


def _prepare(group: Group, record: Record) -> Any:
    torch.set_num_threads(threads(record))
    try:
        with explaining_memory(record.config):
            trainer = make_share(record, group.size)
    except BadInput as error:
        group.send(0, str(error), None)
        return None
    group.send(0, None, backend(record.config))
    return trainer
