"""Plays an environment of one agent or of several with random legal actions, repeatably.

Sums up random play: what a step costs, and what is wrong with the values that it gave.
"""

import math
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
from mqrl.envs.multiagent import AgentObs, MultiAgentBatch
from mqrl.multiagent.episode import MultiAgentEpisode, choose_actions
from mqrl.multiagent.mapping import listed
from mqrl.wire.spaces import EnvSpec


class Seen(NamedTuple):
    """Observations of one agent, or of all the copies of a vector environment."""

    agent: str | None
    spec: EnvSpec
    obs: Sequence[np.ndarray]
    mask: np.ndarray | None = None


@dataclass(frozen=True)
class Moment:
    """What a reset or a step gave. Its arrays are good until the next one."""

    seen: list[Seen]
    rewards: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)  # of the episodes that it ended
    seconds: tuple[float, float] = (0.0, 0.0)  # that the step took: on the clock, and of CPU time

    @property
    def digest(self) -> int:
        arrays = [array for own in self.seen for array in (*own.obs, own.mask) if array is not None]
        return hash((*(a.tobytes() for a in arrays), np.array(self.rewards).tobytes(), len(self.returns)))


def random_play(envs: EnvBatch | MultiAgentBatch, seed: int) -> Iterator[Moment]:
    """The reset, and then each step.

    The global generators are seeded before each, so that a copy that draws from them gets the same numbers
    whatever another has drawn meanwhile.
    """
    seeds, rng = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
    moments = _at_a_table(envs, seed, rng) if isinstance(envs, MultiAgentBatch) else _alone(envs, seed, rng)
    while True:
        seed_globals(int(seeds.integers(2**32)))
        yield next(moments)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _alone(envs: EnvBatch, seed: int, rng: np.random.Generator) -> Iterator[Moment]:
    obs, mask = envs.reset(seed)
    spec, totals = envs.spec, np.zeros(envs.count)
    actor = RandomActor(spec, rng)
    yield Moment([Seen(None, spec, obs, mask)])
    while True:
        action, started = actor.act(obs, mask, actor.blank_state(envs.count)).action, _clocks()
        step = envs.step(action)
        seconds, ended = _since(started), step.terminated | step.truncated
        obs, mask, totals = step.obs, step.mask, totals + np.nan_to_num(step.reward, posinf=0, neginf=0)
        finals = [Seen(None, spec, final[: len(obs)]) for final in step.final]
        yield Moment(
            [Seen(None, spec, obs, mask), *finals], step.reward.tolist(), totals[ended].tolist(), seconds
        )
        totals[ended] = 0


def _at_a_table(envs: MultiAgentBatch, seed: int, rng: np.random.Generator) -> Iterator[Moment]:
    table = envs.copies[0]
    episode = MultiAgentEpisode(table, table.reset(seed))
    names, specs = list(table.spec.agents), list(table.spec.agents.values())
    actors = [RandomActor(spec, rng) for spec in specs]

    def seen(sights: Sequence[tuple[int, AgentObs | None]]) -> list[Seen]:
        return [Seen(names[n], specs[n], *sight) for n, sight in sights if sight]

    yield Moment(seen([(n, episode.agents[n].obs) for n in episode.to_move]))
    while True:
        envs.on_progress()
        actions = {n: choose_actions(actors[n], [episode.agents[n]])[0] for n in episode.to_move}
        started = _clocks()
        moves, returns = episode.step(actions), []
        if not episode.to_move:
            returns = [episode.mean_return(range(len(names))) or 0.0]
            episode = MultiAgentEpisode(table, table.reset())
        seconds, sights = _since(started), [(n, episode.agents[n].obs) for n in episode.to_move]
        sights += [
            (n, move.next_obs and AgentObs(move.next_obs.leaves, None))
            for n, move in moves.items()
            if move.done
        ]
        yield Moment(seen(sights), [move.reward for move in moves.values()], returns, seconds)


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def _since(started: tuple[float, float]) -> tuple[float, float]:
    wall, cpu = _clocks()
    return wall - started[0], cpu - started[1]


class Tally:
    def __init__(self, spec: EnvSpec, copies: int) -> None:
        self.steps = -1  # of each copy; the first moment is the reset
        self.digests: list[int] = []
        self.faults: dict[str, str] = {}  # the first of each kind, with its fix
        self.unfit: str | None = None  # the first value for which a learner would refuse a segment
        self.rewards: set[float] = set()
        self._unfit_steps = self._unfit_spells = 0  # a spell lasts until a fit step, or an episode's end
        self._in_a_spell = False
        self._spec, self._copies = spec, copies
        self._seconds = np.zeros(2)
        self._views: set[int] = set()
        self._returns: list[float] = []
        self._legal: list[float] = []

    @property
    def step_s(self) -> list[float]:
        """What one copy's step takes: on the clock, and of this process's CPU time."""
        seconds: list[float] = (self._seconds / max(self.steps * self._copies, 1)).tolist()
        return seconds

    @property
    def unfit_share(self) -> float:
        """Of the steps. It is 0 unless such values have come often enough to be no accident."""
        if self.steps >= 10 and self._unfit_steps >= 0.9 * self.steps:
            return 1.0
        return self._unfit_spells / (self.steps + 1) / self._copies if self._unfit_spells >= 5 else 0.0

    def add(self, moment: Moment) -> None:
        self.steps += 1
        self.digests.append(moment.digest)
        self._seconds += moment.seconds
        self._returns += moment.returns
        self.rewards.update(filter(math.isfinite, moment.rewards))
        unfit = [
            self._fault("rewards", f"the reward is {reward}. Return finite rewards.")
            for reward in moment.rewards
            if not abs(reward) <= np.finfo(np.float32).max
        ]
        for agent, spec, obs, mask in moment.seen:
            self._views.add(hash(tuple(leaf.tobytes() for leaf in obs)))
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
        self._unfit_spells += bool(unfit) and not self._in_a_spell
        self._in_a_spell = bool(unfit) and not moment.returns

    def spaces(self) -> list[Finding]:
        kinds = defaultdict(list)
        for name, spec in (self._spec.agents or {"": self._spec}).items():
            left_out = f", leaving out {', '.join(spec.left_out):.200}" if spec.left_out else ""
            kinds[f"observations {spec.observation!s:.300}{left_out}, actions {spec.action!s:.300}"].append(
                name
            )
        return [
            ok("spaces", f"{listed(agents)}: {kind}" if self._spec.agents else kind)
            for kind, agents in list(kinds.items())[:8]
        ]

    def findings(self) -> list[Finding]:
        spec, speed = self._spec, 1 / max(self.step_s[0], 1e-9)
        rate = f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
        how = f", {len(spec.agents)} agents {'taking turns' if spec.turn_based else 'moving at once'}"
        steps = f"{self.steps * self._copies:,} with random legal actions{how if spec.agents else ''}"
        found = [
            ok("steps", f"{steps}: {rate} a second"),
            self._observations(),
            self._reward(),
            self._episodes(),
        ]
        if self._legal:
            source = next(own.mask_source for own in (spec, *spec.agents.values()) if own.mask_in)
            legal = f"{np.mean(self._legal):.0%} of the options are legal, on average"
            found.append(ok("masks", f"from {'the game' if spec.game else source}, and never empty; {legal}"))
        return found

    def _fault(self, name: str, text: str) -> str:
        text = f"{f'At step {self.steps}' if self.steps else 'After reset'}, {text}"
        self.faults.setdefault(name, text)
        return text

    def _observations(self) -> Finding:
        if fault := self.faults.get("observations"):
            return failed("observations", fault)
        if len(self._views) < 2:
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
