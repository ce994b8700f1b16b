"""Turns raw observations into a network's input: normalised vectors, one-hot values and scaled images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mqrl.acting.network_spec import NORMALIZED_LIMIT, Image, NetworkSpec, one_hot_offsets


class Inputs(nn.Module):
    """The first stage of a network. It has no parameters; the trainer keeps its buffers up to date."""

    mean: Tensor
    scale: Tensor

    def __init__(self, net_spec: NetworkSpec) -> None:
        super().__init__()
        self.net_spec = net_spec
        self.image_dtype = torch.float32
        self.register_buffer("mean", torch.zeros(net_spec.vector_size))
        self.register_buffer("scale", torch.ones(net_spec.vector_size))
        for image in net_spec.images:
            if image.scale is None:  # its offset, and its scale
                shape = image.shape if image.centered else image.scale_shape
                blank = torch.stack([torch.zeros(shape), torch.ones(shape)])
                self.register_buffer(f"range_{image.index}", blank)
        leaves = net_spec.env.observation.leaves
        self.widths = {n: leaves[n].size for n in net_spec.vectors}  # of each leaf of the flat input
        for n in net_spec.categoricals:
            if leaves[n].kind == "multi_binary":
                self.widths[n] = leaves[n].size
            else:
                self.widths[n] = int(leaves[n].counts.sum())
                self.register_buffer(
                    f"offsets_{n}", torch.tensor(one_hot_offsets(leaves[n])), persistent=False
                )

    def forward(self, obs: Sequence[Tensor]) -> tuple[Tensor | None, list[Tensor]]:
        """Returns all leaves but the images as one tensor [N, width], and each image as [N, C, H, W]."""
        net_spec, leaves = self.net_spec, self.net_spec.env.observation.leaves
        parts = [obs[n].reshape(-1, leaves[n].size).float() for n in net_spec.vectors]
        if parts and net_spec.settings.normalize_obs:
            parts = [((join(parts) - self.mean) * self.scale).clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)]
        for n in net_spec.categoricals:
            values = obs[n].reshape(-1, leaves[n].size)
            if leaves[n].kind != "multi_binary":
                columns = (values.long() + self.get_buffer(f"offsets_{n}")).clamp(0, self.widths[n] - 1)
                values = self.mean.new_zeros(values.shape[0], self.widths[n]).scatter(1, columns, 1.0)
            parts.append(values.float())
        return join(parts) if parts else None, [
            self._scaled(obs[image.index], image) for image in net_spec.images
        ]

    def _scaled(self, pixels: Tensor, image: Image) -> Tensor:
        """Brings an image into [-1, 1], by its declared bounds or by the range that it has shown."""
        dtype, pixels = self.image_dtype, _as_planes(pixels, image, trains=self.training)
        if image.scale is not None:
            return pixels.to(dtype, copy=True).mul_(image.scale)
        # bfloat16 holds every byte, but would round a wider number before its offset is taken off.
        exact = dtype if pixels.element_size() == 1 else torch.float32
        both = self.get_buffer(f"range_{image.index}").to(exact)
        if self.training:  # a factor for each of a few innermost channels is several times as slow
            both = both.expand(2, *image.shape).contiguous(memory_format=torch.channels_last)
        return pixels.to(exact, copy=True).sub_(both[:1]).mul_(both[1:]).clamp_(-1, 1).to(dtype)


def join(parts: list[Tensor]) -> Tensor:
    """Concatenates features, with no copy if there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _as_planes(pixels: Tensor, image: Image, *, trains: bool) -> Tensor:
    """Returns an image as [N, C, H, W], with the channels innermost in memory."""
    if image.channels_last:
        pixels = pixels.movedim(pixels.ndim - 1, pixels.ndim - 3)  # tracing mistranslates negative ones
    # Convolutions are nearly twice as fast with the channels innermost; reorder while it is still bytes.
    pixels = pixels.reshape(-1, *image.shape)
    if trains and pixels.is_cpu and pixels.is_contiguous() and 1 < image.shape[0] <= 4:
        pixels = torch.stack(pixels.unbind(1), -1).movedim(-1, 1)  # for few planes, twice as fast as a copy
    return pixels.contiguous(memory_format=torch.channels_last)
