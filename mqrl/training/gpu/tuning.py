"""Decides where bfloat16, torch.compile and CUDA graphs pay. Weights, heads and losses stay float32."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mqrl.config.settings import Config
from mqrl.nets.encoders import Encoder, UserEncoder
from mqrl.nets.network import ActingNetwork
from mqrl.training.gpu.device import is_out_of_memory
from mqrl.training.gpu.runner import CudaGraphs, Runner, first_line

log = logging.getLogger(__name__)


def tune(network: ActingNetwork, config: Config, device: torch.device) -> None:
    """Call it after any `deepcopy`. It wraps `forward`, not the module, so that weights keep their names."""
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


def make_runner(config: Config, device: torch.device, *, custom: bool) -> Runner:
    """`custom` code may do more in Python than launch kernels, and a graph would leave that out."""
    graphs = None if custom else graphs_for(config, device)
    return Runner(device, graphs, cudnn_benchmark=not config.staleness.lockstep)


def graphs_for(config: Config, device: torch.device) -> CudaGraphs | None:
    if device.type != "cuda" or not _is_on(config, device):
        return None
    return CudaGraphs()


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _is_on(config: Config, device: torch.device) -> bool:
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
    """It becomes `forward` itself if compiling fails, as it does on a host with no C compiler."""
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
