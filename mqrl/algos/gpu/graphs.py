"""CUDA graphs: a step's kernels are captured once, and from then on launched by one call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

T = TypeVar("T")


class CudaGraphs:
    """They share their scratch memory, so copy one's results before another is replayed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def rehearse(self, work: Callable[[], T]) -> T:
        """Does the work where it will be captured. Libraries set a stream up on its first use."""
        with self._aside():
            return work()

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Runs no kernel, even if it fails. Each call of the function does the work, into these results."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph cannot use what the rehearsal left in the cache
        # Not `torch.cuda.graph`, which stays on its own stream after a capture that fails.
        with self._aside():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # it would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
        return results, graph.replay

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)
