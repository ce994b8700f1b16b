"""Copies that each have a process, and step at their own pace. One that fails or hangs is replaced alone."""

import contextlib
import functools
import json
import logging
import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqrl.config.settings import Config
from mqrl.envs.arguments import Arguments
from mqrl.envs.batch import InfoTotals, OnStretch, Step, Stretch
from mqrl.envs.channel import Channel
from mqrl.envs.copy_process import BUSY, DOWN, FATAL, Shared, serve
from mqrl.envs.multiagent import AgentObs, MultiAgentBatch, MultiAgentStep, stack_observations
from mqrl.envs.template import CLOSE_S, Template
from mqrl.errors import Crashed, cause_of_exit
from mqrl.wire.spaces import EnvSpec

log = logging.getLogger(__name__)

POLL_S = 0.1  # the longest that `results` waits
LONGEST_DELAY_S = 30.0  # before a copy that keeps failing, as for want of a licence, is started again
HOPELESS_FAILURES = 3  # in a row, of every copy
REPEAT_WARNING_S = 60.0

_STEP = ["step"]


@dataclass(slots=True)
class _Copy:
    channel: Channel | None = None  # None while it has no process
    pid: int = 0
    call: list[Any] | None = None  # that it has yet to answer
    due_at: float = 0.0  # when that answer is late; or with no process, when it may have one again
    failures: int = 0  # since it last took a step
    error: str | None = None  # that it has raised, and is ending with
    has_answered: bool = False  # in this process


class ProcessCopies:
    """Start a reset or a step in any copies that are idle, and take the `results` as they come.

    With one agent, a reset gives [leaves, mask], and a step adds [reward, terminated, truncated] and its
    numbers for episode metrics. No copy resets itself. `reset` and `step` make it an `EnvBatch` too, in which
    all wait for the slowest.
    """

    metadata: Mapping[str, Any] = {}

    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        count: int,
        slot: int,
        check_spaces: Callable[[EnvSpec], None],
        on_progress: Callable[[], None],
    ) -> None:
        from mqrl.envs.make import is_well_known  # a policy loads without Gymnasium

        config = config.at_stage()
        self.count, self.spec, self.info = count, spec, InfoTotals(config.env)
        self.arguments = Arguments(config.env.kwargs, count)
        self._last_failure = ""
        self._check_spaces, self._on_progress = check_spaces, on_progress
        self._timeout_s, self._copies = config.collector.step_timeout_s, [_Copy() for _ in range(count)]
        self._waiting, self._owners = select.poll(), dict[int, int]()  # the copy of each socket
        self._tend_at, self._warned_at, self._has_stepped = 0.0, dict[str, float](), False
        self._shared = Shared(spec, count)
        self._steps = [0] * count  # of each copy, in all its processes
        package = config.env.target.rpartition(":")[0].partition(".")[0]
        self._template = Template(
            functools.partial(serve, config, slot, self._shared), lambda: is_well_known(config), package
        )

    def census(self) -> tuple[int, int]:
        """Returns how many copies are alive, and how many are in a step or a reset. Any thread may ask."""
        states = self._shared.states.tobytes()
        return self.count - states.count(DOWN), states.count(BUSY)

    @property
    def has_calls(self) -> bool:
        """Whether any copy has yet to answer."""
        return any(copy.call for copy in self._copies)

    def failures(self, n: int) -> int:
        """Returns how often in a row copy n has failed."""
        return self._copies[n].failures

    def last_failure(self) -> str:
        """Returns why the last copy was lost."""
        return self._last_failure

    def start_reset(self, n: int, seed: int | None = None) -> None:
        """A copy that is new, or was lost, needs a seed."""
        if n in self.arguments.behind or not self._copies[n].has_answered:
            self.arguments.renew(n)
            self._call(n, ["reset", seed, json.dumps(self.arguments.wanted)])
        else:
            self._call(n, ["reset", seed])

    def start_step(self, n: int, actions: Mapping[int, Any]) -> None:
        """Starts a step of several agents."""
        self._call(n, ["step", actions])

    def start_steps(self, copies: list[int], actions: Sequence[np.ndarray]) -> None:
        """Starts steps of one agent, given one [copies, ...] array for each leaf of the action."""
        for rows, own in zip(self._shared.action, actions, strict=True):
            rows[copies] = own
        for n in copies:
            self._call(n, _STEP)

    def results(self) -> list[tuple[int, Any]]:
        """Waits briefly, and returns the copies that have answered, each with its result.

        That is None for a copy that was lost with its episode. It gets a new process for its next reset.
        """
        found, events = [], self._waiting.poll(1000 * max(self._tend_at - time.monotonic(), 0))
        for file, _ in events:
            copy = self._copies[n := self._owners[file]]
            assert copy.channel
            try:
                found += [(n, self._take(n, m)) for m in copy.channel.receive() if self._is_result(copy, m)]
            except EOFError:
                found += self._lose(n, None)
        if (now := time.monotonic()) >= self._tend_at:
            self._tend_at = now + POLL_S
            self._on_progress()
            heard = {self._owners.get(file) for file, _ in events}
            # Copies that start together may share a core, so each gets the time of all.
            starting = sum(bool(copy.channel and not copy.has_answered) for copy in self._copies)
            grace_s = (starting - 1) * self._timeout_s
            for n, copy in enumerate(self._copies):
                late_at = copy.due_at + (0 if copy.has_answered or copy.error else grace_s)
                if copy.channel and copy.call and now > late_at and n not in heard:
                    found += self._lose(n, "It made no progress for collector.step_timeout_s. See its stack.")
            self._start_processes()
        return found

    def await_all(self) -> dict[int, Any]:
        """Returns the result of every call under way, by copy. Raises if one is lost."""
        found: dict[int, Any] = {}
        while self.has_calls:
            found.update(self.results())
            if any(result is None for result in found.values()):
                raise Crashed(self._last_failure)
        return dict(sorted(found.items()))

    def reset(self, seed: int) -> tuple[list[np.ndarray], np.ndarray | None]:
        for n in range(self.count):
            self.start_reset(n, seed + n)
        return stack_observations([AgentObs(*result) for result in self.await_all().values()])

    def step(self, actions: Sequence[np.ndarray]) -> Step:
        self.start_steps(list(range(self.count)), actions)
        results = self.await_all()
        reward, terminated, truncated = (np.array([r[k] for r in results.values()]) for k in (2, 3, 4))
        final = [[*r[0], *([] if r[1] is None else [r[1]])] for r in results.values() if r[4]]
        for n in np.flatnonzero(terminated | truncated).tolist():
            self.start_reset(n)
        obs, mask = stack_observations([AgentObs(*r[:2]) for r in (results | self.await_all()).values()])
        numbers = {n: r[5] for n, r in results.items() if r[5]}
        return Step(obs, mask, reward, terminated, truncated, np.ones(self.count, bool), final, numbers)

    def relabel(self, on_stretch: OnStretch) -> None:
        self._shared.relabels[:], self._on_stretch, self._steps = True, on_stretch, [0] * self.count

    def render(self) -> None:
        """Only a copy in the caller's own process is filmed."""

    def close(self) -> None:
        self._template.close()
        for copy in self._copies:
            if copy.channel:
                copy.channel.link.close()

    def _call(self, n: int, call: list[Any]) -> None:
        copy = self._copies[n]
        copy.call = call
        if not copy.channel:
            self._start_processes()
        else:
            copy.due_at = time.monotonic() + self._timeout_s
            with contextlib.suppress(ConnectionError):  # its end shows among the results
                copy.channel.send(None if call is _STEP else call)

    def _start_processes(self) -> None:
        for n, copy in enumerate(self._copies):
            if copy.call and not copy.channel and time.monotonic() >= copy.due_at:
                copy.pid, link = self._template.start(n)
                copy.channel, self._owners[link.fileno()] = Channel(link, self._shared.spare[n].data), n
                self._waiting.register(link, select.POLLIN)
                self._call(n, copy.call)

    def _is_result(self, copy: _Copy, message: list[Any]) -> bool:
        """Deals with a message that tells of an error, or of the copy's spaces."""
        kind = message[0]
        if kind in FATAL:
            raise FATAL[kind](message[1])
        if kind == "spaces":
            self._check_spaces(EnvSpec.from_json(message[1]))
        elif kind == "error":
            copy.error, copy.due_at = message[1], min(copy.due_at, time.monotonic() + CLOSE_S)
        return bool(kind == "result")

    def _take(self, n: int, message: list[Any]) -> Any:
        copy, shared = self._copies[n], self._shared
        if copy.call and copy.call[0] == "step":
            copy.failures, self._has_stepped = 0, True
            self._steps[n] += 1
        for stretch in message[3:]:
            self._on_stretch(n, self._steps[n], Stretch(*stretch))
        if message[2] is not None:
            self.info.add_totals(message[2])
        copy.call, copy.has_answered = None, True
        if self.spec.agents:
            return message[1]
        mask = None if shared.mask is None else shared.mask[n].copy()
        return [[rows[n, ...].copy() for rows in shared.obs], mask, *message[1]]

    def _lose(self, n: int, hung: str | None) -> list[tuple[int, None]]:
        """Ends a copy's process. Returns its result, or raises if all the copies keep failing."""
        copy = self._copies[n]
        assert copy.channel
        if hung and not copy.error:
            with contextlib.suppress(ProcessLookupError):
                os.kill(copy.pid, signal.SIGUSR2)
            time.sleep(0.05)
        status = self._template.end(copy.pid)
        self._waiting.unregister(copy.channel.link)
        del self._owners[copy.channel.link.fileno()]
        copy.channel.link.close()
        self._last_failure = why = copy.error or hung or cause_of_exit(status)
        delay_s, now = min(0.05 * 2 ** min(copy.failures, 10), LONGEST_DELAY_S), time.monotonic()
        self._copies[n] = _Copy(due_at=now + delay_s, failures=copy.failures + 1)
        self._shared.states[n] = DOWN
        if min(each.failures for each in self._copies) >= (HOPELESS_FAILURES if self._has_stepped else 1):
            raise Crashed(why)
        if now > self._warned_at.get(why, -math.inf) + REPEAT_WARNING_S:
            self._warned_at = {
                text: at for text, at in self._warned_at.items() if now < at + REPEAT_WARNING_S
            }
            self._warned_at[why] = now
            log.warning("Copy %d ended, and is replaced.%s%s", n, "\n" if "\n" in why else " ", why)
        return [(n, None)]


class ProcessAgents(MultiAgentBatch):
    """The same for an environment with several agents. If `together`, all copies wait for the slowest."""

    def __init__(self, processes: ProcessCopies, on_progress: Callable[[], None], *, together: bool) -> None:
        copies: list[Any] = [processes] * processes.count
        super().__init__(copies, processes.info, processes.arguments, on_progress)
        self.processes, self.paced, self._seeds = processes, not together, dict[int, int]()

    def reset(self, seed: int) -> None:
        self._seeds = {n: seed + n for n in range(self.count)}  # for their first episodes

    def start_reset(self, n: int, seed: int | None = None) -> None:
        self.processes.start_reset(n, self._seeds.pop(n, None) if seed is None else seed)

    def start_step(self, n: int, actions: Mapping[int, Any]) -> None:
        self.processes.start_step(n, actions)

    def results(self) -> Iterator[tuple[int, MultiAgentStep | None]]:
        while found := self.processes.results() if self.paced else self.processes.await_all().items():
            for n, result in found:
                yield n, result and MultiAgentStep(_seen(result[0]), result[1], _seen(result[2]), result[3])
            if self.paced:
                return

    def failures(self, n: int) -> int:
        return self.processes.failures(n)

    def last_failure(self) -> str:
        return self.processes.last_failure()

    def close(self) -> None:
        self.processes.close()


def _seen(by_agent: dict[int, Any]) -> dict[int, Any]:
    return {agent: obs and AgentObs(*obs) for agent, obs in by_agent.items()}
