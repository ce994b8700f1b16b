"""CUDA graphs: a step's kernels are captured once, and from then on launched by one call.

Runs a trainer's steps on its device: plainly, or as graphs once their shapes have come up a few times.

A graph repeats kernels, and none of the Python that launched them. So a step takes whatever changes from its
arrays, from `draw` or from `at`. Its first run notes those calls. Later runs make them beforehand, in the
same order, and send the answers along with the arrays.
"""

import contextlib
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mqrl.config.schedule import Schedule
from mqrl.training.gpu.transfer import BlockLayout, Source, upload

log = logging.getLogger(__name__)

T = TypeVar("T")


class CudaGraphs:
    """They share their scratch memory, so copy one's results before another is replayed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], T]) -> T:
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


Sources = Mapping[str, Source]
Step = Callable[[dict[str, Tensor]], Mapping[str, Any]]
Draw = Callable[[Sources, np.random.Generator], Sequence[np.ndarray]]

MAX_GRAPHS = 16
MAX_SHAPES = 1024  # that are counted
WARM_UP_AT = 2  # the run of a shape that rehearses it; the next one captures it
STEPS_AHEAD = 2  # of the GPU, which the host may queue


@dataclass
class _Script:
    """What a step asks of the host."""

    draws: list[Draw] = field(default_factory=list)
    schedules: dict[int, Schedule] = field(default_factory=dict)  # by id


@dataclass
class _Graph:
    block: Tensor  # where it reads its inputs
    replay: Callable[[], None] | None = None
    results: Mapping[str, Tensor] = field(default_factory=dict)


class Runner:
    def __init__(
        self, device: torch.device, graphs: CudaGraphs | None = None, *, cudnn_benchmark: bool = False
    ) -> None:
        self.device, self.graphs = device, graphs
        self._cudnn_benchmark = cudnn_benchmark
        self.replays = 0
        self._scripts: dict[Hashable, _Script] = {}
        self._captured: dict[Hashable, _Graph] = {}
        self._runs: Counter[Hashable] = Counter()
        self._queued: deque[torch.cuda.Event] = deque()
        self._noting: _Script | None = None
        self._drawn: Iterator[list[Tensor]] | None = None
        self._rates: dict[int, Tensor] = {}  # by the id of their schedule

    def run(
        self, step: Step, arrays: Sources, rng: np.random.Generator, steps: int, variant: Hashable = None
    ) -> Mapping[str, Any]:
        """Steps of one `variant` must take the same branches."""
        with self._searching_for_kernels():
            if self.graphs is not None and variant in self._scripts:
                results = self._run_scripted(step, arrays, rng, steps, variant)
            else:
                if self.graphs is not None:
                    self._noting = self._scripts[variant] = _Script()
                results = step(self.tensors(arrays))
                self._noting = None
        if self.device.type == "cuda":
            self._keep_pace()
        return results

    def tensors(self, arrays: Sources) -> dict[str, Tensor]:
        return dict(zip(arrays, upload(list(arrays.values()), self.device), strict=True))

    def draw(self, draw: Draw, rng: np.random.Generator, arrays: Sources) -> list[Tensor]:
        """Random arrays from the host. For a graph, `draw` gets the generator and arrays of each `run`."""
        if self._drawn is not None:
            return next(self._drawn)
        if self._noting:
            self._noting.draws.append(draw)
        return upload(draw(arrays, rng), self.device)

    def noise(self, draw: Callable[[np.random.Generator], np.ndarray], rng: np.random.Generator) -> Tensor:
        return self.draw(lambda _, rng: [draw(rng).astype(np.float32, copy=False)], rng, {})[0]

    def at(self, schedule: Schedule, steps: int) -> float | Tensor:
        """A schedule's value. In a graph it is a tensor, unless it never changes."""
        if self._noting and schedule.kind != "constant":
            self._noting.schedules[id(schedule)] = schedule
        return self._rates[id(schedule)] if id(schedule) in self._rates else schedule.at(steps)

    def stop_capturing(self) -> None:
        if self._queued:
            self._queued[-1].synchronize()  # a graph that is still running must keep its memory
        self.graphs, self._captured = None, {}

    @contextlib.contextmanager
    def _searching_for_kernels(self) -> Iterator[None]:
        """cuDNN searches again for each new shape, so that pays only while graphs keep batches padded.

        The flag is global, and one process may have trainers with graphs and without.
        """
        if self.graphs is None or not self._cudnn_benchmark:
            yield
            return
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = before

    def _run_scripted(
        self, step: Step, arrays: Sources, rng: np.random.Generator, steps: int, variant: Hashable
    ) -> Mapping[str, Tensor]:
        script = self._scripts[variant]
        drawn = [draw(arrays, rng) for draw in script.draws]
        rates = [np.array(schedule.at(steps), np.float32) for schedule in script.schedules.values()]
        sources = [*arrays.values(), *itertools.chain(*drawn), *rates]
        layout = BlockLayout.of(sources)

        def work(block: Tensor) -> dict[str, Tensor]:
            views = iter(layout.views(block))
            tensors = {name: next(views) for name in arrays}
            self._drawn = iter([[next(views) for _ in own] for own in drawn])
            self._rates = {key: next(views) for key in script.schedules}
            try:
                return {name: result.detach() for name, result in step(tensors).items()}
            finally:
                self._drawn, self._rates = None, {}

        results = self._advance((variant, layout), layout.send(sources, self.device), work)
        return {name: result.clone() for name, result in results.items()}

    def _advance(
        self, shape: Hashable, block: Tensor, work: Callable[[Tensor], dict[str, Tensor]]
    ) -> Mapping[str, Tensor]:
        """Does the work once. Over its runs, a shape goes from plain through rehearsed to captured."""
        assert self.graphs is not None
        if (graph := self._captured.get(shape)) is None:
            if len(self._runs) > MAX_SHAPES:
                self._runs.clear()
            self._runs[shape] += 1
            if self._runs[shape] < WARM_UP_AT or len(self._captured) >= MAX_GRAPHS:
                return work(block)
            own = self._captured[shape] = _Graph(block.clone())
            return self.graphs.warm_up(lambda: work(own.block))
        graph.block.copy_(block)
        if graph.replay is None:
            try:
                graph.results, graph.replay = self.graphs.capture(lambda: work(graph.block))
            except RuntimeError as error:
                log.warning("Training without CUDA graphs, as a capture failed: %s", first_line(error))
                self.stop_capturing()
                return work(block)
        graph.replay()
        self.replays += 1
        return graph.results

    def _keep_pace(self) -> None:
        """Waits only while the GPU has steps in hand. Each one queued holds a batch's memory."""
        self._queued.append(torch.cuda.current_stream().record_event())
        if len(self._queued) > STEPS_AHEAD:
            self._queued.popleft().synchronize()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
