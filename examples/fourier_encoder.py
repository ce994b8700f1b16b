"""An encoder of your own: sines and cosines of the observations, then one dense layer.

mqrl train CartPole-v1 --set network.encoder=examples/fourier_encoder.py:Fourier
"""

import math

import torch
from pydantic import Field
from torch import Tensor, nn

import mqrl


class Fourier(nn.Module):
    class Settings(mqrl.Settings):
        waves: int = Field(16, ge=1, description="Random directions to project the observations on.")
        frequency: float = Field(0.3, gt=0, description="Their typical frequency.")
        width: int = Field(64, ge=1, description="The features that come out.")

    def __init__(self, shapes: dict[str, tuple[int, ...]], settings: Settings):
        super().__init__()
        size = sum(math.prod(shape) for shape in shapes.values())
        # A buffer, so that collectors get the learner's directions with each version.
        self.register_buffer("directions", settings.frequency * torch.randn(size, settings.waves))
        self.dense = nn.Linear(size + 2 * settings.waves, settings.width)

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        x = torch.cat([part.flatten(1) for part in obs.values()], dim=1)
        phase = x @ self.directions
        return self.dense(torch.cat([x, phase.sin(), phase.cos()], dim=1)).tanh()
