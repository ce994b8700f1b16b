"""Relabels a goal environment's steps with goals that they went on to achieve (Andrychowicz et al. 2017).

It happens beside each copy, as only there are `compute_reward`, each step's `info` and the wrappers at hand.
Before it relabels any steps, it works them out under their true goal, and compares that with what happened.
"""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from mqrl.config.algo import HINDSIGHT_GOALS
from mqrl.config.sections import SUCCESS_KEYS
from mqrl.envs.batch import EnvBatch, Misbehaved, Stretch, as_number, finite_number, info_value, leaf_value
from mqrl.envs.goal_ends import GoalEnds
from mqrl.envs.goal_wrappers import OWN_REWARD, GoalWrappers, Outcome, copied, patched
from mqrl.envs.goals import (
    ACHIEVED,
    DESIRED,
    IGNORES_GOAL,
    Disagreement,
    Obstacle,
    Rule,
    goal_layer,
    layers_of,
    no_goal,
)
from mqrl.errors import BadInput
from mqrl.wire.tensors import Tensors

# A longer episode is relabelled in stretches, so that neither the wait nor the memory has no bound.
STRETCH_RANGE, STRETCH_BYTES = (32, 1000), 4 << 20

IGNORED_STEPS = 200  # after which a collector says that `compute_reward` ignores its goal


@dataclass(slots=True)
class _Step:
    inner: Outcome
    obs: Any  # this field and the next two are as the outermost wrapper gave them
    reward: float
    terminated: bool
    done: bool
    best: float = 0.0  # what `compute_reward` pays if the goal is just what the step achieved
    can_succeed: bool = True  # false if its `info` alone decides its reward, as for moving too fast
    extra: float = 0.0  # what it was paid beyond `compute_reward`, as for a crash


def relabelling(env: gym.Env, batch: EnvBatch, on_stretch: Callable[[Stretch], None]) -> "Relabeller":
    """Wraps one of a batch's copies, unless it is wrapped."""
    try:
        wrapped = env if isinstance(env, Relabeller) else Relabeller(env, batch)
    except Obstacle as error:
        raise BadInput(f"The run has algo.hindsight, but {error}.") from None
    if wrapped.kwargs != batch.arguments.wanted:  # it was changed in place, and may end elsewhere now
        wrapped.kwargs, wrapped.ends = batch.arguments.wanted, GoalEnds()
    wrapped.on_stretch = on_stretch
    return wrapped


class Relabeller(gym.Wrapper):
    """The outermost wrapper of a copy. It changes nothing, and relabels each episode as that ends."""

    on_stretch: Callable[[Stretch], None]

    def __init__(self, env: gym.Env, batch: EnvBatch) -> None:
        super().__init__(env)
        layer = goal_layer(env)
        self._steps = self._time = self._most_time = 0  # steps: in all, of this episode, and of the longest
        self._cut_at = Counter[int]()  # the steps of truncated episodes
        self.obstacles: list[Obstacle] = []  # the first of each kind
        self.miss: tuple[Any, Any] | None = None  # two goals that `compute_reward` tells apart
        self.kwargs, self.ends = batch.arguments.wanted, GoalEnds()
        self._batch, self._rng = batch, np.random.default_rng()
        self._reward = Rule(layer, "compute_reward")
        self._terminated = Rule(layer, "compute_terminated")
        self._wrappers = GoalWrappers(env, layer)
        self._stretch: list[_Step] = []

    @property
    def knows_ends(self) -> bool:
        """Whether `compute_terminated` can be relied on to say where episodes end."""
        return self._terminated.exists and not self.ends.unannounced

    @property
    def time_limit(self) -> int:
        """The steps that an episode may take, or 0 if unknown. Truncations may have other causes."""
        limits = [
            own._max_episode_steps for own in layers_of(self) if isinstance(own, gym.wrappers.TimeLimit)
        ]
        is_limit = len(self._cut_at) == 1 and self._cut_at[self._most_time] > 1
        return self._most_time if is_limit else min(limits, default=0)

    @property
    def unfollowed(self) -> Any:
        """The latest observation, in which relabelling changes nothing but the desired goal."""
        if self._wrappers.change_observations:
            return self._wrappers.inner.obs
        return self._stretch[-1].obs if self._stretch else self._first[1]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)
        if seed is not None:
            self._rng = np.random.default_rng([seed, HINDSIGHT_GOALS])
        self._stretch, self._first, self._time = [], (self._wrappers.inner.obs, copied(result[0])), 0
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        obs, reward, terminated, truncated, _ = result
        done = bool(terminated or truncated)
        step = _Step(self._wrappers.inner, copied(obs), as_number(reward), bool(terminated), done)
        self._stretch.append(step)
        self._steps, self._time = self._steps + 1, self._time + 1
        self._most_time = max(self._most_time, self._time)
        if truncated:
            self._cut_at[self._time] += 1
        if done or len(self._stretch) >= self._longest:
            self.flush()
        return result

    def flush(self) -> None:
        """Relabels the steps since the last stretch."""
        if not (steps := self._stretch):
            return
        (inner, seen), self._stretch = self._first, []
        self._first = steps[-1].inner.obs, steps[-1].obs
        arrays, fault = {}, None
        try:
            if not self._wrappers.pretend_with:
                arrays = self._relabelled(steps, [inner, *(step.inner.obs for step in steps)], seen)
                fault = IGNORES_GOAL if not self.miss and self._steps >= IGNORED_STEPS else None
            elif not _close(steps[0].reward, self._wrappers.reward(steps[0].inner.reward)):
                raise Obstacle(f"a wrapper changes the reward for reaching the goal. {OWN_REWARD}")
        except Obstacle as error:
            fault = str(error)
            self.obstacles += [error] if type(error) not in map(type, self.obstacles) else []
        self.on_stretch(Stretch(len(steps), arrays, self.ends.goes_on, fault))

    @contextlib.contextmanager
    def pretending(self) -> Iterator[None]:
        """Pays the block's step as if it had reached its goal, to see what the wrappers make of that."""
        self.flush()
        self._wrappers.pretend_with = self._reward
        try:
            yield
            self.flush()
        finally:
            self._wrappers.pretend_with = None

    @functools.cached_property
    def _longest(self) -> int:
        size = sum(leaf.size * leaf.wire_dtype.itemsize for leaf in self._batch.spec.observation.leaves)
        return int(np.clip(STRETCH_BYTES // size, *STRETCH_RANGE))

    def _relabelled(self, steps: list[_Step], inner: list[dict[str, Any]], first: Any) -> Tensors:
        """Returns each step under several goals, as `Stretch.arrays`. `inner` has one more observation."""
        leaves = (space := self._batch.spec.observation).leaves
        try:
            seen = [
                np.stack([leaf_value(leaf, obs) for obs in (first, *(s.obs for s in steps))])
                for leaf in leaves
            ]
        except Misbehaved:  # no one else reads the observation after a termination
            return {}
        for rows, leaf in zip(seen, leaves, strict=True):
            rows[-1:] = leaf.nearest(rows[-1:])
        # The learner refuses such values in their own segment, and they must not spoil another.
        unfit = any(leaf.misfit(rows) for rows, leaf in zip(seen, leaves, strict=True))
        if unfit or not all(math.isfinite(step.reward) for step in steps):
            return {}
        for step, before in zip(steps, inner, strict=False):
            self._verify(step, before[DESIRED])
        if not self.miss:  # it may read `self.goal`, and so pay relabelled steps for the real one
            return {}
        true = self._wrappers.views(space, inner, None)
        pieces = []
        rounds = (future_spans(len(steps), self._rng) for _ in range(HINDSIGHT_GOALS))
        for start, end in itertools.chain.from_iterable(rounds):
            goal, span = inner[end][ACHIEVED], slice(start, end + 1)
            piece = {"step": np.arange(start, end), **self._outcomes(steps[start:end], goal)}
            obs = [own[span] for own in seen]
            for n, view in self._wrappers.views(space, inner[span], goal).items():
                obs[n] = patched(obs[n], true[n][span], view)
            piece |= {f"obs.{n}": own[:-1] for n, own in enumerate(obs)}
            pieces.append(piece | {f"next.{n}": own[1:] for n, own in enumerate(obs)})
        arrays = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        for n, leaf in enumerate(leaves):
            if misfit := leaf.misfit(arrays[f"obs.{n}"]) or leaf.misfit(arrays[f"next.{n}"]):
                raise no_goal(misfit)
        return arrays

    def _verify(self, step: _Step, goal_before: Any) -> None:
        """Checks a step against the environment's methods, and notes what it shows of how episodes end."""
        obs, reward, terminated, info = step.inner
        achieved, goal = obs[ACHIEVED], obs[DESIRED]
        paid = self._reward(achieved, goal, info)
        if not _close(paid, reward) and _close(before := self._reward(achieved, goal_before, info), reward):
            paid, goal = before, goal_before  # the observation shows the next goal already
        step.best = self._reward(achieved, achieved, info)
        if gap := _gap(step.best, paid):
            if self.miss and not self.ends.graded and _gap(gap, self.ends.nearest_miss):
                self.ends.graded = bool(_gap(paid, self._reward(*self.miss, info)))
            self.miss = achieved, goal
        else:
            step.can_succeed = bool(self.miss and _gap(step.best, self._reward(*self.miss, info)))
        succeeded = (step.can_succeed and not gap) or _success_in(info)
        if not _close(paid, reward):
            if succeeded or not terminated:
                raise Disagreement(
                    f"step() gave a reward of {reward:g} where compute_reward gives {paid:g}. Have step() "
                    f"return compute_reward({ACHIEVED}, {DESIRED}, info), with all else that it needs in info"
                )
            step.extra = reward - paid
        if not _close(step.reward, wrapped := self._wrappers.reward(reward)):
            raise Obstacle(f"a wrapper turned a reward of {wrapped:g} into {step.reward:g}. {OWN_REWARD}")
        announced = self._terminated(achieved, goal, info)
        if announced and not step.terminated:
            raise Disagreement(
                "compute_terminated is true of a step that did not terminate. Have step() return its result"
            )
        if step.terminated and (succeeded or step.can_succeed):
            self.ends.add_end(gap, succeeded, announced=bool(announced), early=self._time < self._most_time)
        elif step.can_succeed and not step.done:
            self.ends.add_step(gap, succeeded)

    def _outcomes(self, steps: list[_Step], goal: Any) -> Tensors:
        """Returns the rewards and ends of consecutive steps under one goal."""
        rewards, terminated, reached, guesses = [], [], [], not self.knows_ends
        for step in steps:
            achieved, info = step.inner.obs[ACHIEVED], step.inner.info
            paid = self._reward(achieved, goal, info)
            rewards.append(self._wrappers.reward(paid + step.extra))
            # A step that terminated is its episode's last, and so has what it achieved as its goal.
            terminated.append(step.terminated or bool(self._terminated(achieved, goal, info)))
            reached.append(guesses and step.can_succeed and self.ends.is_reached(_gap(step.best, paid)))
        ends = {"terminated": np.array(terminated), "reached": np.array(reached)}
        ends["truncated"] = (np.arange(len(steps)) == len(steps) - 1) & ~ends["terminated"]
        return {"reward": np.array(rewards, np.float32), **ends}


def future_spans(steps: int, rng: np.random.Generator) -> Iterator[tuple[int, int]]:
    """Cuts so many steps into spans [start, end), each of which is to have its last step's goal.

    Each step's goal is then uniform over its own and all later ones, as in the paper's "future" strategy.
    And steps that follow each other share their goal, which n-step returns need.
    """
    start = 0
    while start < steps:
        yield start, (start := int(rng.integers(start, steps)) + 1)


def _success_in(info: Any) -> bool | None:
    """Returns whether a step's `info` tells of success, or None if it does not say."""
    told = [number for key in SUCCESS_KEYS if (number := finite_number(info_value(info, key))) is not None]
    return any(told) if told else None


def _close(a: float, b: float) -> bool:
    """Allows for a reward that `step` worked out in float64, from a state that it shows in float32."""
    return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-5)


def _gap(best: float, paid: float) -> float:
    return 0.0 if math.isclose(best, paid, rel_tol=1e-7) else abs(best - paid)
