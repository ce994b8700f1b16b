"""Runs a learner's encoders in bfloat16, where that is faster. Weights, heads and losses stay float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mqrl.config.settings import Config
from mqrl.nets.encoders import Encoder, UserEncoder
from mqrl.nets.network import ActingNetwork


def tune(network: ActingNetwork, config: Config, device: torch.device) -> None:
    """Call it after any `deepcopy`. It wraps `forward`, not the module, so that weights keep their names."""
    encoders = [module for module in network.modules() if isinstance(module, Encoder | UserEncoder)]
    cnns = [cnn for encoder in encoders if isinstance(encoder, Encoder) for cnn in encoder.cnns]
    lowered: list[nn.Module] = []
    if config.learner.precision == "bfloat16":
        lowered += encoders
    elif config.learner.precision == "auto" and _gains_from_bfloat16(network, config, device):
        lowered += cnns
    for module in lowered:
        module.forward = _in_bfloat16(module.forward, device)
    if lowered and cnns:
        network.inputs.image_dtype = torch.bfloat16


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _gains_from_bfloat16(network: ActingNetwork, config: Config, device: torch.device) -> bool:
    if config.staleness.lockstep:  # its numbers must not depend on the host
        return False
    large = any(image.encoder in ("nature", "resnet") for image in network.inputs.plan.images)
    return large and has_bfloat16(device)


def _in_bfloat16(forward: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    def lowered(*inputs: Any) -> Tensor:
        # A CUDA graph would go on reading a cached cast of the weights.
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            return forward(*inputs).float()

    return lowered
