"""Tries an environment, before a run is recorded and for `mqrl check`. Its process may crash or hang.

It gives an answer before each thing that might end it, and the supervisor takes the last one that came.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from mqrl.algorithms import algorithm_of
from mqrl.checks.findings import Finding, failed, ok, warning
from mqrl.checks.random_play import Tally, random_play, seed_globals
from mqrl.checks.sharing import Sharing, replayed, try_sharing
from mqrl.config.settings import Config
from mqrl.envs.batch import EnvBatch, Misbehaved
from mqrl.envs.make import copies_in_a_collector, is_well_known, make_batch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.vector import VectorBatch
from mqrl.run.configure import stored_config
from mqrl.run.retry import Retrier
from mqrl.run.watchdog import Watchdog
from mqrl.wire.spaces import EnvSpec

BRIEF = 200, 1.5  # the most steps and seconds of a play, before a run
THOROUGH = 2000, 5.0  # and for `mqrl check`, whose sharing trial is still the brief one
LIMIT_S = 10.0  # for the first play, and again for the sharing trial, beside the time to make its copies

Answer = dict[str, Any]


def answers(orders: dict[str, Any], retrier: Retrier) -> Iterator[tuple[Answer | None, float]]:
    """Each comes with the seconds for which the next is worth waiting. None takes the last back."""
    config, thorough = stored_config(orders["config"]), orders.get("thorough", False)
    watchdog = Watchdog(config.collector.step_timeout_s)

    def make(copy: int) -> EnvBatch | MultiAgentBatch:
        count, slot = config.collector.envs, orders.get("slot", 0)
        return make_batch(config, count, slot, sample=True, first=copy, on_progress=watchdog.progress)

    with watchdog.watching():
        known = is_well_known(config)  # which imports the target, so that seeding and timing come after that
        started = time.monotonic()
        seed_globals(0)
        with closing(make(0)) as envs:
            moments = random_play(envs, 0)
            opening = next(moments)
            making_s, tally = time.monotonic() - started, Tally(envs.spec, envs.count)
            tally.add(opening)
            shares = not (known or isinstance(envs, VectorBatch) or envs.spec.game)
            shares = shares and config.collector.vector == "auto" and config.collector.envs > 1
            found: Answer = {"spaces": envs.spec.to_json(), "envs": copies_in_a_collector(config, envs)}
            found["weights"] = _weights(config, envs.spec) if algorithm_of(config).sends_gradients else 0
            found["vectorized"] = isinstance(envs, VectorBatch)

            def answer(apart: str | None = None, *findings: Finding) -> Answer:
                return found | _summary(tally) | {"apart": apart, "findings": [*tally.spaces(), *findings]}

            if known and not thorough:
                yield answer(), LIMIT_S
                return
            if not thorough:  # collectors bear a simulator that fails now and then, so this must too
                yield answer("it crashed or stalled in the probe's play" if shares else None), LIMIT_S
            brief, (most, seconds) = 1, THOROUGH if thorough else BRIEF
            started = time.monotonic()
            try:
                while tally.steps < most and (
                    tally.steps < 1 + thorough or time.monotonic() < started + seconds
                ):
                    tally.add(next(moments))
                    brief += tally.steps <= BRIEF[0] and time.monotonic() < started + BRIEF[1]
            except Exception as error:
                if thorough and isinstance(error, Misbehaved):
                    yield answer(None, failed("steps", f"Step {tally.steps + 1}: {error}")), LIMIT_S
                elif thorough or not tally.steps:  # one that cannot take a single step will never train
                    yield None, LIMIT_S
                    raise
                else:
                    yield (
                        answer(
                            f"step {tally.steps + 1} of the probe failed ({error!r:.200})" if shares else None
                        ),
                        LIMIT_S,
                    )
                return

        played, alone, verdict = tally.findings(), tally.digests[:brief], Sharing(None)
        if shares:
            wait_s, why = LIMIT_S + 5 * making_s, "a second copy in the same process crashed or hung"
            yield answer(why, *played, _sharing(why, sure=False)), wait_s
            try:
                deadline = time.monotonic() + LIMIT_S / 3 + 2 * making_s
                verdict = try_sharing(make, alone, rewards_vary=len(tally.rewards) > 1, deadline=deadline)
                played.append(_sharing(verdict.apart))
            except Exception as error:
                verdict = Sharing(f"a second copy in the same process failed ({error!r:.200})")
                played.append(_sharing(verdict.apart, sure=False))
        found["proven"] = verdict.proven
        yield answer(verdict.apart, *played), LIMIT_S + 2 * making_s
        if thorough:
            repeats = replayed(make, brief) == alone if verdict.repeats is None else verdict.repeats
            yield answer(verdict.apart, *played, _seeding(repeats)), LIMIT_S


def _summary(tally: Tally) -> Answer:
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {
        "imported": sorted({file for file in modules if isinstance(file, str)}),
        "steps": tally.steps,
        "step_s": tally.step_s,
        "faults": list(tally.faults.values()),
        "unfit": tally.unfit,
        "unfit_share": tally.unfit_share,
    }


def _sharing(apart: str | None, *, sure: bool = True) -> Finding:
    if apart is None:
        return ok("copies", "two in one process do not disturb each other")
    if sure:
        return ok("copies", f"each gets a process of its own, as {apart}")
    fix = "If copies need a port or a folder each, let the factory take `index`."
    return warning("copies", f"Each gets a process of its own, as {apart}. {fix}")


def _seeding(repeats: bool) -> Finding:
    if repeats:
        return ok("seeding", "the same seed and actions give the same episode")
    return warning(
        "seeding",
        "The same seed and actions gave other steps, so scores will not repeat. In reset(), call "
        "super().reset(seed=seed) or seed your own generator, draw from that, and clear all state.",
    )


def _weights(config: Config, spec: EnvSpec) -> int:
    """The length of a gradient, which sets the size of a segment."""
    algorithm = algorithm_of(config)
    network = algorithm.make_network(algorithm.network_spec(spec))
    return sum(tensor.numel() for tensor in network.parameters() if tensor.requires_grad)
