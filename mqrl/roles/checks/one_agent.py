"""Plays an environment of one agent at random, and says what is wrong with it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mqrl.acting.random_actor import RandomActor
from mqrl.envs.batch import EnvBatch, Misbehaved
from mqrl.roles.checks.findings import Finding, failed, ok, warning
from mqrl.roles.checks.trial import MAX_S, MAX_STEPS, REPEATED_STEPS, outside_its_space, seeding
from mqrl.run.patience import Patience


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
    return [*found, *tally.findings(), seeding(differs)]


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
                if fault := outside_its_space(leaf, values):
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
