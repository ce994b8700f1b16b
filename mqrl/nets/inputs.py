"""Raw observations as a network's input: normalised vectors, one-hot symbols and scaled images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mqrl.acting.plan import NORMALIZED_LIMIT, Image, Plan, one_hot_offsets


class Inputs(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.image_dtype = torch.float32
        self.register_buffer("mean", torch.zeros(plan.vector_size))
        self.register_buffer("scale", torch.ones(plan.vector_size))
        leaves = plan.spec.observation.leaves
        self.widths = {n: leaves[n].size for n in plan.vectors}  # of each leaf in the flat input, in order
        for n in plan.symbols:
            if leaves[n].kind == "multi_binary":
                self.widths[n] = leaves[n].size
            else:
                self.widths[n] = int(leaves[n].counts.sum())
                self.register_buffer(
                    f"offsets_{n}", torch.tensor(one_hot_offsets(leaves[n])), persistent=False
                )

    def forward(self, obs: Sequence[Tensor]) -> tuple[Tensor | None, list[Tensor]]:
        """Leaves [N, ...] -> everything but images as one [N, width], and each image as [N, C, H, W]."""
        plan, leaves = self.plan, self.plan.spec.observation.leaves
        parts = [obs[n].reshape(-1, leaves[n].size).float() for n in plan.vectors]
        if parts and plan.settings.normalize_obs:
            parts = [((join(parts) - self.mean) * self.scale).clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)]
        for n in plan.symbols:
            values = obs[n].reshape(-1, leaves[n].size)
            if leaves[n].kind != "multi_binary":
                columns = (values.long() + self.get_buffer(f"offsets_{n}")).clamp(0, self.widths[n] - 1)
                values = self.mean.new_zeros(values.shape[0], self.widths[n]).scatter(1, columns, 1.0)
            parts.append(values.float())
        images = [_picture(obs[image.index], image, self.image_dtype) for image in plan.images]
        return join(parts) if parts else None, images


def join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _picture(pixels: Tensor, image: Image, dtype: torch.dtype) -> Tensor:
    if image.channels_last:
        pixels = pixels.movedim(pixels.ndim - 1, pixels.ndim - 3)  # tracing mistranslates negative ones
    # Convolutions are nearly twice as fast with the channels innermost; reorder while it is still bytes.
    pixels = pixels.reshape(-1, *image.shape)
    if dtype == torch.bfloat16 and pixels.is_cpu and pixels.is_contiguous() and image.shape[0] <= 4:
        pixels = torch.stack(pixels.unbind(1), -1).movedim(-1, 1)  # for few planes, twice as fast as a copy
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    return pixels.to(dtype, copy=True).mul_(image.scale)
