"""Plays whole episodes on fixed seeds, and sums them up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.envs.batch import EnvBatch

# Training seeds are random below 2**30, so evaluation almost surely plays other episodes.
FIRST_SEED = 2**30


@dataclass(frozen=True)
class Score:
    """The returns and lengths of some episodes."""

    returns: list[float]
    lengths: list[int]
    cut: int  # episodes that reached `eval.max_episode_steps`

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


def play(envs: EnvBatch, actor: Actor, episodes: int, max_steps: int, on_step: Callable[[], None]) -> Score:
    """Plays so many episodes with the actor's best actions. `on_step` may raise to give up.

    Only each copy's first episode counts, since taking the first to end would favour short ones.
    """
    returns: list[float] = []
    lengths: list[int] = []
    cut = 0
    while len(returns) < episodes:
        obs, mask = envs.reset(FIRST_SEED + len(returns))
        state = actor.blank_state(envs.count)
        counted = np.arange(envs.count) < episodes - len(returns)
        playing, total, length = counted.copy(), np.zeros(envs.count), np.zeros(envs.count, int)
        while playing.any() and length.max() < max_steps:
            on_step()
            decision = actor.act(obs, mask, state, deterministic=True)
            step = envs.step(decision.action)
            obs, mask, state = step.obs, step.mask, decision.state
            total += np.where(playing, step.reward, 0)
            length += playing
            playing &= ~(step.terminated | step.truncated)
        returns += total[counted].tolist()
        lengths += length[counted].tolist()
        cut += int(playing.sum())
    return Score(returns, lengths, cut)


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
