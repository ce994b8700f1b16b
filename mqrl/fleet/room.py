"""How many collectors this machine would hold, going by what those that it has are using."""

import contextlib
import math
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from mqrl.broker.steering import MAX_COLLECTORS

PERIOD_S = 2.0
SAMPLED = 4  # collectors; the rest are like them
SPARE_MEMORY = 0.75  # of what is free, the share that more collectors may take
WORTH_ONE_MORE = 0.2  # the gain in steps for which a collector is added that must often wait for a core


def room_for(
    collectors: int, load: float, learner_load: float, cores: int, bytes_each: float, free_bytes: float
) -> int:
    """Loads are in cores. A learner's work grows with the steps that it gets, so its share is kept for it."""
    whole, part = divmod(collectors * cores / max(collectors * load + learner_load, 1e-3), 1)
    by_cores = whole + (part >= 0.75 or 0 < WORTH_ONE_MORE * whole <= part)
    by_memory = collectors + SPARE_MEMORY * max(free_bytes, 0) / max(bytes_each, 1)
    return min(math.floor(min(by_cores, by_memory)), MAX_COLLECTORS)


class Gauge:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._room: int | None = None
        self._at = -math.inf
        self._busy_s: dict[int, float] = {}  # by pid, of it and its descendants
        self._loads: tuple[float, float] | None = None  # of a collector, and of the learner

    def room(self, collectors: Sequence[int], learner: int | None) -> int | None:
        """Takes the pids of those that are at work here. None until it has watched a collector."""
        if (seconds := (now := time.monotonic()) - self._at) < PERIOD_S:
            return self._room
        used = {pid: _usage(pid) for pid in (*collectors[:SAMPLED], learner) if pid}
        loads = {
            pid: max(used[pid][0] - was, 0) / seconds for pid, was in self._busy_s.items() if pid in used
        }
        self._at, self._busy_s = now, {pid: busy_s for pid, (busy_s, _) in used.items()}
        learner_load = loads.pop(learner, 1.0) if learner else 0.0
        if loads:
            load = sum(loads.values()) / len(loads)
            before = self._loads or (load, learner_load)
            self._loads = ((before[0] + load) / 2, (before[1] + learner_load) / 2)
            largest = max(used[pid][1] for pid in loads)
            self._room = room_for(len(collectors), *self._loads, self._cores, largest, free_memory())
        return self._room


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In a container, the limit is often far below the memory that shows."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no such controller, or "max"
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free = min(free, int((cgroup / "memory.max").read_text()) - int(used["anon"]))
    return free


def _usage(pid: int) -> tuple[float, int]:
    """The seconds for which a process and its simulators have wanted a core, and their memory.

    Waiting for a core counts. Otherwise, the more crowded a machine is, the lighter they would look.
    """
    busy_s, memory, family = 0.0, 0, []
    with contextlib.suppress(psutil.Error):
        family = [process := psutil.Process(pid), *process.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.Error, OSError, ValueError, IndexError):
            busy_s += sum(member.cpu_times()[:4])
            memory += member.memory_info().rss
            busy_s += int(Path(f"/proc/{member.pid}/schedstat").read_text().split()[1]) / 1e9
    return busy_s, memory
