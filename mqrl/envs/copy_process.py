"""A copy's own process, and the memory that it shares with its collector.

A call is None for a step with the action in that memory, or else [method, argument]. A reset also has
the environment's kwargs as JSON, if it is the process's first or they have changed. The replies are
["spaces", description] once, ["result", result, totals of `info`], and [kind of error, text] before it ends.
A result is followed, in the same reply, by any stretch of steps that the copy has relabelled.
"""

import contextlib
import faulthandler
import functools
import itertools
import json
import math
import mmap
import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from mqrl.config.packages import as_left_out
from mqrl.config.settings import Config
from mqrl.envs.batch import Misbehaved, Stretch
from mqrl.envs.channel import SHARED_FROM_BYTES, Channel
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput, MqrlError, user_traceback
from mqrl.wire.spaces import EnvSpec

if TYPE_CHECKING:
    from mqrl.envs.gymnasium import PythonBatch

DOWN, IDLE, BUSY = range(3)  # a copy is down until its first reset has ended

FATAL = {kind.__name__: kind for kind in (BadInput, Misbehaved, MqrlError)}  # a new process is no cure


class Shared:
    """Arrays with a row for each copy, which all processes forked afterwards share.

    With one agent they carry every observation and action. With several, only large arrays, in `spare`.
    """

    def __init__(self, spec: EnvSpec, count: int) -> None:
        def rows(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            size = count * math.prod(shape) * np.dtype(dtype).itemsize
            return np.ndarray((count, *shape), dtype, mmap.mmap(-1, max(size, 1)))

        self.states = rows((), np.uint8).data  # so that they are known also while the collector waits
        self.relabels = rows((), bool)  # set before the copies start
        sizes = [
            leaf.size * leaf.wire_dtype.itemsize
            for own in spec.agents.values()
            for leaf in own.observation.leaves
        ]
        self.spare = rows((sum(size for size in sizes if size >= SHARED_FROM_BYTES),), np.uint8)
        alone = not spec.agents
        self.obs = [rows(leaf.shape, leaf.wire_dtype) for leaf in spec.observation.leaves if alone]
        self.mask = rows((spec.logits,), bool) if alone and spec.mask_in else None
        self.action = [rows(leaf.shape, leaf.dtype) for leaf in spec.action.leaves if alone]


def serve(config: Config, slot: int, shared: Shared, n: int, link: socket.socket) -> None:
    """Makes copy n of the environment at the first call, and answers calls until it is told to end."""
    from mqrl.envs.gymnasium import PythonBatch  # its collector has imported both
    from mqrl.envs.make import make_batch

    def end(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # so that it can close in peace
        raise SystemExit

    signal.signal(signal.SIGTERM, end)
    faulthandler.register(signal.SIGUSR2, 2)
    np.random.seed()  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    channel, states, stretches = Channel(link, shared.spare[n].data), shared.states, list[Stretch]()
    with contextlib.ExitStack() as open_envs, contextlib.suppress(EOFError, ConnectionError):
        calls = itertools.chain.from_iterable(iter(channel.receive, None))
        first = next(calls)
        env = config.env.model_copy(update={"kwargs": json.loads(first[2])})
        try:
            made = make_batch(config.model_copy(update={"env": env}), 1, slot, first=n)
            envs = open_envs.enter_context(contextlib.closing(made))
            if shared.relabels[n] and isinstance(envs, PythonBatch):
                envs.relabel(lambda _copy, _steps, stretch: stretches.append(stretch))
        except Exception as error:
            channel.send(_described(error))
            return
        tell_spaces = functools.cache(lambda: channel.send(["spaces", envs.spec.to_json()]))
        if isinstance(envs, PythonBatch):
            answer = _for_one_agent(envs, shared, n, tell_spaces)
        else:
            assert isinstance(envs, MultiAgentBatch)
            answer = _for_several_agents(envs, tell_spaces)
        for call in itertools.chain([first], calls):
            states[n] = states[n] and BUSY
            if call and len(call) > 2:
                envs.arguments.change(json.loads(call[2]))
            try:
                result = answer(call)
            except Exception as error:
                channel.send(_described(error))
                return
            states[n] = IDLE
            channel.send(["result", result, envs.info.take() if envs.info.fields else None, *stretches])
            stretches.clear()


def _for_one_agent(
    envs: "PythonBatch", shared: Shared, n: int, tell_spaces: Callable[[], None]
) -> Callable[[Any], list[Any]]:
    actions, pairs = [rows[n : n + 1] for rows in shared.action], list[tuple[memoryview, memoryview]]()

    def answer(call: Any) -> list[Any]:
        if call is None:
            outcome = envs.step_alone(envs.spec.action.each([rows.copy() for rows in actions])[0])
        else:
            envs.reset_alone(call[1])
            tell_spaces()
            theirs = [rows[n : n + 1] for rows in (*shared.obs, shared.mask) if rows is not None]
            both = zip(theirs, envs.arrays, strict=True)
            outcome, pairs[:] = [], [(a.data.cast("B"), b.data.cast("B")) for a, b in both if a.size]
        for into, seen in pairs:
            into[:] = seen
        return outcome

    return answer


def _for_several_agents(envs: MultiAgentBatch, tell_spaces: Callable[[], None]) -> Callable[[Any], Any]:
    def answer(call: Any) -> Any:
        result = envs.copies[0].step(call[1]) if call[0] == "step" else envs.reset_copy(0, call[1])
        tell_spaces()
        return result

    return answer


def _described(error: Exception) -> list[str]:
    error = as_left_out(error) or error
    kind = next((name for name, fatal in FATAL.items() if isinstance(error, fatal)), None)
    return [kind, str(error)] if kind else ["error", user_traceback(error)]
