"""Runs a trainer's steps on its device: plainly, or as CUDA graphs once a shape has come up a few times.

A graph launches a step's kernels with one call, and repeats none of the Python that first launched them. So a
step takes whatever changes from its arrays, from `Runner.draw` or from `Runner.at`. Its first run records
those calls. Later runs make them beforehand, in the same order, and send the answers with the arrays.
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
    """Captures graphs. They share scratch memory, so copy one's results before another is replayed."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], T]) -> T:
        """Does the work on the stream of captures, which libraries set up on its first use."""
        with self._on_own_stream():
            return work()

    def capture(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Returns the work's results, and a function that does the work into them each time it is called.

        Capturing runs no kernel, even if it fails.
        """
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a graph cannot use what the warm-up left in the cache
        # Not `torch.cuda.graph`, which stays on its own stream after a capture that fails.
        with self._on_own_stream():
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
    def _on_own_stream(self) -> Iterator[None]:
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
WARM_UP_AT = 2  # the run of a shape that warms it up; the next one captures it
STEPS_AHEAD = 2  # of the GPU, which the host may queue


@dataclass
class _HostCalls:
    """The random draws and the schedules that a step asks of the host."""

    draws: list[Draw] = field(default_factory=list)
    schedules: dict[int, Schedule] = field(default_factory=dict)  # by id


@dataclass
class _Graph:
    """The graph of one shape. It has no `replay` until it is captured."""

    block: Tensor  # where it reads its inputs
    replay: Callable[[], None] | None = None
    results: Mapping[str, Tensor] = field(default_factory=dict)


class Runner:
    """Runs training steps on one device, as graphs if it is given `graphs`."""

    def __init__(
        self, device: torch.device, graphs: CudaGraphs | None = None, *, cudnn_benchmark: bool = False
    ) -> None:
        self.device, self.graphs = device, graphs
        self._cudnn_benchmark = cudnn_benchmark
        self.replays = 0  # the steps that ran as graphs
        self._calls: dict[Hashable, _HostCalls] = {}
        self._captured: dict[Hashable, _Graph] = {}
        self._runs: Counter[Hashable] = Counter()
        self._queued: deque[torch.cuda.Event] = deque()
        self._recording: _HostCalls | None = None
        self._drawn: Iterator[list[Tensor]] | None = None
        self._rates: dict[int, Tensor] = {}  # by the id of their schedule

    def run(
        self, step: Step, arrays: Sources, rng: np.random.Generator, steps: int, variant: Hashable = None
    ) -> Mapping[str, Any]:
        """Runs `step` on the arrays, with schedules at `steps`. Steps of one `variant` must branch alike."""
        with self._searching_for_kernels():
            if self.graphs is not None and variant in self._calls:
                results = self._run_recorded(step, arrays, rng, steps, variant)
            else:
                if self.graphs is not None:
                    self._recording = self._calls[variant] = _HostCalls()
                results = step(self.tensors(arrays))
                self._recording = None
        if self.device.type == "cuda":
            self._keep_pace()
        return results

    def tensors(self, arrays: Sources) -> dict[str, Tensor]:
        """Returns the arrays on the device."""
        return dict(zip(arrays, upload(list(arrays.values()), self.device), strict=True))

    def draw(self, draw: Draw, rng: np.random.Generator, arrays: Sources) -> list[Tensor]:
        """Returns random arrays that the host draws. For a graph, `draw` gets each `run`'s own arguments."""
        if self._drawn is not None:
            return next(self._drawn)
        if self._recording:
            self._recording.draws.append(draw)
        return upload(draw(arrays, rng), self.device)

    def noise(self, draw: Callable[[np.random.Generator], np.ndarray], rng: np.random.Generator) -> Tensor:
        """Returns one array of float32 noise, as `draw` does."""
        return self.draw(lambda _, rng: [draw(rng).astype(np.float32, copy=False)], rng, {})[0]

    def at(self, schedule: Schedule, steps: int) -> float | Tensor:
        """Returns a schedule's value. In a graph it is a tensor, unless it never changes."""
        if self._recording and schedule.kind != "constant":
            self._recording.schedules[id(schedule)] = schedule
        return self._rates[id(schedule)] if id(schedule) in self._rates else schedule.at(steps)

    def capture_again(self) -> None:
        """Drops all graphs, since each holds the settings that it was captured with."""
        if self._queued:
            self._queued[-1].synchronize()  # a graph that is still running must keep its memory
        self._captured, self._calls, self._runs = {}, {}, Counter()
        if self.graphs is not None:
            self.graphs = type(self.graphs)()  # a pool of memory ends with its last graph

    def stop_capturing(self) -> None:
        """Drops all graphs, and runs steps plainly from now on."""
        self.graphs = None
        self.capture_again()

    @contextlib.contextmanager
    def _searching_for_kernels(self) -> Iterator[None]:
        """Lets cuDNN search for its fastest kernels, while graphs keep batches padded to a few shapes.

        It searches again for each new shape. The flag is global, and one process may have trainers with
        graphs and without.
        """
        if self.graphs is None or not self._cudnn_benchmark:
            yield
            return
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = before

    def _run_recorded(
        self, step: Step, arrays: Sources, rng: np.random.Generator, steps: int, variant: Hashable
    ) -> Mapping[str, Tensor]:
        """Makes the step's recorded calls, sends their answers and the arrays in one block, and runs it."""
        calls = self._calls[variant]
        drawn = [draw(arrays, rng) for draw in calls.draws]
        rates = [np.array(schedule.at(steps), np.float32) for schedule in calls.schedules.values()]
        sources = [*arrays.values(), *itertools.chain(*drawn), *rates]
        layout = BlockLayout.of(sources)

        def work(block: Tensor) -> dict[str, Tensor]:
            views = iter(layout.views(block))
            tensors = {name: next(views) for name in arrays}
            self._drawn = iter([[next(views) for _ in own] for own in drawn])
            self._rates = {key: next(views) for key in calls.schedules}
            try:
                return {name: result.detach() for name, result in step(tensors).items()}
            finally:
                self._drawn, self._rates = None, {}

        results = self._advance((variant, layout), layout.send(sources, self.device), work)
        return {name: result.clone() for name, result in results.items()}

    def _advance(
        self, shape: Hashable, block: Tensor, work: Callable[[Tensor], dict[str, Tensor]]
    ) -> Mapping[str, Tensor]:
        """Does the work once. Over its runs, a shape is run plainly, then warmed up, and then captured."""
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
        """Waits while too many steps are queued on the GPU, since each holds a batch's memory."""
        self._queued.append(torch.cuda.current_stream().record_event())
        if len(self._queued) > STEPS_AHEAD:
            self._queued.popleft().synchronize()


def first_line(error: BaseException) -> str:
    """Returns the start of an error's message, for a warning."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
