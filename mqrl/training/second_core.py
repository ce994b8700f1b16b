"""Runs one part of a gradient step on a second core, while the caller runs another.

A small network's products are too short for torch to divide between threads, but whole passes can run side
by side, since torch lets go of the interpreter's lock. The parts must only read what they share. Their
results then do not depend on whether a second core was used.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from mqrl.config.settings import Config
from mqrl.training.host import usable_cores

T = TypeVar("T")

# Weights times samples. Below this, the two threads lose as much in waiting for the lock as they gain.
LEAST_WORK = 4_000_000


def pays(config: Config, device: torch.device, work: int) -> bool:
    """Returns whether a step of so much `work`, in weights times samples, should use a second core."""
    alone = config.learner.threads is None and torch.get_num_threads() == 1
    return device.type == "cpu" and alone and work >= LEAST_WORK and usable_cores() > 1


def start(part: Callable[[], T]) -> Callable[[], T]:
    """Starts the part on the second core. Returns a function that waits for its result."""
    return _thread().submit(part).result


def finish(part: Callable[[], T]) -> Callable[[], T]:
    """Stands in for `start` where there is no second core, and runs the part at once."""
    result = part()
    return lambda: result


@functools.cache
def _thread() -> ThreadPoolExecutor:
    # The maths library counts its threads apart for each of ours.
    return ThreadPoolExecutor(1, "second core", torch.set_num_threads, (1,))
