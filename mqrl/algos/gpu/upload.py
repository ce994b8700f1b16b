"""Arrays to the device. For a GPU they are laid in one pinned block, which crosses on a stream of its own."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mqrl.nets.network import as_tensor, computable

ALIGNMENT = 256  # bytes; cuBLAS and cuDNN have slower kernels for arrays that start elsewhere


@dataclass(frozen=True)
class Joined:
    """Arrays end to end, and then zeros. They are joined where they are needed, so images are copied once."""

    pieces: list[np.ndarray]
    rows: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.pieces[0].shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.pieces[0].dtype

    def write(self, out: np.ndarray) -> np.ndarray:
        used = sum(map(len, self.pieces))
        np.concatenate(self.pieces, out=out[:used], casting="unsafe")
        out[used:] = 0
        return out


Source = np.ndarray | Joined


@dataclass(frozen=True)
class Parcel:
    """Where each array lies in a block of bytes. Each keeps its dtype, so images cross as uint8."""

    places: tuple[tuple[int, int, tuple[int, ...], np.dtype], ...]  # start, end, shape, dtype
    size: int

    @classmethod
    def of(cls, sources: Sequence[Source]) -> "Parcel":
        places, start = [], 0
        for source in sources:
            dtype = computable(source.dtype)
            end = start + math.prod(source.shape) * dtype.itemsize
            places.append((start, end, source.shape, dtype))
            start = end + -end % ALIGNMENT
        return cls(tuple(places), max(start, ALIGNMENT))

    def send(self, sources: Sequence[Source], device: torch.device) -> Tensor:
        """The block, on the device. Later kernels wait for it; the host and earlier kernels do not."""
        block = torch.empty(self.size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        memory = block.numpy()
        for source, (start, end, shape, dtype) in zip(sources, self.places, strict=True):
            out = memory[start:end].view(dtype).reshape(shape)
            if isinstance(source, Joined):
                source.write(out)
            else:
                out[...] = source
        if device.type != "cuda":
            return block.to(device, non_blocking=True)
        # torch hands neither block out again until the streams that were told of it have passed this point.
        main, side = torch.cuda.current_stream(device), _stream(torch.cuda.current_device())
        with torch.cuda.stream(side):
            arrived = block.to(device, non_blocking=True)
        main.wait_stream(side)
        arrived.record_stream(main)
        return arrived

    def views(self, block: Tensor) -> list[Tensor]:
        return [
            block[start:end].view(_in_torch(dtype)).view(shape) for start, end, shape, dtype in self.places
        ]


def upload(sources: Sequence[Source], device: torch.device) -> list[Tensor]:
    """On a CPU the tensors share the arrays' memory."""
    if device.type == "cpu":
        return [
            as_tensor(s.write(np.empty(s.shape, s.dtype)) if isinstance(s, Joined) else s) for s in sources
        ]
    parcel = Parcel.of(sources)
    return parcel.views(parcel.send(sources, device))


@functools.cache
def _stream(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


@functools.cache
def _in_torch(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
