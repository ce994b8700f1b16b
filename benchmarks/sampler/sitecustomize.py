"""Samples a process's stack by CPU time. `benchmarks.transport` puts this folder on the run's PYTHONPATH.

The timer counts CPU time, so waiting draws no samples, whether it is for Redis or for a free core.
"""

import json
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from types import FrameType

import psutil

PERIOD_S = 0.004
WRITE_EVERY_S = 1.0
PACKAGE = f"{os.sep}mqrl{os.sep}"


class Sampler:
    def __init__(self) -> None:
        self.file = Path(os.environ["TRANSPORT_SAMPLES"], f"{os.getpid()}.json")
        self.stacks: Counter[str] = Counter()
        self.threads: dict[int | None, tuple[str, float]] = {}
        self.own_s = self.written_at = 0.0
        self.last_s, self.busy = time.thread_time(), False
        signal.signal(signal.SIGPROF, self.sample)
        signal.siginterrupt(signal.SIGPROF, False)
        signal.setitimer(signal.ITIMER_PROF, PERIOD_S, PERIOD_S)

    def sample(self, number: int, frame: FrameType | None) -> None:
        if self.busy:
            return
        self.busy, now_s, names = True, time.thread_time(), []
        while frame:
            _, ours, file = frame.f_code.co_filename.rpartition(PACKAGE)
            if ours and "site-packages" not in file:  # a checkout called mqrl may hold the libraries too
                names.append(f"{file}:{frame.f_code.co_name}")
            frame = frame.f_back
        # Weighted by time, since the signals that come during one long call into C arrive as one.
        self.stacks[";".join(reversed(names))] += now_s - self.last_s
        if time.monotonic() > self.written_at + WRITE_EVERY_S:
            self.write()
        self.last_s = time.thread_time()
        self.own_s, self.busy = self.own_s + self.last_s - now_s, False

    def write(self) -> None:

        helpers = {t.native_id: t.name for t in threading.enumerate() if t is not threading.main_thread()}
        for thread in psutil.Process().threads():
            if thread.id in helpers:
                self.threads[thread.id] = (
                    f"thread {helpers[thread.id]}",
                    thread.user_time + thread.system_time,
                )
        spent = self.stacks.copy()
        for name, seconds in self.threads.values():
            spent[name] += seconds
        spent["native threads"] = time.process_time() - self.own_s - spent.total()
        draft = self.file.with_suffix(".new")
        draft.write_text(json.dumps(spent))
        draft.replace(self.file)
        self.written_at = time.monotonic()


Sampler()
os.register_at_fork(after_in_child=Sampler)
