"""Which device a learner trains on, and what it says when that cannot be had or is full."""

import contextlib
import re
from collections.abc import Iterator

import torch

from mqrl.config.settings import Config
from mqrl.errors import BadInput

# Only torch's own allocator raises OutOfMemoryError. The driver and the libraries have their own words.
_FULL = re.compile(r"CUDA (driver )?error: out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")


def choose_device(setting: str) -> torch.device:
    if setting != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        raise BadInput(f"learner.device is cuda, but {why_no_gpu()}, or set learner.device=auto.")
    return torch.device("cpu")


def why_no_gpu() -> str:
    if torch.version.cuda:
        return f"torch {torch.__version__} sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return f"torch {torch.__version__} was built without CUDA. Install a CUDA build"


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
    if config.algo.name in ("a3c", "ars"):
        return "Set learner.device=cpu"
    fix = f"Lower algo.batch_steps from {config.batch_size:,}"
    return f"{fix}, raise algo.minibatches" if hasattr(config.algo, "minibatches") else fix
