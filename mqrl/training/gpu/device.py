"""Which device a learner trains on, and what it says when that cannot be had or is full."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from mqrl.config.algo import ActorCriticSettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput

log = logging.getLogger(__name__)

_DEVICES = Path("/dev")

# Only torch's own allocator raises OutOfMemoryError. The driver and the libraries have their own words.
_FULL = re.compile(r"CUDA (driver )?error: out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")


def choose_device(setting: str) -> torch.device:
    if setting != "cpu" and torch.cuda.is_available() and not _is_too_old():
        return torch.device("cuda")
    if setting == "cuda":
        raise BadInput(f"learner.device is cuda, but {why_no_gpu()}, or set learner.device=auto.")
    return torch.device("cpu")


def announce_device(setting: str) -> str:
    """Logs the device that a learner trains on, and why if that leaves a GPU idle. Returns cpu or cuda."""
    device = choose_device(setting)
    if device.type == "cuda":
        log.info("Training on the GPU: %s.", torch.cuda.get_device_name())
    elif setting == "auto" and host_has_gpu():
        log.warning("Training on the CPU. This host has an NVIDIA GPU, but %s.", why_no_gpu())
    else:
        log.info("Training on the CPU.")
    return device.type


def host_has_gpu() -> bool:
    """Whether there is one that the user has not hidden. A container may lack all but its device file."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(shutil.which("nvidia-smi") or any(_DEVICES.glob("nvidia[0-9]*")))


def why_no_gpu() -> str:
    """Returns the cause and its fix, without the last full stop."""
    build, cuda = f"torch {torch.__version__}", torch.version.cuda
    if not cuda:
        return f"{build} was built without CUDA. Install a CUDA build"
    if torch.cuda.is_available():
        name = torch.cuda.get_device_name()
        return f"{build} has no kernels for a GPU as old as the {name}. Install a build for CUDA 12"
    driver = 525 if cuda.startswith("12.") else 580
    return (
        f"{build} sees no GPU. Check nvidia-smi (CUDA {cuda} needs driver {driver} or later), "
        "CUDA_VISIBLE_DEVICES and LD_LIBRARY_PATH"
    )


def _is_too_old() -> bool:
    """Whether the GPU predates every kernel in this build. Torch offers it anyway, and then fails on it."""
    built = [int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", arch))]
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor < min(built, default=0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_FULL.search(str(error)))


@contextlib.contextmanager
def explaining_memory(config: Config) -> Iterator[None]:
    """As `BadInput`, which is not restarted: a new learner would repeat the same update from the log."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        raise BadInput(
            f"The GPU ran out of memory{f' when asked for {asked[1]} more' if asked else ''}. "
            f"{_smaller_step(config)}, "
            "use a smaller network, or stop what else nvidia-smi shows on it. "
            "The run resumes from its last checkpoint."
        ) from None


def _smaller_step(config: Config) -> str:
    if config.replay:
        return f"Lower algo.minibatch_size from {config.replay.minibatch_size:,}"
    if not isinstance(config.algo, ActorCriticSettings) and ":" not in config.algo.name:
        return "Set learner.device=cpu"
    fix = f"Lower algo.batch_steps from {config.batch_size:,}"
    return f"{fix}, raise algo.minibatches" if hasattr(config.algo, "minibatches") else fix
