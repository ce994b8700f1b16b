"""An encoder that cannot be exported. Other processes load this file by its path."""

import torch


class Branching(torch.nn.Module):
    def __init__(self, shapes, settings):
        super().__init__()

    def forward(self, inputs):
        return inputs["obs"] if inputs["obs"].sum() > -1e9 else -inputs["obs"]
