"""Whether copies of an environment can share a process: a copy must play beside another as it does alone."""

import contextlib
import itertools
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mqrl.checks.random_play import random_play, seed_globals
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch

Make = Callable[[int], EnvBatch | MultiAgentBatch]  # copy 0 or copy 1

LEAST_STEPS = 10  # that must be compared
_NO_STATE = ("gymnasium.", "logging")  # spaces and loggers keep caches


class Sharing(NamedTuple):
    apart: str | None  # why each copy needs a process of its own
    repeats: bool | None = None  # whether the same seed and actions give the same steps, if that is known
    proven: bool = False  # that they cannot share one, as opposed to its not being seen that they can


def try_sharing(make: Make, alone: list[int], *, rewards_vary: bool, deadline: float) -> Sharing:
    """`alone` has the digests of `random_play` with seed 0, in a copy that has since been closed."""
    if len(alone) <= LEAST_STEPS:
        return Sharing("its steps are too slow to tell whether copies disturb each other")
    before = _global_state()
    if _beside_another(make, len(alone)) != alone:
        # One wild value is enough for a difference, so both are played once more.
        if time.monotonic() > deadline:
            return Sharing("a copy played differently beside another")
        again = replayed(make, len(alone))
        if _beside_another(make, len(alone)) != again:
            if again == alone:
                return Sharing("copies disturb each other", True, proven=True)
            return Sharing(
                "the same seed gives other steps, so there is no telling whether copies disturb each other",
                False,
            )
    # Play that earned nothing new says nothing of a goal that the copies might share.
    if not rewards_vary and (
        changed := [name for name, was in _global_state().items() if before.get(name) != was]
    ):
        return Sharing(
            f"its steps change the global {changed[0]}, through which copies may disturb each other", True
        )
    return Sharing(None, True)


def replayed(make: Make, moments: int) -> list[int]:
    """The digests of a new copy, alone."""
    with _made(make, 0) as envs:
        return [moment.digest for moment in itertools.islice(random_play(envs, 0), moments)]


def _beside_another(make: Make, moments: int) -> list[int]:
    with _made(make, 0) as first, _made(make, 1) as second:
        digests, other = [], random_play(second, 1)
        for moment in itertools.islice(random_play(first, 0), moments):
            digests.append(moment.digest)
            next(other)
        return digests


def _made(make: Make, copy: int) -> contextlib.closing[EnvBatch | MultiAgentBatch]:
    seed_globals(copy)
    return contextlib.closing(make(copy))


def _global_state() -> dict[str, int]:
    """A digest of each variable of the user's own modules, and of their classes."""
    state: dict[str, int] = {}
    for module in _own_modules():
        classes = {f"{name}.": own for name, own in vars(module).items() if isinstance(own, type)}
        for prefix, owner in {"": module, **classes}.items():
            state |= {
                prefix + name: _digest(v) for name, v in vars(owner).items() if not name.startswith("__")
            }
    return state


def _own_modules() -> Iterator[ModuleType]:
    libraries = (
        *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
        str(Path(__file__).parents[1]) + "/",
    )
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(libraries):
            yield module


def _digest(value: Any, depth: int = 3) -> int:
    if isinstance(value, np.ndarray):
        return hash(value.flat[:100_000].tobytes())
    if isinstance(value, int | float | str | bytes | np.generic):
        return hash(repr(value))
    if (
        not depth
        or callable(value)
        or isinstance(value, ModuleType)
        or type(value).__module__.startswith(_NO_STATE)
    ):
        return 0
    if isinstance(value, list | tuple | set):
        items: Any = value
    else:
        items = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items()
        depth += 1  # an item is a tuple
    return hash(tuple(_digest(item, depth - 1) for item in itertools.islice(items, 1000)))
