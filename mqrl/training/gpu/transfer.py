"""Copies between the host and a GPU. Each goes in one pinned block, on a stream beside the training."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mqrl.nets.network import as_tensor, computable
from mqrl.wire.tensors import Tensors

ALIGNMENT = 256  # bytes; cuBLAS and cuDNN have slower kernels for arrays that start elsewhere


@dataclass(frozen=True)
class LazyConcat:
    """Arrays end to end, and then zeros up to `rows`. Only `write` joins them, so images are copied once."""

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


Source = np.ndarray | LazyConcat


@dataclass(frozen=True)
class BlockLayout:
    """Where each array lies in a block of bytes. Each keeps its dtype, so images cross as uint8."""

    spans: tuple[tuple[int, int, tuple[int, ...], np.dtype], ...]  # start, end, shape, dtype
    size: int

    @classmethod
    def of(cls, sources: Sequence[Source]) -> "BlockLayout":
        spans, start = [], 0
        for source in sources:
            dtype = computable(source.dtype)
            end = start + math.prod(source.shape) * dtype.itemsize
            spans.append((start, end, source.shape, dtype))
            start = end + -end % ALIGNMENT
        return cls(tuple(spans), max(start, ALIGNMENT))

    def send(self, sources: Sequence[Source], device: torch.device) -> Tensor:
        """Packs the arrays, and returns the block on the device. Only later kernels wait for the copy."""
        block = torch.empty(self.size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        memory = block.numpy()
        for source, (start, end, shape, dtype) in zip(sources, self.spans, strict=True):
            out = memory[start:end].view(dtype).reshape(shape)
            if isinstance(source, LazyConcat):
                source.write(out)
            else:
                out[...] = source
        if device.type != "cuda":
            return block.to(device, non_blocking=True)
        # torch hands neither block out again until the streams that were told of it have passed this point.
        main, side = torch.cuda.current_stream(device), _stream(torch.cuda.current_device(), "up")
        with torch.cuda.stream(side):
            arrived = block.to(device, non_blocking=True)
        main.wait_stream(side)
        arrived.record_stream(main)
        return arrived

    def views(self, block: Tensor) -> list[Tensor]:
        """Returns the arrays of a block, as tensors on its memory."""
        return [
            block[start:end].view(_in_torch(dtype)).view(shape) for start, end, shape, dtype in self.spans
        ]


def upload(sources: Sequence[Source], device: torch.device) -> list[Tensor]:
    """Returns the arrays as tensors on the device. On a CPU those share the arrays' memory."""
    if device.type == "cpu":
        arrays = (s.write(np.empty(s.shape, s.dtype)) if isinstance(s, LazyConcat) else s for s in sources)
        return [as_tensor(array) for array in arrays]
    layout = BlockLayout.of(sources)
    return layout.views(layout.send(sources, device))


@functools.cache
def _in_torch(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


Parts = dict[str, Tensors]
Arrange = Callable[[Tensors], Parts]  # sorts a network's arrays into parts, without reading them


class Download:
    """A copy of the tensors as they are once the work queued so far is done. Read `arrays` after `wait`."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        # The widest dtypes go first, which keeps every array aligned.
        named = sorted(tensors.items(), key=lambda item: -item[1].element_size())
        block = torch.cat([_as_bytes(tensor) for _, tensor in named])
        self._arrived: torch.cuda.Event | None = None
        if block.is_cuda:
            pinned = torch.empty(len(block), dtype=torch.uint8, pin_memory=True)
            side = _stream(block.device.index, "down")
            side.wait_stream(torch.cuda.current_stream(block.device))
            with torch.cuda.stream(side):
                pinned.copy_(block, non_blocking=True)
            block.record_stream(side)
            block, self._arrived = pinned, side.record_event()
        pieces = block.split([tensor.nbytes for _, tensor in named])
        self.arrays: Tensors = {
            name: piece.view(tensor.dtype).view(tensor.shape).numpy()
            for (name, tensor), piece in zip(named, pieces, strict=True)
        }

    def wait(self) -> Tensors:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self.arrays


class Weights:
    """Hands out a trainer's weights as the parts of a version.

    `changing` says that `tensors` may give other ones each time, as a user's module can.
    """

    def __init__(self, tensors: Callable[[], Mapping[str, Tensor]], *, changing: bool) -> None:
        self._find, self._changing = tensors, changing
        self._tensors = tensors()
        self.overlaps = any(t.is_cuda for t in self._tensors.values())  # whether `later` is worth its copy
        viewable = not changing and all(tensor.is_cpu for tensor in self._tensors.values())
        self._views = {name: tensor.numpy() for name, tensor in self._tensors.items()} if viewable else None

    def now(self, arrange: Arrange) -> Parts:
        """Returns the parts. They may be views, so use them before the next update."""
        return self.later(arrange)() if self._views is None else arrange(self._views)

    def later(self, arrange: Arrange) -> Callable[[], Parts]:
        """Starts a copy. The function waits for it, and gives these weights even after more training."""
        copy = Download(self._find() if self._changing else self._tensors)
        parts = {
            part: {name: array if name in copy.arrays else array.copy() for name, array in arrays.items()}
            for part, arrays in arrange(copy.arrays).items()
        }

        def arrived() -> Parts:
            copy.wait()
            return parts

        return arrived


def _as_bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element may have any stride, which `view` would refuse.
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@functools.cache
def _stream(gpu: int, direction: str) -> torch.cuda.Stream:
    """Returns a stream for each direction, so that the next batch does not queue behind this update."""
    return torch.cuda.Stream(gpu)
