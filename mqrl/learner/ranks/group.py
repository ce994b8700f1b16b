"""The ranks as a process group: tensors are reduced on gloo or NCCL, and messages go over gloo."""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import msgpack
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mqrl.errors import MqrlError
from mqrl.training.process_group import Gradients, ProcessGroup
from mqrl.wire.tensors import dump_tensors, load_tensors

PROTOCOL = 1  # of the calls that rank 0 sends the others
TIMEOUT = timedelta(minutes=5)  # for a rank that is frozen, or whose host has gone without a word
IDLE = timedelta(days=3650)  # rank 0 may stand by, be paused or wait for collectors


class RankLost(MqrlError):
    """Another rank has gone. The update may be half done, so nothing may be saved from here on."""


class TorchGroup(ProcessGroup):
    """This rank's connection to the others, over torch.distributed."""

    def __init__(self, store: dist.Store, rank: int, size: int, *, one_host: bool) -> None:
        self.rank, self.size = rank, size
        if one_host:
            loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, loopback)
        with _raising_rank_lost():
            self.store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
            dist.init_process_group("gloo", store=self.store, rank=rank, world_size=size, timeout=TIMEOUT)
        self._nccl: Any = None
        self._reducing: Any = None  # the default group, which is gloo

    def reduce_on(self, backend: str) -> None:
        """Chooses the backend for gradients and means. Every rank must call it at once."""
        if backend == "nccl" and self._nccl is None:
            with _raising_rank_lost():
                self._nccl = dist.new_group(backend="nccl", timeout=TIMEOUT)
        self._reducing = self._nccl if backend == "nccl" else None

    def gather(self, array: np.ndarray) -> np.ndarray:
        found = torch.from_numpy(np.empty((self.size, *array.shape), array.dtype))
        with _raising_rank_lost():
            dist.all_gather(list(found), torch.from_numpy(array))
        return found.numpy()

    def mean(self, total: Tensor, count: Tensor) -> Tensor:
        """Returns the mean over all ranks, with a gradient whose average over the ranks is that mean's."""
        sums = torch.stack([total.detach(), count.to(total.dtype)])
        with _raising_rank_lost():
            dist.all_reduce(sums, group=self._reducing)
        return (sums[0] + self.size * (total - total.detach())) / sums[1].clamp(min=1)

    def partition(self, members: np.ndarray, parts: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Returns this rank's cells of the very minibatches that a single learner would draw."""
        length, width = members.shape
        lengths, widths = self.gather(np.array([length, width])).T
        padded = np.zeros((lengths.max(), widths.max()), bool)
        padded[:length, :width] = members
        whole = np.concatenate(list(self.gather(padded)), axis=1)
        own = []
        for cells in super().partition(whole, parts, rng):
            step, rank, column = np.unravel_index(cells, (len(whole), self.size, widths.max()))
            own.append((step * width + column)[rank == self.rank])
        return own

    def gradients(self, parameters: Sequence[Tensor]) -> Gradients:
        with _raising_rank_lost():
            parallel = DistributedDataParallel(_Loss(parameters), process_group=self._reducing)

        def averaged(loss: Tensor) -> Sequence[Tensor]:
            for tensor in parameters:
                tensor.grad = None
            with _raising_rank_lost():
                parallel(loss).backward(inputs=parameters)
            return [tensor.grad for tensor in parameters if tensor.grad is not None]

        return averaged

    def send(self, rank: int, *message: Any) -> None:
        """Sends arrays and whatever msgpack can carry. torch's own calls for objects would pickle them."""
        data = torch.frombuffer(bytearray(msgpack.packb(message, default=_pack)), dtype=torch.uint8)
        with _raising_rank_lost():
            dist.send(torch.tensor([len(data)]), rank)
            dist.send(data, rank)

    def receive(self, rank: int) -> list[Any]:
        with _raising_rank_lost():
            arrival = dist.irecv(size := torch.zeros(1, dtype=torch.int64), rank)
            assert arrival
            arrival.wait(IDLE if self.rank else TIMEOUT)
            dist.recv(data := torch.empty(int(size), dtype=torch.uint8), rank)
        message: list[Any] = msgpack.unpackb(data.numpy().data, ext_hook=_unpack)
        return message


class _Loss(torch.nn.Module):
    """Passes a finished loss through DDP, since trainers call a network's parts and not its `forward`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.trained = torch.nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        # DDP waits for every parameter's gradient, also for one that this loss does not depend on.
        return loss + 0 * torch.stack([tensor.sum() for tensor in self.trained]).sum()


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Returns a key prefix that all the ranks agree on, and that no earlier group has used.

    torchrun keeps its store across restarts, with the addresses of dead ranks in it, and each host counts its
    own restarts. So rank 0 makes up a prefix, and files it under a random key that each follower gives it.
    """
    own, deadline = secrets.token_hex(8), time.monotonic() + TIMEOUT.total_seconds()
    if rank:
        store.set(f"mqrl/hello/{rank}", own)
        prefix = store.get(f"mqrl/answer/{own}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    prefix = f"mqrl/{own}"
    while missing := [n for n in range(1, size) if not store.check([f"{prefix}/heard/{n}"])]:
        if time.monotonic() > deadline:
            raise RankLost(f"Rank {missing[0]} has not started in {TIMEOUT.total_seconds():.0f} s.")
        for key in (f"mqrl/hello/{n}" for n in missing):
            if store.check([key]):
                store.set(f"mqrl/answer/{store.get(key).decode()}", prefix)
        time.sleep(0.02)
    return prefix


@contextlib.contextmanager
def _raising_rank_lost() -> Iterator[None]:
    """Turns the failure of a call between ranks into RankLost."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            raise
        cause = str(error).rpartition("] ")[2].partition("\n")[0].partition(". ")[0][:300]
        raise RankLost(
            f"Lost touch with another rank ({cause}). Restarted, the group goes on from the last checkpoint."
        ) from None


def _pack(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(0, dump_tensors({"": array}))


def _unpack(_: int, data: bytes) -> np.ndarray:
    return load_tensors(data)[""]
