"""Reads what torchrun tells the processes that it starts, and stops it when a restart would not help."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from mqrl.errors import BadInput

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class RankInfo:
    """This process's position among the ranks."""

    rank: int
    size: int
    first_on_host: bool
    one_host: bool


def rank_info() -> RankInfo | None:
    """Returns this process's position, or None if it is not a rank."""
    env = os.environ
    if not all(env.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    rank, size = env["RANK"].strip(), env["WORLD_SIZE"].strip()
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise BadInput(f"RANK={rank[:20]} and WORLD_SIZE={size[:20]} name no rank. Let torchrun set them.")
    return RankInfo(
        int(rank), int(size), env.get("LOCAL_RANK", "0") == "0", env.get("LOCAL_WORLD_SIZE") == size
    )


def refuse_ranks() -> None:
    """Raises if torchrun has started this command as one of several ranks."""
    if (own := rank_info()) and own.size > 1 and _launcher():
        raise BadInput(
            "Under torchrun, each rank would train a run of its own. Record the run with `mqrl init`, "
            "and give torchrun `-m mqrl learner`."
        )


def stop_launcher() -> None:
    """Stops torchrun, which would otherwise restart its ranks whatever the failure was."""
    env = os.environ
    restarts_are_left = env.get("TORCHELASTIC_RESTART_COUNT") != env.get("TORCHELASTIC_MAX_RESTARTS")
    if restarts_are_left and (launcher := _launcher()):
        with contextlib.suppress(psutil.Error):
            launcher.terminate()


def leave(status: int) -> NoReturn:
    """Exits at once, since an abort in a process group's teardown would restart a run that has finished."""
    if status == BadInput.exit_status and _launcher():
        if os.environ.get("LOCAL_RANK") == "0":
            stop_launcher()
        else:
            status = 0  # the host's first rank fails for all, and must not be ended before it has said why
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _launcher() -> psutil.Process | None:
    """Returns the torchrun that started this very process, if any. Its variables may be merely inherited."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if _LAUNCHERS & {Path(word).name for word in parent.cmdline()[:4]}:
            return parent
    return None
