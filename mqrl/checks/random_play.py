"""Plays an environment with random legal actions, repeatably, and sums up its speed and its faults."""

import math
import os
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mqrl.acting.actor import RandomActor
from mqrl.checks.findings import Finding, failed, ok, warning
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.multiagent.episode import MultiAgentEpisode, choose_actions
from mqrl.multiagent.mapping import listed
from mqrl.training.host import seconds_queued
from mqrl.wire.spaces import EnvSpec

Seconds = tuple[float, float, float]  # on the clock, of CPU time, and of waiting for a core


class Observations(NamedTuple):
    """Observations of one agent, or of all the copies of a vector environment."""

    agent: str | None
    spec: EnvSpec
    obs: Sequence[np.ndarray]
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class Timestep:
    """What a reset or a step gave. Its arrays are good until the next one."""

    observations: list[Observations]
    rewards: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)  # of the episodes that it ended
    seconds: Seconds = (0.0, 0.0, 0.0)  # that the step took

    @property
    def digest(self) -> int:
        """A hash of all that it holds but the timing, by which two plays are compared."""
        arrays = [array for own in self.observations for array in (*own.obs, own.mask) if array is not None]
        return hash((*(a.tobytes() for a in arrays), np.array(self.rewards).tobytes(), len(self.returns)))


def random_play(envs: EnvBatch | MultiAgentBatch, seed: int) -> Iterator[Timestep]:
    """Yields the reset, and then each step, without end.

    The global generators are seeded before each, so that a copy that draws from them gets the same numbers
    whatever another has drawn meanwhile.
    """
    seeds, rng = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
    timesteps = (
        _multi_agent(envs, seed, rng) if isinstance(envs, MultiAgentBatch) else _single_agent(envs, seed, rng)
    )
    while True:
        seed_globals(int(seeds.integers(2**32)))
        yield next(timesteps)


def seed_globals(seed: int) -> None:
    """Seeds the generators of Python and NumPy, and torch's if something has imported it."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _single_agent(envs: EnvBatch, seed: int, rng: np.random.Generator) -> Iterator[Timestep]:
    obs, mask = envs.reset(seed)
    spec, totals = envs.spec, np.zeros(envs.count)
    actor = RandomActor(spec, rng)
    yield Timestep([Observations(None, spec, obs, mask)])
    while True:
        action, started = actor.act(obs, mask, actor.blank_state(envs.count)).action, _clocks()
        step = envs.step(action)
        seconds, ended = _since(started), step.terminated | step.truncated
        obs, mask, totals = step.obs, step.mask, totals + np.nan_to_num(step.reward, posinf=0, neginf=0)
        finals = [Observations(None, spec, final[: len(obs)]) for final in step.final]
        yield Timestep(
            [Observations(None, spec, obs, mask), *finals],
            step.reward.tolist(),
            totals[ended].tolist(),
            seconds,
        )
        totals[ended] = 0


def _multi_agent(envs: MultiAgentBatch, seed: int, rng: np.random.Generator) -> Iterator[Timestep]:
    env = envs.copies[0]
    episode = MultiAgentEpisode(env, env.reset(seed))
    names, specs = list(env.spec.agents), list(env.spec.agents.values())
    actors = [RandomActor(spec, rng) for spec in specs]

    def waiting() -> list[Observations]:
        return [
            Observations(names[n], specs[n], *obs) for n in episode.to_move if (obs := episode.agents[n].obs)
        ]

    yield Timestep(waiting())
    while True:
        envs.on_progress()
        actions = {n: choose_actions(actors[n], [episode.agents[n]])[0] for n in episode.to_move}
        started = _clocks()
        moves, returns = episode.step(actions), []
        if not episode.to_move:
            returns = [episode.mean_return(range(len(names))) or 0.0]
            episode = MultiAgentEpisode(env, env.reset())
        seconds, ended = _since(started), {n: move.next_obs for n, move in moves.items() if move.done}
        finals = [Observations(names[n], specs[n], obs.leaves) for n, obs in ended.items() if obs]
        yield Timestep(waiting() + finals, [move.reward for move in moves.values()], returns, seconds)


def _clocks() -> Seconds:
    queued_s = seconds_queued(os.getpid())  # first, since reading it takes as long as a cheap step
    return time.perf_counter(), time.process_time(), queued_s


def _since(started: Seconds) -> Seconds:
    wall_s, cpu_s = time.perf_counter() - started[0], time.process_time() - started[1]
    return wall_s, cpu_s, seconds_queued(os.getpid()) - started[2]


class PlaySummary:
    """Collects timesteps, and reports what a step costs and what is wrong with the values.

    A value is unfit if a learner would refuse a segment that holds it.
    """

    def __init__(self, spec: EnvSpec, copies: int) -> None:
        self.steps = -1  # of each copy; the first timestep is the reset
        self.digests: list[int] = []
        self.faults: dict[str, str] = {}  # the first of each kind, with its fix
        self.unfit: str | None = None  # describes the first unfit value
        self.rewards: set[float] = set()
        self._unfit_steps = self._unfit_streaks = 0  # a streak lasts until a fit step, or an episode's end
        self._in_a_streak = False
        self._spec, self._copies = spec, copies
        self._seconds: list[Seconds] = []  # of each step
        self._ended: list[bool] = []  # whether it ended an episode, and so includes a reset
        self._distinct_obs: set[int] = set()
        self._returns: list[float] = []
        self._legal: list[float] = []

    @property
    def step_s(self) -> list[float]:
        """The seconds that one copy's step takes: on the clock, and of this process's CPU time."""
        seconds: list[float] = (np.sum(self._seconds, axis=0) / max(self.steps * self._copies, 1)).tolist()
        return seconds[:2]

    @property
    def usual_step_s(self) -> list[float] | None:
        """The same two figures without what a busy host or a first call adds, or None before any step.

        The wait for a core is left out. A busy host may also delay a simulator's own programs, so the clock's
        figure is a median. Steps that end an episode have a median of their own, since a reset may cost more
        than all the rest.
        """
        if self.steps < 1:
            return None
        first = min(self.steps, 2)  # the reset is no step, and the first step may compile or connect
        (wall, cpu, queued), ended = np.transpose(self._seconds[first:]), np.array(self._ended[first:])
        own = np.maximum(wall - queued, 0)
        wall_s = sum(np.median(own[kind]) * kind.mean() for kind in (ended, ~ended) if kind.any())
        cpu_s = np.minimum(cpu, wall).mean()
        return [float(seconds) / self._copies for seconds in (max(wall_s, cpu_s), cpu_s)]

    @property
    def unfit_share(self) -> float:
        """The share of steps with unfit values. It is 0 unless they came too often to be an accident."""
        if self.steps >= 10 and self._unfit_steps >= 0.9 * self.steps:
            return 1.0
        return self._unfit_streaks / (self.steps + 1) / self._copies if self._unfit_streaks >= 5 else 0.0

    def add(self, timestep: Timestep) -> None:
        self.steps += 1
        self.digests.append(timestep.digest)
        self._seconds.append(timestep.seconds)
        self._ended.append(bool(timestep.returns))
        self._returns += timestep.returns
        self.rewards.update(filter(math.isfinite, timestep.rewards))
        unfit = [
            self._fault("rewards", f"the reward is {reward}. Return finite rewards.")
            for reward in timestep.rewards
            if not abs(reward) <= np.finfo(np.float32).max
        ]
        for agent, spec, obs, mask in timestep.observations:
            self._distinct_obs.add(hash(tuple(leaf.tobytes() for leaf in obs)))
            self._legal += [] if mask is None else [float(mask.mean())]
            # A game's observations are mqrl's own work.
            for leaf, values in zip(spec.observation.leaves, () if self._spec.game else obs, strict=False):
                if outside := leaf.misfit(values, box_bounds=True):
                    misfit, whose = leaf.misfit(values), f"agent {agent!r}'s " if agent else ""
                    finite = np.isfinite(values).all()
                    fix = "Widen observation_space, or clip it." if finite else "Return finite observations."
                    text = self._fault("observations", f"{whose}{misfit or outside}. {fix}")
                    unfit += [text] if misfit else []
        self.unfit = self.unfit or next(iter(unfit), None)
        self._unfit_steps += bool(unfit)
        self._unfit_streaks += bool(unfit) and not self._in_a_streak
        self._in_a_streak = bool(unfit) and not timestep.returns

    def spaces(self) -> list[Finding]:
        """Returns a finding for each distinct pair of spaces, with the agents that have it."""
        kinds = defaultdict(list)
        for name, spec in (self._spec.agents or {"": self._spec}).items():
            left_out = f", leaving out {', '.join(spec.left_out):.200}" if spec.left_out else ""
            kind = f"observations {spec.observation!s:.300}{left_out}, actions {spec.action!s:.300}"
            kinds[kind].append(name)
        return [
            ok("spaces", f"{listed(agents)}: {kind}" if self._spec.agents else kind)
            for kind, agents in list(kinds.items())[:8]
        ]

    def findings(self) -> list[Finding]:
        """Returns the findings on speed, observations, rewards, episodes and masks."""
        spec, speed = self._spec, 1 / max(self.step_s[0], 1e-9)
        rate = f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
        how = f", {len(spec.agents)} agents {'taking turns' if spec.turn_based else 'moving at once'}"
        steps = f"{self.steps * self._copies:,} with random legal actions{how if spec.agents else ''}"
        found = [ok("steps", f"{steps}: {rate} a second")]
        found += [self._observations(), self._reward(), self._episodes()]
        if self._legal:
            source = next(own.mask_source for own in (spec, *spec.agents.values()) if own.mask_in)
            legal = f"{np.mean(self._legal):.0%} of the options are legal, on average"
            found.append(ok("masks", f"from {'the game' if spec.game else source}, and never empty; {legal}"))
        return found

    def _fault(self, name: str, text: str) -> str:
        """Keeps the first fault of each kind. Returns its text, which says when it happened."""
        text = f"{f'At step {self.steps}' if self.steps else 'After reset'}, {text}"
        self.faults.setdefault(name, text)
        return text

    def _observations(self) -> Finding:
        if fault := self.faults.get("observations"):
            return failed("observations", fault)
        if len(self._distinct_obs) < 2:
            fix = "Return the new state from step(), in the dtype that the space declares."
            return warning("observations", f"They never changed. {fix}")
        return ok("observations", "finite, and inside their space")

    def _reward(self) -> Finding:
        if fault := self.faults.get("rewards"):
            return failed("rewards", fault)
        if self.rewards <= {0}:
            fix = "Learning starts only once it is, so consider rewarding progress."
            return warning("rewards", f"Random play was never rewarded. {fix}")
        return ok(
            "rewards", f"one finite number a step, from {min(self.rewards):.4g} to {max(self.rewards):.4g}"
        )

    def _episodes(self) -> Finding:
        if self._returns:
            score = f"{np.mean(self._returns):.4g}{' an agent' if self._spec.agents else ''}"
            return ok("episodes", f"{len(self._returns):,} ended; random play scores {score}")
        limit = '{name = "TimeLimit", kwargs = {max_episode_steps = 1000}}'
        fix = f" If they never end, set env.wrappers = [{limit}]."
        text = f"None ended in {self.steps:,} steps, and no return shows until one does."
        return warning("episodes", text if self._spec.agents else text + fix)
