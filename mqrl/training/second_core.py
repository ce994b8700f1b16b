"""Runs parts of a gradient step on a second core, while the caller runs another.

A small network's products are too short to divide between threads, but whole passes can run side by side.
Two threads would pass the interpreter's lock to and fro hundreds of times a step, so the second core has a
process. It keeps no state, and a part's results do not depend on where it ran.
"""

import contextlib
import json
import logging
import mmap
import os
import pkgutil
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import numpy as np

from mqrl.acting.blas import warm_up_products
from mqrl.config.settings import Config
from mqrl.training.host import keep_freed_memory, usable_cores
from mqrl.wire.tensors import Tensors

log = logging.getLogger(__name__)

Part = Callable[[Tensors], Tensors]  # a pure function of a module, whose arrays always have the same shapes

LEAST_WORK = 4_000_000  # weights times samples. Below this, handing a part over costs as much as it saves


def pays(config: Config, work: int) -> bool:
    """Returns whether a step of so much `work`, in weights times samples, should use a second core."""
    alone = config.learner.threads is None and not config.policies
    return alone and work >= LEAST_WORK and usable_cores() > 1 and hasattr(os, "memfd_create")


def finish(part: Part, arrays: Tensors) -> Callable[[], Tensors]:
    """Stands in for `SecondCore.start` where there is no second core, and runs the part at once."""
    results = part(arrays)
    return lambda: results


class SecondCore:
    """A process that runs parts in the order in which they are started. It ends when this object goes."""

    def __init__(self) -> None:
        self._connection: Connection | None = None  # to the process, from the first part on
        self._parts: dict[Part, tuple[bytes, Tensors, Tensors]] = {}  # its request, inputs and results
        self._running: deque[Part] = deque()
        self._memory, self._lost = -1, False

    def start(self, part: Part, arrays: Tensors) -> Callable[[], Tensors]:
        """Starts the part on a copy of the arrays. Returns a function that waits for its results.

        Those are overwritten when the same part is started again.
        """
        if self._lost:
            return finish(part, arrays)
        if part not in self._parts:
            self._prepare(part, arrays)
        request, inputs, _ = self._parts[part]
        _copy(arrays, inputs)
        self._running.append(part)
        assert self._connection
        with contextlib.suppress(OSError):  # the wait finds out
            self._connection.send_bytes(request)
        return lambda: self._wait(part)

    def _wait(self, part: Part) -> Tensors:
        assert self._connection
        while part in self._running:
            done = self._running.popleft()
            try:
                self._connection.recv_bytes()
            except (EOFError, OSError):
                if not self._lost:
                    log.warning("The process on the learner's second core has ended. Going on with one core.")
                self._lost, (_, inputs, results) = True, self._parts[done]
                _copy(done(inputs), results)
        return self._parts[part][2]

    def _prepare(self, part: Part, arrays: Tensors) -> None:
        """Lays out the part's arrays in shared memory. It is run once here, to see what it returns."""
        if self._connection is None:
            self._memory, (self._connection, theirs) = os.memfd_create("second core"), Pipe()
            with theirs:
                files = theirs.fileno(), self._memory
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
                command = [sys.executable, "-P", "-m", __name__, *map(str, files)]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files, env=environment)
            weakref.finalize(self, _end, process, self._memory)
        end, layouts = os.fstat(self._memory).st_size, list[dict[str, Any]]()
        for named in (arrays, part(arrays)):
            layouts.append(layout := {})
            for name, array in named.items():
                like = np.empty_like(array)
                layout[name] = like.shape, like.dtype.str, end, like.strides
                end += -(-like.nbytes // 64) * 64
        os.ftruncate(self._memory, end)
        request = json.dumps([f"{part.__module__}:{part.__name__}", *layouts]).encode()
        self._parts[part] = request, *_mapped(request, self._memory)[1:]


def _mapped(request: bytes, memory: int) -> tuple[Part, Tensors, Tensors]:
    """Returns the part that a request names, with its inputs and its results in the shared memory."""
    (name, *layouts), block = json.loads(request), mmap.mmap(memory, 0)
    inputs, results = (
        {
            key: np.ndarray(shape, dtype, block, at, strides)
            for key, (shape, dtype, at, strides) in own.items()
        }
        for own in layouts
    )
    return pkgutil.resolve_name(name), inputs, results


def _copy(arrays: Tensors, into: Tensors) -> None:
    for name, array in arrays.items():
        into[name][...] = array


def _end(process: "subprocess.Popen[Any]", memory: int) -> None:
    process.kill()
    process.wait()
    os.close(memory)


def _serve(connection: Connection, memory: int) -> None:
    keep_freed_memory()
    warm_up_products()
    parts: dict[bytes, tuple[Part, Tensors, Tensors]] = {}
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):  # the learner has gone
        while request := connection.recv_bytes():
            part, inputs, results = parts.get(request) or parts.setdefault(request, _mapped(request, memory))
            _copy(part(inputs), results)
            connection.send_bytes(b"")


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
