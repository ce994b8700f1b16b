"""A sample from the replay, as tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mqrl.algos.gpu.runner import Runner
from mqrl.algos.replay.ring import Sample


@dataclass(frozen=True)
class Transitions:
    obs: list[Tensor]
    mask: Tensor | None
    choice: Tensor
    real: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: list[Tensor]
    next_mask: Tensor | None
    weight: Tensor

    @classmethod
    def of(cls, sample: Sample, device: torch.device) -> "Transitions":
        return cls.named(Runner(device).tensors(arrays_of(sample)))

    @classmethod
    def named(cls, tensors: dict[str, Tensor]) -> "Transitions":
        """From what `arrays_of` made, once it is on the device."""
        return cls(
            obs=[tensor for name, tensor in tensors.items() if name.startswith("obs.")],
            next_obs=[tensor for name, tensor in tensors.items() if name.startswith("next_obs.")],
            mask=tensors.get("mask"),
            next_mask=tensors.get("next_mask"),
            choice=tensors["choice"].long(),
            **{name: tensors[name] for name in ("real", "reward", "discount", "weight")},
        )


def arrays_of(sample: Sample) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for name, value in vars(sample).items():
        if isinstance(value, list):
            arrays |= {f"{name}.{n}": leaf for n, leaf in enumerate(value)}
        elif value is not None and name != "row":
            arrays[name] = value
    return arrays
