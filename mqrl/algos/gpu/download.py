"""Tensors to the host, on a stream of their own, while the GPU goes on with the next step."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mqrl.nets.network import ActingNetwork
from mqrl.wire.tensors import Tensors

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
            side = _stream(block.device.index)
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
    """A network's weights as the parts of a version."""

    def __init__(self, network: ActingNetwork) -> None:
        self.overlaps = network.policy.weight.is_cuda  # whether `later` is worth its copy
        self._network = network
        self._tensors = network.state_dict()
        self._views = network.arrays() if network.policy.weight.is_cpu else None

    def now(self, arrange: Arrange) -> Parts:
        """They may be views: use them before the next update."""
        if self._views is not None and not self._network.inputs.plan.custom:
            return arrange(self._views)
        return self.later(arrange)()

    def later(self, arrange: Arrange) -> Callable[[], Parts]:
        """Starts a copy. The function waits for it, and gives these weights even after more training."""
        if self._network.inputs.plan.custom:  # a user's encoder may replace its buffers
            self._tensors = self._network.state_dict()
        copy = Download(self._tensors)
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
def _stream(gpu: int) -> torch.cuda.Stream:
    """Not the uploads' stream: the next batch must not queue behind the end of this update."""
    return torch.cuda.Stream(gpu)
