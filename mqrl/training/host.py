"""The host's resources: the memory, the cores and the GPU that a process may use, and how malloc is tuned."""

import contextlib
import ctypes
import io
import math
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil

from mqrl.errors import BadInput

_CGROUP = Path("/sys/fs/cgroup")
_DEVICES = Path("/dev")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Tells glibc to keep the large blocks that a learner frees.

    It would hand them back to the kernel, and faulting them in again takes a fifth of an update.
    """
    with contextlib.suppress(OSError, AttributeError):  # another libc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def return_large_blocks() -> None:
    """Tells glibc to map large blocks apart, in a process that runs a network between environment steps.

    glibc cannot reuse the holes that torch's aligned blocks leave between small, longer-lived ones, so a Pong
    collector's heap would grow by megabytes a segment. Blocks of their own leave no holes.
    """
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def memory_bytes() -> int:
    """Returns the machine's memory, or the limit of its container or Slurm job if that is lower."""
    limits = [job_memory_bytes() or math.inf, psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            limits.append(int((_CGROUP / name).read_text()))
    return int(min(limits))


def job_memory_bytes() -> int:
    """Returns the memory that Slurm has granted this job on this node, or 0 if there is no such limit."""
    per_node, per_cpu = _granted("MEM_PER_NODE"), _granted("MEM_PER_CPU")
    return (per_node or per_cpu * _granted("CPUS_ON_NODE")) << 20


def _granted(name: str) -> int:
    """Reads one of Slurm's variables. A job sees the whole node, and not the control group that limits it."""
    return int(os.environ.get(f"SLURM_{name}") or 0)


def require_room(needed: int, steps: int) -> None:
    """Refuses a replay of so many `steps` if the bytes that it needs exceed the memory."""
    if needed > (room := memory_bytes()):
        raise BadInput(
            f"A replay of {steps:,} steps would take about {needed / 1e9:,.1f} GB, and this learner may use "
            f"{room / 1e9:,.1f} GB. "
            f"Set algo.replay_steps below {int(0.8 * steps * room / needed):,}."
        )


def host_has_gpu() -> bool:
    """Returns whether there is a GPU that is not hidden. A container may show only its device file."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(shutil.which("nvidia-smi") or any(_DEVICES.glob("nvidia[0-9]*")))


def usable_cores() -> int:
    """Returns the cores that this process may use. A container's quota is often far below those that show."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, _granted("CPUS_ON_NODE") or cores)
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in files).split())
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def free_memory(cgroup: Path = _CGROUP) -> int:
    """Returns the free bytes, within the limit of a container or a Slurm job, which is often far lower."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no such controller, or "max"
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free = min(free, int((cgroup / "memory.max").read_text()) - int(used["anon"]))
    if job := job_memory_bytes():
        free = min(free, job - usage(os.getpid(), memory=True).memory)
    return free


class Usage(NamedTuple):
    """What a process and its descendants have used."""

    cpu_s: float
    queued_s: float  # waiting for a core
    memory: int  # in bytes, if that was asked for


def usage(pid: int, *, memory: bool = False) -> Usage:
    """Sums over a process and its descendants. Memory that several share is divided between them."""
    cpu_s, queued_s, total, processes = 0.0, 0.0, 0, []
    with contextlib.suppress(psutil.Error):
        processes = [parent := psutil.Process(pid), *parent.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            cpu_s += sum(process.cpu_times()[:4])
            if memory:
                found = process.memory_full_info() if psutil.LINUX else process.memory_info()
                total += getattr(found, "pss", found.rss)
            queued_s += seconds_queued(process.pid)
    return Usage(cpu_s, queued_s, total)


def seconds_queued(pid: int) -> float:
    """Returns how long a process's first thread has waited for a core, or 0 where that is not counted."""
    # The probe asks twice a step, and a Path with a buffer would take most of the time.
    with contextlib.suppress(OSError, ValueError, IndexError), io.FileIO(f"/proc/{pid}/schedstat") as file:
        return int(file.read(128).split()[1]) / 1e9
    return 0.0
