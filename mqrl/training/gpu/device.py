"""Chooses a learner's device, explains its failures, and sets up bfloat16, torch.compile and CUDA graphs.

Weights, heads and losses always stay float32.
"""

import contextlib
import copy
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.nets.encoders import Encoder, UserEncoder
from mqrl.nets.network import ActingNetwork
from mqrl.training.gpu.runner import CudaGraphs, Runner, first_line
from mqrl.training.host import host_has_gpu
from mqrl.training.numpy_layers import use_numpy

log = logging.getLogger(__name__)

Network = TypeVar("Network", bound=ActingNetwork)


# Only torch's own allocator raises OutOfMemoryError. The driver and the libraries have their own words.
_FULL = re.compile(r"CUDA (driver )?error: out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")


def choose_device(setting: str) -> torch.device:
    """Returns the device that `learner.device` means on this host."""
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


def why_no_gpu() -> str:
    """Returns why torch cannot use the GPU and how to fix that, without the last full stop."""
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
    """Returns whether the GPU predates every kernel in this build. Torch offers it anyway, and then fails."""
    built = [int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", arch))]
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor < min(built, default=0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_FULL.search(str(error)))


@contextlib.contextmanager
def explaining_memory(config: Config) -> Iterator[None]:
    """Turns a full GPU's error into `BadInput`, with the setting to lower.

    That is not restarted, since a new learner would repeat the same update from the log.
    """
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
    """Returns the advice that makes a gradient step smaller, by which settings the algorithm has."""
    if config.replay:
        return f"Lower algo.minibatch_size from {config.replay.minibatch_size:,}"
    settings = dict(config.algo)
    if "gradients" in settings or config.shares:  # collectors do the work on a batch, so its size is no help
        return "Set learner.device=cpu"
    fix = f"Lower algo.batch_steps from {config.batch_size:,}"
    return f"{fix}, raise algo.minibatches" if "minibatches" in settings else fix


def tune(network: ActingNetwork, config: Config, device: torch.device, *, custom: bool) -> None:
    """Runs a network's layers in bfloat16, compiled, or in NumPy, where the settings ask for it or it pays.

    It wraps `forward`, not the module, so that weights keep their names. Copy it only with `frozen_copy`.
    """
    encoders = [module for module in network.modules() if isinstance(module, Encoder | UserEncoder)]
    cnns = [cnn for encoder in encoders if isinstance(encoder, Encoder) for cnn in encoder.cnns]
    large = any(image.encoder in ("nature", "resnet") for image in network.inputs.net_spec.images)
    lowered: list[nn.Module] = []
    if config.learner.precision == "bfloat16":
        lowered += encoders
    elif config.learner.precision == "auto" and large and has_bfloat16(device):
        lowered += [] if config.staleness.lockstep else cnns  # its numbers must not depend on the host
    for module in lowered:
        module.forward = _in_bfloat16(module.forward, device)
    if lowered and cnns:
        network.inputs.image_dtype = torch.bfloat16
    # A small network's time goes on launching kernels, which a graph saves without a minute of compiling.
    if config.learner.compile or (large and _is_on(config, device)):
        for encoder in encoders:
            encoder.forward = _compiled(encoder.forward)  # type: ignore[method-assign]
    elif device.type == "cpu" and config.learner.precision != "bfloat16" and not custom:
        use_numpy(network)


def frozen_copy(network: Network, config: Config, device: torch.device, *, custom: bool) -> Network:
    """Returns a tuned copy with no gradients. A plain `deepcopy` would run the original's wrapped layers."""
    twin = copy.deepcopy(network).requires_grad_(False)
    for module in twin.modules():
        for name in ("forward", "heads"):
            if getattr(vars(module).get(name), "__module__", "").startswith("mqrl.training."):
                delattr(module, name)
    tune(twin, config, device, custom=custom)
    return twin


def make_runner(config: Config, device: torch.device, *, custom: bool) -> Runner:
    """Returns a runner with CUDA graphs where they pay.

    `custom` code gets none: it may do more in Python than launch kernels, and a graph would leave that out.
    """
    graphs = None if custom else graphs_for(config, device)
    return Runner(device, graphs, cudnn_benchmark=not config.staleness.lockstep)


def graphs_for(config: Config, device: torch.device) -> CudaGraphs | None:
    return CudaGraphs() if device.type == "cuda" and _is_on(config, device) else None


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether the hardware computes in bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _is_on(config: Config, device: torch.device) -> bool:
    """Returns whether to use graphs and the compiler. By default that is on a GPU, unless in lockstep."""
    if config.learner.compile is None:
        return device.type == "cuda" and not config.staleness.lockstep
    return config.learner.compile


def _in_bfloat16(forward: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    def lowered(*inputs: Any) -> Tensor:
        # A CUDA graph would go on reading a cached cast of the weights.
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            return forward(*inputs).float()

    return lowered


def _compiled(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns `forward`, compiled on first use. If that fails, as with no C compiler, it runs plainly."""
    current: Callable[..., Tensor] | None = None

    def compiled(*inputs: Any) -> Tensor:
        nonlocal current
        if current is forward:
            return forward(*inputs)
        try:
            current = current or _compile(forward)
            return current(*inputs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            features = forward(*inputs)  # first, so that a fault of the encoder's own is raised as that
            log.warning("Training without torch.compile, as it failed: %s", first_line(error))
            current = forward
            return features

    return compiled


def _compile(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from torch._functorch import config

    # Left until it is needed, the backward pass could fail to compile halfway through an update.
    config.force_non_lazy_backward_lowering = True
    return torch.compile(forward)
