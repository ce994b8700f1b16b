"""Checks the source in `start.demos` before a run is recorded."""

from mqrl.errors import BadInput
from mqrl.fleet.supervisor import Supervisor
from mqrl.run.record import Record
from mqrl.run.stored.demos import check_data_set
from mqrl.training.host import memory_bytes


def check_demonstrations(record: Record, supervisor: Supervisor, *, learns_here: bool) -> str:
    """Tries the controller, or reads the whole data set. Returns what it found, or raises."""
    config = record.config
    if config.start.controller:
        if not supervisor.in_process:  # where a debugger is to stop in its first real step
            supervisor.ask("controller", {"config": config.table()}, "")
        return f"the controller is to play {config.start.demo_episodes:,} episodes"
    totals = check_data_set(record, lambda: supervisor.pause(0))
    needed, room = record.algorithm.demonstration_bytes(record.policies, totals.rows), memory_bytes()
    if learns_here and needed > room:
        raise BadInput(
            f"{config.algo.name} keeps all the demonstrations in memory. These {totals.steps:,} steps would "
            f"take about {needed / 1e9:,.1f} GB, and the learner may use {room / 1e9:,.1f} GB. Give fewer."
        )
    return f"the data set has {totals}"
