"""Plays an environment at random for `mqrl check`, in a process that may crash or hang."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqrl.acting.random_actor import RandomActor
from mqrl.acting.roster import listed
from mqrl.acting.seats import Episode, decide
from mqrl.config.settings import Config
from mqrl.envs.batch import EnvBatch, Misbehaved
from mqrl.envs.make import copies_in_a_collector, make_batch
from mqrl.envs.table import Tables
from mqrl.roles.checks.findings import Finding, failed, ok, warning
from mqrl.roles.watchdog import Watchdog
from mqrl.run.patience import Patience
from mqrl.wire.spaces import Leaf

COPIES = 2  # enough to find copies that fight over a port or a file
MAX_STEPS, MAX_S = 2000, 5.0
REPEATED_STEPS = 50


def answer(orders: dict[str, Any], patience: Patience) -> dict[str, Any]:
    config = Config.from_stored(orders["config"])
    watchdog, count = Watchdog(config.collector.step_timeout_s), min(COPIES, config.collector.envs)
    with (
        watchdog.watching(),
        closing(make_batch(config, count, orders["slot"], on_progress=watchdog.progress)) as envs,
    ):
        findings = examine_tables(envs, patience) if isinstance(envs, Tables) else examine(envs, patience)
        return {
            "findings": findings,
            "spaces": envs.spec.to_json(),
            "envs": copies_in_a_collector(config, envs),
        }


def examine(envs: EnvBatch, patience: Patience) -> list[Finding]:
    envs.reset(0)
    spec = envs.spec
    found = [ok("spaces", f"observations {spec.observation!s:.300}, actions {spec.action!s:.300}")]
    tally = _Tally(envs)
    try:
        deadline = time.monotonic() + MAX_S
        for moment in _random_play(envs, patience):
            tally.add(moment)
            if tally.steps >= MAX_STEPS or (tally.steps > 1 and time.monotonic() > deadline):
                break
        again = zip(tally.opening, _random_play(envs, patience), strict=False)
        differs = next((n for n, (digest, moment) in enumerate(again) if digest != moment.digest), None)
    except Misbehaved as error:
        return [*found, failed("steps", f"Step {tally.steps + 1}: {error}")]
    return [*found, *tally.findings(), _seeding(differs)]


def examine_tables(envs: Tables, patience: Patience) -> list[Finding]:
    envs.reset(0)
    names, specs, rng = list(envs.spec.agents), list(envs.spec.agents.values()), np.random.default_rng(0)
    kinds = defaultdict(list)
    for name, spec in zip(names, specs, strict=True):
        kinds[f"observations {spec.observation!s:.200}, actions {spec.action!s:.200}"].append(name)
    found = [ok("spaces", f"{listed(agents)}: {kind}") for kind, agents in list(kinds.items())[:8]]
    actors, table = [RandomActor(spec, rng) for spec in specs], envs.tables[0]
    steps, returns, deadline = 0, [], time.monotonic() + MAX_S
    try:
        episode = Episode(table, table.reset())
        while steps < MAX_STEPS and (steps < 2 or time.monotonic() < deadline):
            patience.sleep(0)
            envs.on_progress()
            steps += 1
            moves = episode.step({n: decide(actors[n], [episode.seats[n]])[0] for n in episode.to_move})
            for agent, move in moves.items():
                leaves = (
                    ()
                    if envs.spec.game
                    else zip(specs[agent].observation.leaves, move.sight.obs, strict=True)
                )
                faults = [fault for leaf, values in leaves if (fault := _outside(leaf, values))]
                faults += (
                    [] if np.isfinite(move.reward) else [f"reward is {move.reward}. Return finite rewards."]
                )
                if faults:
                    raise Misbehaved(f"Agent {names[agent]!r}'s {faults[0]}")
            if not episode.to_move:
                returns.append(episode.mean_return(range(len(names))) or 0.0)
                episode = Episode(table, table.reset())
        twice = zip(_opening(envs, patience), _opening(envs, patience), strict=False)
        differs = next((n for n, (first, second) in enumerate(twice) if first != second), None)
    except Misbehaved as error:
        return [*found, failed("steps", f"Step {steps}: {error}")]
    how = "taking turns" if envs.spec.turn_based else "moving at once"
    found.append(ok("steps", f"{steps:,} with random legal actions, {len(names)} agents {how}"))
    episodes = (
        ok("episodes", f"{len(returns):,} ended; random play scores {np.mean(returns):.4g} an agent")
        if returns
        else warning("episodes", f"None ended in {steps:,} steps, and no return shows until one does.")
    )
    return [*found, episodes, _seeding(differs, "seed your generator with `seed`")]


def _opening(envs: Tables, patience: Patience) -> list[int]:
    """A digest of the reset and of each of the first steps, with the same seed and draws each time."""
    table, rng, deadline = envs.tables[0], np.random.default_rng(0), time.monotonic() + MAX_S / 2
    actors, episode = (
        [RandomActor(spec, rng) for spec in envs.spec.agents.values()],
        Episode(table, table.reset(0)),
    )
    digests: list[int] = []
    while True:
        seen = [(s.total, s.sight and tuple(leaf.tobytes() for leaf in s.sight.obs)) for s in episode.seats]
        digests.append(hash(tuple(seen)))
        if not episode.to_move or episode.length == REPEATED_STEPS or time.monotonic() > deadline:
            return digests
        patience.sleep(0)
        envs.on_progress()
        episode.step({n: decide(actors[n], [episode.seats[n]])[0] for n in episode.to_move})


@dataclass(frozen=True)
class _Moment:
    """A reset, or a step."""

    obs: list[np.ndarray]
    mask: np.ndarray | None
    final: Sequence[list[np.ndarray]] = ()
    reward: np.ndarray | None = None
    ended: np.ndarray | None = None
    seconds: float = 0.0

    @property
    def digest(self) -> int:
        return hash(tuple(a.tobytes() for a in [*self.obs, self.reward, self.ended] if a is not None))


def _random_play(envs: EnvBatch, patience: Patience) -> Iterator[_Moment]:
    """The same seed and the same draws each time."""
    actor = RandomActor(envs.spec, np.random.default_rng(0))
    moment, state = _Moment(*envs.reset(0)), actor.blank_state(envs.count)
    while True:
        yield moment
        patience.sleep(0)
        action = actor.act(moment.obs, moment.mask, state).action
        started = time.perf_counter()
        step = envs.step(action)
        seconds = time.perf_counter() - started
        moment = _Moment(
            step.obs, step.mask, step.final, step.reward, step.terminated | step.truncated, seconds
        )


class _Tally:
    def __init__(self, envs: EnvBatch) -> None:
        self.steps = 0  # of each copy
        self.opening: list[int] = []
        self._spec, self._count = envs.spec, envs.count
        self._seconds = 0.0
        self._faults: dict[str, str] = {}  # the first of each kind
        self._first: list[np.ndarray] = []
        self._obs_varies = False
        self._rewards: set[float] = set()
        self._running, self._returns = np.zeros(envs.count), list[float]()
        self._legal: list[float] = []

    def add(self, moment: _Moment) -> None:
        if len(self.opening) <= REPEATED_STEPS:
            self.opening.append(moment.digest)
        self._seconds += moment.seconds
        if moment.reward is not None and moment.ended is not None:
            self.steps += 1
            if not np.isfinite(moment.reward).all():
                bad = moment.reward[~np.isfinite(moment.reward)][0]
                self._fault("rewards", f"the reward is {bad}. Return finite rewards.")
            else:
                self._rewards.update(moment.reward.tolist())
                self._running += moment.reward
            self._returns += self._running[moment.ended].tolist()
            self._running[moment.ended] = 0
        for obs in [moment.obs, *moment.final]:
            for leaf, values in zip(self._spec.observation.leaves, obs, strict=True):
                if fault := _outside(leaf, values):
                    self._fault("observations", fault)
        self._first = self._first or [values.copy() for values in moment.obs]
        self._obs_varies = self._obs_varies or not all(map(np.array_equal, self._first, moment.obs))
        if moment.mask is not None:
            self._legal.append(float(moment.mask.mean()))

    def findings(self) -> list[Finding]:
        total = self.steps * self._count
        speed = total / max(self._seconds, 1e-9)
        rate = f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
        copies = f"{self._count} copies" if self._count > 1 else "one copy"
        found = [
            ok("steps", f"{total:,} with random legal actions, in {copies}: {rate} a second"),
            self._observations(),
            self._reward(),
            self._episodes(),
        ]
        if self._legal:
            legal = f"{np.mean(self._legal):.0%} of the options are legal, on average"
            found.append(ok("masks", f"in the {self._spec.mask_in}, and never empty; {legal}"))
        return found

    def _fault(self, name: str, text: str) -> None:
        self._faults.setdefault(name, f"{f'At step {self.steps}' if self.steps else 'After reset'}, {text}")

    def _observations(self) -> Finding:
        if fault := self._faults.get("observations"):
            return failed("observations", fault)
        if not self._obs_varies:
            fix = "Return the new state from step(), in the dtype that the space declares."
            return warning("observations", f"They never changed. {fix}")
        return ok("observations", "finite, and inside their space")

    def _reward(self) -> Finding:
        if fault := self._faults.get("rewards"):
            return failed("rewards", fault)
        if self._rewards == {0}:
            fix = "Learning starts only once it is, so consider rewarding progress."
            return warning("rewards", f"Random play was never rewarded. {fix}")
        return ok(
            "rewards", f"one finite number a step, from {min(self._rewards):.4g} to {max(self._rewards):.4g}"
        )

    def _episodes(self) -> Finding:
        if self._returns:
            return ok(
                "episodes", f"{len(self._returns):,} ended; random play scores {np.mean(self._returns):.4g}"
            )
        return warning(
            "episodes",
            f"None ended in {self.steps:,} steps, and no return shows until one does. If they never end, "
            'set env.wrappers = [{name = "TimeLimit", kwargs = {max_episode_steps = 1000}}].',
        )


def _outside(leaf: Leaf, values: np.ndarray) -> str | None:
    rows = values.reshape(-1, leaf.size)
    low, high = leaf.low, leaf.high
    if rows.dtype.kind == "f":  # rounded as the values were, or one on the edge would fall out
        with np.errstate(over="ignore"):
            low, high = low.astype(rows.dtype), high.astype(rows.dtype)
    bad = ~np.isfinite(rows) | (rows < low) | (rows > high)
    if not bad.any():
        return None
    row, column = np.argwhere(bad)[0]
    where = "".join(f"[{key!r}]" for key in leaf.path)
    where += str([int(n) for n in np.unravel_index(column, leaf.shape)]) if leaf.shape else ""
    if not np.isfinite(value := rows[row, column]):
        return f"observation{where} is {value}. Return finite observations."
    bounds = f"[{low[column]:g}, {high[column]:g}]"
    return f"observation{where} is {float(value):g}, outside {bounds}. Widen observation_space, or clip it."


def _seeding(
    differs: int | None, fix: str = "call super().reset(seed=seed), draw from self.np_random,"
) -> Finding:
    if differs is None:
        return ok("seeding", "the same seed and actions give the same episode")
    return warning(
        "seeding",
        f"The same seed and actions gave another {f'step {differs}' if differs else 'first observation'}, so "
        f"scores will not repeat. In reset(), {fix} and clear all state.",
    )
