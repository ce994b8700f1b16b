"""Plays whole episodes on fixed seeds, and sums them up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.envs.batch import EnvBatch
from mqrl.envs.metrics import Numbers, Tally, add_step
from mqrl.envs.multiagent import AgentObs, MultiAgentBatch, stack_observations
from mqrl.envs.processes import ProcessCopies
from mqrl.errors import Crashed

# Training seeds are random below 2**30, so evaluation almost surely plays other episodes.
FIRST_SEED = 2**30
MOST_TRIES = 3  # of an episode in which its copy fails


@dataclass(frozen=True)
class Score:
    """The returns, lengths and metrics of some episodes."""

    returns: list[float]
    lengths: list[int]
    cut: int  # episodes that reached `eval.max_episode_steps`
    metrics: list[Numbers]

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% Student's t interval of the mean."""
        count = len(self.returns)
        if count < 2:
            return None
        half = _t_975(count - 1) * float(np.std(self.returns, ddof=1)) / math.sqrt(count)
        return self.mean - half, self.mean + half


def play(
    envs: EnvBatch,
    actor: Actor,
    episodes: int,
    max_steps: int,
    on_step: Callable[[], None],
    first_seed: int = FIRST_SEED,
    sample: bool = False,
) -> Score:
    """Plays so many episodes with the actor's best actions, or a `sample`. `on_step` may raise to give up.

    Only each copy's first episode counts, since taking the first to end would favour short ones.
    """
    returns: list[float] = []
    lengths: list[int] = []
    cut, metrics = 0, list[Numbers]()
    while len(returns) < episodes:
        obs, mask = envs.reset(first_seed + len(returns))
        state = actor.blank_state(envs.count)
        counted = np.arange(envs.count) < episodes - len(returns)
        playing, total, length = counted.copy(), np.zeros(envs.count), np.zeros(envs.count, int)
        tallies: list[Tally] = [{} for _ in range(counted.sum())]
        while playing.any() and length.max() < max_steps:
            on_step()
            decision = actor.act(obs, mask, state, deterministic=not sample)
            step = envs.step(decision.action)
            obs, mask, state = step.obs, step.mask, decision.state
            total += np.where(playing, step.reward, 0)
            length += playing
            for copy, numbers in step.info.items():
                if playing[copy]:
                    add_step(tallies[copy], numbers)
            playing &= ~(step.terminated | step.truncated)
        returns += total[counted].tolist()
        lengths += length[counted].tolist()
        metrics += map(envs.info.metrics.of, tallies)
        cut += int(playing.sum())
    return Score(returns, lengths, cut, metrics)


def play_paced(
    envs: ProcessCopies,
    actor: Actor,
    episodes: int,
    max_steps: int,
    on_step: Callable[[], None],
    first_seed: int = FIRST_SEED,
    sample: bool = False,
) -> Score:
    """Plays the same episodes as `play`, on copies that step at their own pace."""
    schedule, state = EpisodeSchedule(envs, episodes), actor.blank_state(envs.count)
    returns, lengths, cut = [0.0] * episodes, [0] * episodes, 0
    tallies: list[Tally] = [{} for _ in range(episodes)]
    while schedule.start_next(first_seed):
        on_step()
        ready = {}
        for copy, result in envs.results():
            if result is None:
                schedule.lose(copy)
                continue
            n = schedule.playing[copy]
            if len(result) == 2:
                returns[n], lengths[n], tallies[n], state[copy] = 0.0, 0, {}, 0
            else:
                returns[n], lengths[n] = returns[n] + result[2], lengths[n] + 1
                add_step(tallies[n], result[5])
            if (ended := any(result[3:5])) or lengths[n] == max_steps:
                cut += not ended
                schedule.finish(copy)
            else:
                ready[copy] = AgentObs(*result[:2])
        if copies := list(ready):
            obs, mask = stack_observations(list(ready.values()))
            decision = actor.act(obs, mask, state[copies], deterministic=not sample)
            state[copies] = decision.state
            schedule.begun.update(copies)
            envs.start_steps(copies, decision.action)
    return Score(returns, lengths, cut, [envs.info.metrics.of(tally) for tally in tallies])


class EpisodeSchedule:
    """Deals numbered episodes out to the copies that are free. One whose copy is lost is played again."""

    def __init__(self, envs: ProcessCopies | MultiAgentBatch, episodes: int) -> None:
        self.playing: dict[int, int] = {}  # each copy's episode
        self._envs, self._left, self._tries = envs, list(range(episodes)), [0] * episodes
        self.begun: set[int] = set()  # the copies that are past their reset
        self._proven: set[int] = set()  # those that have played an episode, and so do not lack a licence

    def start_next(self, first_seed: int) -> bool:
        """Starts episodes in free copies. Returns False once all have been played."""
        for copy in sorted(range(self._envs.count), key=self._envs.failures) if self._left else ():
            # One that cannot start, as for want of a licence, must not keep an episode from the others.
            if (
                self._left
                and copy not in self.playing
                and (self._envs.failures(copy) < 2 or not self.playing)
            ):
                self.playing[copy] = self._left.pop(0)
                self._envs.start_reset(copy, first_seed + self.playing[copy])
        return bool(self.playing)

    def finish(self, copy: int) -> None:
        del self.playing[copy]
        self._proven.add(copy)
        self.begun.discard(copy)

    def lose(self, copy: int) -> None:
        if (n := self.playing.get(copy)) is None:
            return
        self._tries[n] += copy in self.begun or copy in self._proven
        if self._tries[n] == MOST_TRIES:  # the same seed and actions end the same way
            raise Crashed(self._envs.last_failure())
        self._left.append(n)
        self.finish(copy)
        self._proven.discard(copy)


def _t_975(degrees: int) -> float:
    """Returns the 97.5% quantile of Student's t distribution."""
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    z = 1.959964  # the Cornish-Fisher series around the normal quantile; within 0.1% from 5 degrees on
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees ** (power + 1) for power, term in enumerate(terms))
