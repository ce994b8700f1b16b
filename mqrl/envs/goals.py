"""Relabels a goal environment's steps with goals that they went on to achieve (Andrychowicz et al. 2017).

It happens beside each copy, as only there are `compute_reward`, each step's `info` and the wrappers at hand.
Before it relabels any steps, it works them out under their true goal, and compares that with what happened.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from mqrl.config.algo import HINDSIGHT_GOALS
from mqrl.config.sections import SUCCESS_KEYS
from mqrl.envs.batch import EnvBatch, Misbehaved, Stretch, as_number, finite_number, info_value, leaf_value
from mqrl.envs.describe import takes
from mqrl.envs.goal_ends import GoalEnds
from mqrl.errors import BadInput
from mqrl.wire.tensors import Tensors

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

# A longer episode is relabelled in stretches, so that neither the wait nor the memory has no bound.
STRETCH_RANGE, STRETCH_BYTES = (32, 1000), 4 << 20

IGNORES_GOAL = f"compute_reward paid the same whatever its {DESIRED} was. Have it use that, not self.goal"
IGNORED_STEPS = 200  # after which a collector says so

_OWN_REWARD = (
    "Make it a gymnasium.RewardWrapper that keeps no state, give it a compute_reward of its own, or remove it"
)
_OWN_OBSERVATION = (
    "Change what depends on the goal in a gymnasium.ObservationWrapper with no state and no noise, and all "
    "else in the step and reset of a plain gymnasium.Wrapper; or remove it"
)


class Obstacle(Exception):
    """Why steps cannot be relabelled: a clause, and then any fix, with no full stop at the end."""


class Disagreement(Obstacle):
    """The environment's own methods contradict its steps."""


class Outcome(NamedTuple):
    """A step's result as the layer that has the goals gave it, under any wrappers."""

    obs: dict[str, Any]
    reward: float
    terminated: bool
    info: dict[str, Any]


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


def has_goals(space: Any) -> bool:
    return isinstance(space, gym.spaces.Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()


def layers_of(env: gym.Env) -> list[gym.Env]:
    """Returns the wrappers from the outermost in, and then the environment."""
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def goal_layer(env: gym.Env) -> gym.Env:
    """Returns the layer whose observations `compute_reward` takes and whose rewards it gives."""
    found = [
        layer
        for layer in layers_of(env)
        if has_goals(layer.observation_space) and _method(layer, "compute_reward")
    ]
    if not found:
        raise Obstacle(
            f"the environment lacks {ACHIEVED} and {DESIRED} in a Dict observation, "
            f"or the method compute_reward({ACHIEVED}, {DESIRED}, info)"
        )
    # A wrapper that only passes the name on, by `__getattr__`, does not count.
    layer = next((own for own in found if inspect.getattr_static(own, "compute_reward", None)), found[-1])
    space: Any = layer.observation_space
    if space[ACHIEVED].shape != space[DESIRED].shape:
        raise Disagreement(
            f"{ACHIEVED} has shape {space[ACHIEVED].shape} and {DESIRED} {space[DESIRED].shape}, so the one "
            "cannot stand in for the other. Give them the same shape"
        )
    return layer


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
    inner: Outcome  # of the latest step or reset

    def __init__(self, env: gym.Env, batch: EnvBatch) -> None:
        super().__init__(env)
        layer, layers = goal_layer(env), layers_of(env)
        above = layers[: layers.index(layer)][::-1]
        self._steps = self._time = self._most_time = 0  # steps: in all, of this episode, and of the longest
        self._cut_at = Counter[int]()  # the steps of truncated episodes
        self.obstacles: list[Obstacle] = []  # the first of each kind
        self.miss: tuple[Any, Any] | None = None  # two goals that `compute_reward` tells apart
        self.kwargs, self.ends = batch.arguments.wanted, GoalEnds()
        self._batch, self._rng = batch, np.random.default_rng()
        self._reward = _Rule(layer, "compute_reward")
        self._terminated = _Rule(layer, "compute_terminated")
        self._reward_changes = [own.reward for own in above if isinstance(own, gym.RewardWrapper)]
        self._observation_changes = [change for own in above if (change := _observation_change(own))]
        self._stretch: list[_Step] = []
        self._pretending = False
        self._listen_to(layer)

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
        if self._observation_changes:
            return self.inner.obs
        return self._stretch[-1].obs if self._stretch else self._first[1]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)
        if seed is not None:
            self._rng = np.random.default_rng([seed, HINDSIGHT_GOALS])
        self._stretch, self._first, self._time = [], (self.inner.obs, _copied(result[0])), 0
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        obs, reward, terminated, truncated, _ = result
        done = bool(terminated or truncated)
        self._stretch.append(_Step(self.inner, _copied(obs), as_number(reward), bool(terminated), done))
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
            if not self._pretending:
                arrays = self._relabelled(steps, [inner, *(step.inner.obs for step in steps)], seen)
                fault = IGNORES_GOAL if not self.miss and self._steps >= IGNORED_STEPS else None
            elif not _close(steps[0].reward, self._wrapped_reward(steps[0].inner.reward)):
                raise Obstacle(f"a wrapper changes the reward for reaching the goal. {_OWN_REWARD}")
        except Obstacle as error:
            fault = str(error)
            self.obstacles += [error] if type(error) not in map(type, self.obstacles) else []
        self.on_stretch(Stretch(len(steps), arrays, self.ends.goes_on, fault))

    @contextlib.contextmanager
    def pretending(self) -> Iterator[None]:
        """Pays the block's step as if it had reached its goal, to see what the wrappers make of that."""
        self.flush()
        self._pretending = True
        try:
            yield
            self.flush()
        finally:
            self._pretending = False

    @functools.cached_property
    def _longest(self) -> int:
        size = sum(leaf.size * leaf.wire_dtype.itemsize for leaf in self._batch.spec.observation.leaves)
        return int(np.clip(STRETCH_BYTES // size, *STRETCH_RANGE))

    def _listen_to(self, layer: Any) -> None:
        """Has each of the layer's results noted in `inner`."""

        def note_reset(result: Any) -> Any:
            self.inner = Outcome(_copied(result[0]), 0.0, False, {})
            return result

        def note_step(result: Any) -> Any:
            obs, reward, terminated, truncated, info = result
            if self._pretending:
                reward = self._reward(obs[ACHIEVED], obs[ACHIEVED], info)
            self.inner = Outcome(_copied(obs), as_number(reward), bool(terminated), _copied(info))
            return obs, reward, terminated, truncated, info

        _intercept(layer, "reset", note_reset)
        _intercept(layer, "step", note_step)

    def _relabelled(self, steps: list[_Step], inner: list[dict[str, Any]], first: Any) -> Tensors:
        """Returns each step under several goals, as `Stretch.arrays`. `inner` has one more observation."""
        leaves = self._batch.spec.observation.leaves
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
        true = self._views(inner, None)
        pieces = []
        rounds = (future_spans(len(steps), self._rng) for _ in range(HINDSIGHT_GOALS))
        for start, end in itertools.chain.from_iterable(rounds):
            goal, span = inner[end][ACHIEVED], slice(start, end + 1)
            piece = {"step": np.arange(start, end), **self._outcomes(steps[start:end], goal)}
            obs = [own[span] for own in seen]
            for n, view in self._views(inner[span], goal).items():
                obs[n] = _patched(obs[n], true[n][span], view)
            piece |= {f"obs.{n}": own[:-1] for n, own in enumerate(obs)}
            pieces.append(piece | {f"next.{n}": own[1:] for n, own in enumerate(obs)})
        arrays = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        for n, leaf in enumerate(leaves):
            if misfit := leaf.misfit(arrays[f"obs.{n}"]) or leaf.misfit(arrays[f"next.{n}"]):
                raise _no_goal(misfit)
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
        if not _close(step.reward, wrapped := self._wrapped_reward(reward)):
            raise Obstacle(f"a wrapper turned a reward of {wrapped:g} into {step.reward:g}. {_OWN_REWARD}")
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
            rewards.append(self._wrapped_reward(paid + step.extra))
            # A step that terminated is its episode's last, and so has what it achieved as its goal.
            terminated.append(step.terminated or bool(self._terminated(achieved, goal, info)))
            reached.append(guesses and step.can_succeed and self.ends.is_reached(_gap(step.best, paid)))
        ends = {"terminated": np.array(terminated), "reached": np.array(reached)}
        ends["truncated"] = (np.arange(len(steps)) == len(steps) - 1) & ~ends["terminated"]
        return {"reward": np.array(rewards, np.float32), **ends}

    def _wrapped_reward(self, reward: float) -> float:
        for change in self._reward_changes:
            reward = as_number(change(reward))
        return reward

    def _views(self, inner: list[dict[str, Any]], goal: Any) -> dict[int, np.ndarray]:
        """Returns, by leaf, what the wrappers make of observations with this goal, or else with their own.

        It leaves out leaves that cannot depend on the goal.
        """
        changes, leaves = self._observation_changes, dict(enumerate(self._batch.spec.observation.leaves))
        if not changes:
            leaves = {n: leaf for n, leaf in leaves.items() if leaf.path[:1] == (DESIRED,)}
            inner = inner if goal is None else inner[:1]  # which stands for all
        try:
            views = [obs if goal is None else {**obs, DESIRED: goal} for obs in inner]
            for change in changes:
                views = [change(_copied(obs)) for obs in views]
            found = {n: np.stack([leaf_value(leaf, obs) for obs in views]) for n, leaf in leaves.items()}
        except Exception as error:
            if goal is not None:  # the true goals have passed
                raise _no_goal(f"{error!s:.200}".partition(". ")[0].rstrip(".")) from None
            raise Obstacle(f"a wrapper reshapes observations ({error!s:.200}). {_OWN_OBSERVATION}") from None
        if not found:
            raise Obstacle(f"a wrapper takes {DESIRED} out of the observation. {_OWN_OBSERVATION}")
        return found


class _Rule:
    """`compute_reward` or `compute_terminated`, asked about one step at a time, as `step` itself asks.

    A batch would be quicker, but a method that is not written for one may give wrong numbers and no error.
    """

    def __init__(self, layer: gym.Env, name: str) -> None:
        self._method, self._name, self._needs_batch = _method(layer, name), name, False
        self.exists = self._method is not None

    def __call__(self, achieved: Any, goal: Any, info: Any) -> float:
        """Returns 0 if there is no such method."""
        if not self.exists:
            return 0.0
        try:
            number = self._ask(achieved, goal, info, self._needs_batch)
        except Exception as error:
            if isinstance(error, NotImplementedError) and self._name == "compute_terminated":
                self.exists = False  # it is the abstract method of a parent class
                return 0.0
            try:
                number = self._ask(achieved, goal, info, not self._needs_batch)
            except Exception:
                raise Disagreement(
                    f"{self._name}({ACHIEVED}, {DESIRED}, info) failed with {error!r:.200}. "
                    "Have it return one number for one step"
                ) from None
            self._needs_batch = not self._needs_batch
        if not abs(number) < 1e38:
            raise Disagreement(f"{self._name} gives {number} for a goal that was achieved. Keep it finite")
        return number

    def _ask(self, achieved: Any, goal: Any, info: Any, as_batch: bool) -> float:
        assert self._method
        if as_batch:
            return as_number(self._method(np.array([achieved]), np.array([goal]), np.array([info])))
        return as_number(self._method(achieved, goal, info))


def _intercept(layer: Any, name: str, then: Callable[[Any], Any]) -> None:
    """Passes a method's results through `then`. A wrapper would hide the layer's attributes from the next."""
    method = getattr(layer, name)

    @functools.wraps(method)
    def call(own: Any, *arguments: Any, **keywords: Any) -> Any:
        if own is not layer:  # a deep copy, such as an environment makes to look ahead
            return getattr(type(own), name)(own, *arguments, **keywords)
        return then(method(*arguments, **keywords))

    setattr(layer, name, MethodType(call, layer))


def _no_goal(why: str) -> Disagreement:
    return Disagreement(f"an {ACHIEVED} cannot stand in for {DESIRED} ({why}). Give them the same space")


def _success_in(info: Any) -> bool | None:
    """Returns whether a step's `info` tells of success, or None if it does not say."""
    told = [number for key in SUCCESS_KEYS if (number := finite_number(info_value(info, key))) is not None]
    return any(told) if told else None


def _method(layer: gym.Env, name: str) -> Any:
    """Returns the method of that name, if there is one that takes two goals and an `info`."""
    found = layer.get_wrapper_attr(name) if layer.has_wrapper_attr(name) else None
    with contextlib.suppress(ValueError):  # it is written in C, and has no signature
        return found if callable(found) and takes(found, ACHIEVED, DESIRED, {}) else None
    return found


def future_spans(steps: int, rng: np.random.Generator) -> Iterator[tuple[int, int]]:
    """Cuts so many steps into spans [start, end), each of which is to have its last step's goal.

    Each step's goal is then uniform over its own and all later ones, as in the paper's "future" strategy.
    And steps that follow each other share their goal, which n-step returns need.
    """
    start = 0
    while start < steps:
        yield start, (start := int(rng.integers(start, steps)) + 1)


def _observation_change(wrapper: Any) -> Callable[[Any], Any] | None:
    """Returns the function by which a wrapper changes each observation, if it has one."""
    if isinstance(wrapper, gym.wrappers.FrameStackObservation):  # the goal is the same in every frame
        space, size = wrapper.env.observation_space, wrapper.stack_size
        blank: Any = functools.partial(create_empty_array, space, size)
        return lambda obs: concatenate(space, [obs] * size, blank())
    return wrapper.observation if isinstance(wrapper, gym.ObservationWrapper) else None


def _patched(seen: np.ndarray, true: np.ndarray, relabelled: np.ndarray) -> np.ndarray:
    """Returns what was seen, with new values only where the goal makes a difference.

    So what a wrapper adds from its own state, such as the time, stays as it was.
    """
    differs = relabelled != true
    if (unlike := differs & (true != seen)).any() and not np.allclose(true[unlike], seen[unlike], 1e-4, 0):
        raise Obstacle(f"a wrapper changes observations in a way that cannot be repeated. {_OWN_OBSERVATION}")
    return np.where(differs, relabelled, seen)


def _close(a: float, b: float) -> bool:
    """Allows for a reward that `step` worked out in float64, from a state that it shows in float32."""
    return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-5)


def _gap(best: float, paid: float) -> float:
    return 0.0 if math.isclose(best, paid, rel_tol=1e-7) else abs(best - paid)


def _copied(value: Any) -> Any:
    """Copies the containers and arrays in a value, since an environment may use them again."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        own = copy.copy(value) if isinstance(value, dict) else {}  # a subclass may have defaults or methods
        for key, item in value.items():
            own[key] = _copied(item)
        return own
    if hasattr(value, "detach"):  # a tensor of torch's
        return value.detach().clone()
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
