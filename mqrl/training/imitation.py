"""What on-policy and off-policy trainers share when they clone a demonstrator."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from mqrl.acting.reward_statistics import reward_grids
from mqrl.nets.encoders import Encoder
from mqrl.training.scales import InputScaler
from mqrl.wire.tensors import Tensors

MINIBATCH = 256
EPOCHS, LEAST_STEPS, MOST_STEPS = 150, 200, 4000  # of the whole cloning
FIRST_RATE, LAST_RATE = 3e-3, 3e-4
IMAGE_RATE_RATIO = 0.2  # at the rate of an MLP, a CNN's units die
MAX_GRAD_NORM = 10.0
PIECE_STEPS = 32
STEADY_SAMPLES = 20_000  # that the demonstrations count as in the inputs' statistics, at least


def gradient_steps(demonstrated: int, rounds: int) -> int:
    """Returns the gradient steps of each of so many rounds, for so many demonstrated steps."""
    return math.ceil(min(max(EPOCHS * demonstrated / MINIBATCH, LEAST_STEPS), MOST_STEPS) / rounds)


def rate(round_: int, rounds: int, *, images: bool) -> float:
    """Returns the learning rate of a round."""
    return float(np.geomspace(FIRST_RATE, LAST_RATE, rounds)[round_]) * (IMAGE_RATE_RATIO if images else 1)


def reward_pieces(segments: Sequence[Tensors], limit: float | None) -> tuple[list[np.ndarray], int, int]:
    """Returns what `reward_grids` does, in short pieces. A size that comes in few counts as wild."""
    grids, steps, ends = reward_grids(segments, limit)
    grid = np.concatenate(grids)
    return np.array_split(grid, math.ceil(len(grid) / PIECE_STEPS)), steps, ends


@torch.no_grad()
def steady_inputs(scaler: InputScaler, network: nn.Module) -> None:
    """Keeps the first steps of the clone's own from changing what it does, by way of its inputs' statistics.

    Those must move slowly. And a feature that never varied has untrained weights, which are set to 0.
    """
    statistics = scaler.arrays()
    if not (count := statistics["normalizer.count"]):
        return
    count[...] = max(count, STEADY_SAMPLES)
    constant = np.flatnonzero(statistics["normalizer.variance"] == 0).tolist()
    for encoder in (module for module in network.modules() if isinstance(module, Encoder)):
        if isinstance(
            first := next((encoder.widen if encoder.cnns else encoder.mlp).children(), None), nn.Linear
        ):
            first.weight[:, constant] = 0
