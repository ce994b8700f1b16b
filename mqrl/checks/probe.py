"""Probes an environment, before a run is recorded and for `mqrl check`.

It plays one copy at random. Then it tries whether copies can share a process, for which a copy must play
beside another just as it does alone.

The environment may crash or hang this process. So the probe gives an answer before each stage that might end
it, and the supervisor takes the last one that came.
"""

import itertools
import math
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mqrl.algorithms import algorithm_of
from mqrl.checks.findings import Finding, failed, ok, warning
from mqrl.checks.goals import look_for_goals, try_goals
from mqrl.checks.info import InfoSummary
from mqrl.checks.random_play import PlaySummary, random_play, seed_globals
from mqrl.config.fingerprint import Fingerprint
from mqrl.config.objects import label_of, objects_in_use
from mqrl.config.settings import Config
from mqrl.envs.batch import EnvBatch, Misbehaved
from mqrl.envs.make import copies_in_a_collector, has_own_size, is_well_known, make_batch, takes_index
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.vector import VectorBatch
from mqrl.run.configure import stored_config
from mqrl.run.retry import Retrier
from mqrl.run.watchdog import Watchdog
from mqrl.training.host import free_memory, usage
from mqrl.wire.spaces import EnvSpec

BRIEF = 200, 1.5  # the most steps and seconds of a play, before a run
THOROUGH = 2000, 5.0  # and for `mqrl check`, whose sharing trial is still the brief one
LIMIT_S = 10.0  # for the first play, and again for the sharing trial, beside the time to make its copies
LEAST_STEPS = 10  # that the sharing trial must compare
TIMED_AFTER = 1, 8  # the steps after which it answers, so that a crash leaves their cost known
QUICK_S = 5e-4  # a quicker step is too short to measure, and is taken to fill a core
PROCESS_S = 2.5e-4  # of CPU time, for a step to reach its process and come back
PROCESS_BYTES = 10_000_000  # beside the environment, in a process that shares its libraries
MEMORY_SHARE = 0.25  # of what is free, for the copies of one worker
_NO_STATE = ("gymnasium.", "logging")  # spaces and loggers keep caches

Answer = dict[str, Any]
Make = Callable[[int], EnvBatch | MultiAgentBatch]  # makes copy 0 or copy 1


def answers(request: dict[str, Any], retrier: Retrier) -> Iterator[tuple[Answer | None, float]]:
    """Yields ever fuller answers, each with the seconds for which the next is worth waiting.

    An answer of None withdraws the one before it.
    """
    config, thorough = stored_config(request["config"]), request.get("thorough", False)
    debug = request.get("debug", False)
    watchdog = Watchdog(math.inf if debug else config.collector.step_timeout_s)

    def make(copy: int) -> EnvBatch | MultiAgentBatch:
        count, slot = config.collector.envs, request.get("slot", 0)
        return make_batch(config, count, slot, sample=True, first=copy, on_progress=watchdog.progress)

    with watchdog.watching():
        known = is_well_known(config)  # which imports the target, so that seeding and timing come after that
        started, meter = time.monotonic(), _Meter(timed=not known)
        seed_globals(0)
        with closing(make(0)) as envs:
            timesteps, info = random_play(envs, 0), InfoSummary(config)
            envs.info.on_info = info.add if thorough else None
            opening = next(timesteps)
            making_s, summary = time.monotonic() - started, PlaySummary(envs.spec, envs.count)
            summary.add(opening)
            needs_trial = not (known or isinstance(envs, VectorBatch) or envs.spec.game)
            needs_trial = needs_trial and config.collector.vector == "auto" and config.collector.envs > 1
            found: Answer = {"spaces": envs.spec.to_json(), "envs": copies_in_a_collector(config, envs)}
            found["fixes_envs"] = has_own_size(config, envs)
            found["weights"] = _weights(config, envs.spec) if algorithm_of(config).sends_gradients else 0
            found["vectorized"] = isinstance(envs, VectorBatch)
            found["takes_index"] = not known and takes_index(config)
            goals = look_for_goals(envs) if request.get("goals", True) else None
            meter.begin_play()

            def answer(apart: str | None = None, *findings: Finding) -> Answer:
                return (
                    found
                    | _measurements(summary)
                    | meter.figures
                    # A first step that never ends counts as one that takes all the time allowed.
                    | {"usual_step_s": None if known else summary.usual_step_s or [LIMIT_S, 0.0]}
                    | {"apart": apart, "findings": [*summary.spaces(), *findings]}
                    | {"goals": goals and goals.for_the_run()}
                )

            if known and not thorough:
                yield answer(), LIMIT_S
                return
            cut_short = "it crashed or stalled in the probe's play" if needs_trial else None
            if not thorough:  # collectors bear a simulator that fails now and then, so this must too
                yield answer(cut_short), LIMIT_S
            brief = 1  # the timesteps that a brief play would have had
            most, seconds = THOROUGH if thorough else BRIEF
            started = time.monotonic()
            try:
                while summary.steps < most and (summary.steps < 2 or time.monotonic() < started + seconds):
                    summary.add(next(timesteps))
                    brief += summary.steps <= BRIEF[0] and time.monotonic() < started + BRIEF[1]
                    if not thorough and summary.steps in TIMED_AFTER:
                        if summary.step_s[0] >= QUICK_S:
                            meter.read(summary)
                        yield answer(cut_short), LIMIT_S
            except Exception as error:
                if thorough and isinstance(error, Misbehaved):
                    yield answer(None, failed("steps", f"Step {summary.steps + 1}: {error}")), LIMIT_S
                elif thorough or debug or not summary.steps:  # one that cannot take a step will never train
                    yield None, LIMIT_S
                    raise
                else:
                    why = f"step {summary.steps + 1} of the probe failed ({error!r:.200})"
                    yield answer(why if needs_trial else None), LIMIT_S
                return
            meter.read(summary)
            if goals and not goals.obstacle:
                if not thorough:
                    yield answer(cut_short), LIMIT_S
                goals = try_goals(envs, most, seconds)

        played, alone, verdict = summary.findings(), summary.digests[:brief], Sharing(None)
        played += info.findings() if thorough else []
        played += goals.findings if goals else ()
        if needs_trial:
            wait_s, why = LIMIT_S + 5 * making_s, "a second copy in the same process crashed or hung"
            yield answer(why, *played, _sharing(why, sure=False)), wait_s
            try:
                deadline = time.monotonic() + LIMIT_S / 3 + 2 * making_s
                verdict = try_sharing(make, alone, rewards_vary=len(summary.rewards) > 1, deadline=deadline)
                played.append(_sharing(verdict.apart))
            except Exception as error:
                verdict = Sharing(f"a second copy in the same process failed ({error!r:.200})")
                played.append(_sharing(verdict.apart, sure=False))
        found["proven"] = verdict.proven
        yield answer(verdict.apart, *played), LIMIT_S + 2 * making_s
        if thorough:
            repeats = _play_alone(make, brief) == alone if verdict.repeats is None else verdict.repeats
            yield answer(verdict.apart, *played, _seeding(repeats)), LIMIT_S


class _Meter:
    """Measures the cores and the memory that a copy takes, with the programs that it starts."""

    def __init__(self, *, timed: bool) -> None:
        self.figures: Answer = {"load": 1.0, "fit_in_memory": 1} if timed else {}
        self._empty = self._made = timed and usage(os.getpid(), memory=True)

    def begin_play(self) -> None:
        self._made, self._own_s = self._made and usage(os.getpid()), time.process_time()

    def read(self, summary: PlaySummary) -> None:
        if not (self._empty and self._made):
            return
        own_s, now = time.process_time() - self._own_s, usage(os.getpid(), memory=True)
        wall_s, cpu_s = (summary.steps * seconds for seconds in summary.step_s)
        programs_s = max(now.cpu_s - self._made.cpu_s - own_s, 0)
        busy_s = cpu_s + programs_s + summary.steps * PROCESS_S
        # The wait for a core on a busy host is no part of a step, though the clock counts it.
        load = busy_s / max(wall_s - (now.queued_s - self._made.queued_s), busy_s)
        each = max(now.memory - self._empty.memory, 0) + PROCESS_BYTES
        self.figures = {
            "load": round(load, 4) if summary.step_s[0] >= QUICK_S else 1.0,
            "fit_in_memory": max(int(MEMORY_SHARE * free_memory() / each), 1),
        }


def _measurements(summary: PlaySummary) -> Answer:
    """Returns the part of an answer that tells what the play cost, imported and found wrong."""
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {
        "imported": sorted({file for file in modules if isinstance(file, str)}),
        "steps": summary.steps,
        "step_s": summary.step_s,
        "faults": list(summary.faults.values()),
        "unfit": summary.unfit,
        "unfit_share": summary.unfit_share,
    }


def _sharing(apart: str | None, *, sure: bool = True) -> Finding:
    """Returns the finding on sharing a process. It is a warning unless the trial ran to its end."""
    if apart is None:
        return ok("copies", "two in one process do not disturb each other")
    if sure:
        return ok("copies", f"each gets a process of its own, as {apart}")
    fix = "If copies need a port or a folder each, let the factory take `index`."
    return warning("copies", f"Each gets a process of its own, as {apart}. {fix}")


def _seeding(repeats: bool) -> Finding:
    """Returns the finding on whether a seed repeats its episode."""
    if repeats:
        return ok("seeding", "the same seed and actions give the same episode")
    return warning(
        "seeding",
        "The same seed and actions gave other steps, so scores will not repeat. In reset(), call "
        "super().reset(seed=seed) or seed your own generator, draw from that, and clear all state.",
    )


def _weights(config: Config, spec: EnvSpec) -> int:
    """Returns the length of the network's gradient, which sets the size of a segment that carries one."""
    algorithm = algorithm_of(config)
    network = algorithm.make_network(algorithm.network_spec(spec))
    return sum(tensor.numel() for tensor in network.parameters() if tensor.requires_grad)


class Sharing(NamedTuple):
    """The verdict on whether copies of an environment can share a process."""

    apart: str | None  # why each copy needs a process of its own
    repeats: bool | None = None  # whether the same seed and actions give the same steps, if that is known
    proven: bool = False  # true if they were seen to disturb each other, false if it is only suspected


def try_sharing(make: Make, alone: list[int], *, rewards_vary: bool, deadline: float) -> Sharing:
    """Plays a copy beside another, and compares its steps with those that it took alone.

    `alone` has the digests of `random_play` with seed 0, in a copy that has since been closed.
    """
    if len(alone) <= LEAST_STEPS:
        return Sharing("its steps are too slow to tell whether copies disturb each other")
    before = _global_state()
    if _play_beside_another(make, len(alone)) != alone:
        # One wild value is enough for a difference, so both are played once more.
        if time.monotonic() > deadline:
            return Sharing("a copy played differently beside another")
        again = _play_alone(make, len(alone))
        if _play_beside_another(make, len(alone)) != again:
            if again == alone:
                return Sharing("copies disturb each other", True, proven=True)
            why = "the same seed gives other steps, so there is no telling whether copies disturb each other"
            return Sharing(why, False)
    # Where rewards never varied, the play says nothing of a goal that the copies might share.
    after = {} if rewards_vary else _global_state()
    if changed := [name for name, digest in after.items() if before.get(name) != digest]:
        why = f"its steps change the global {changed[0]}, through which copies may disturb each other"
        return Sharing(why, True)
    return Sharing(None, True)


def _play_alone(make: Make, count: int) -> list[int]:
    """Returns the digests of a new copy's first timesteps."""
    with _new_copy(make, 0) as envs:
        return [timestep.digest for timestep in itertools.islice(random_play(envs, 0), count)]


def _play_beside_another(make: Make, count: int) -> list[int]:
    """Returns the same digests, with a second copy stepping in between."""
    with _new_copy(make, 0) as first, _new_copy(make, 1) as second:
        digests, other = [], random_play(second, 1)
        for timestep in itertools.islice(random_play(first, 0), count):
            digests.append(timestep.digest)
            next(other)
        return digests


def _new_copy(make: Make, copy: int) -> closing[EnvBatch | MultiAgentBatch]:
    seed_globals(copy)
    return closing(make(copy))


def _global_state() -> dict[str, int]:
    """Returns a digest of each variable of the user's own modules, of their classes, and of any objects."""
    state = {f"state of {label_of(n)}": hash(Fingerprint(own).digest) for n, own in objects_in_use().items()}
    for module in _own_modules():
        classes = {f"{name}.": own for name, own in vars(module).items() if isinstance(own, type)}
        for prefix, owner in {"": module, **classes}.items():
            state |= {
                prefix + name: _digest(v) for name, v in vars(owner).items() if not name.startswith("__")
            }
    return state


def _own_modules() -> Iterator[ModuleType]:
    """Yields the imported modules that are neither mqrl's nor an installed library's."""
    libraries = (
        *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
        str(Path(__file__).parents[1]) + "/",
    )
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(libraries):
            yield module


def _digest(value: Any, depth: int = 3) -> int:
    """Returns a hash of a value's data, as far as `depth` levels down."""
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
