"""Turns the logged steps of a data set into demonstrations, a block at a time, and checks them on the way.

The last step of an episode that was cut short is never learned from: it only shows where the step before it
led. So it makes no difference whether a log has the observation that came after it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mqrl.acting.actions import from_env, leaf_actions
from mqrl.acting.trajectories import TrajectoryBuilder
from mqrl.errors import BadInput
from mqrl.run.demos import values
from mqrl.run.record import Record
from mqrl.wire.demonstrations import marked
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

T = TypeVar("T")

BLOCK_STEPS, BLOCK_BYTES = 4096, 8 << 20


@dataclass(frozen=True)
class Steps:
    """N consecutive steps, with their values as the source has them. Its very last step ends an episode."""

    obs: list[np.ndarray]  # for each leaf
    action: list[np.ndarray]
    mask: np.ndarray | None
    reward: np.ndarray
    terminated: np.ndarray  # these three are flags [N]
    truncated: np.ndarray
    scored: np.ndarray  # whether the step ends a whole episode, whose return counts
    place: Callable[[int], str]  # names the episode and the step of a row


def block_steps(spec: EnvSpec) -> int:
    """Returns how many steps to read at a time."""
    step_bytes = sum(leaf.size * leaf.wire_dtype.itemsize for leaf in spec.observation.leaves)
    return max(min(BLOCK_BYTES // step_bytes, BLOCK_STEPS), 1)


def demonstrations(blocks: Iterable[Steps], record: Record, source: str) -> Iterator[Tensors]:
    """Yields a demonstration for each block. Raises BadInput at the first step that does not fit the run."""
    before: Tensors | None = None  # which lacks its last observation until the next block comes
    clock, unfinished = 0, np.zeros(2)
    for steps in blocks:
        try:
            arrays = _trajectory(steps, record)
        except values.Mismatch as error:
            spec = record.spec
            raise BadInput(
                f"{source} does not fit the environment. In {steps.place(error.row)}, {error}. Episodes and "
                f"steps count from 0. The observations are {spec.observation!s:.300}, and the actions "
                f"{spec.action!s:.300}."
            ) from None
        # Running totals of reward and steps, from which each end takes those of the end before.
        gains = np.column_stack([arrays["reward"][:, 0], np.ones(len(steps.scored))])
        totals, ends = unfinished + gains.cumsum(axis=0), np.flatnonzero(steps.terminated | steps.truncated)
        arrays["episodes"] = np.diff(totals[ends], axis=0, prepend=0)[steps.scored[ends]]
        unfinished = totals[-1] - (totals[ends[-1]] if len(ends) else 0)
        arrays["stream"], clock = np.array([0, clock]), clock + len(steps.scored)
        if before:
            for name in (name for name in before if name.startswith("obs.")):
                before[name][-1] = arrays[name][0]
            if "mask" in before:
                before["last_mask"][:] = arrays["mask"][0]
            yield before
        before = marked(arrays)
    if before:
        yield before


def _trajectory(steps: Steps, record: Record) -> Tensors:
    """Lays the steps out as one column. Of several mismatches, it raises the one in the earliest step."""
    spec, count, found = record.spec, len(steps.scored), list[values.Mismatch]()
    conversions = leaf_actions(spec, record.net_spec.bounds)

    def checked(check: Callable[..., T], *arguments: Any) -> Any:
        try:
            return check(*arguments)
        except values.Mismatch as error:
            return found.append(error)

    obs = [
        checked(values.observations, *pair) for pair in zip(spec.observation.leaves, steps.obs, strict=True)
    ]
    action = [checked(values.actions, c.leaf, own) for c, own in zip(conversions, steps.action, strict=True)]
    reward = checked(_rewards, steps.reward)
    mask = np.ones((count, spec.logits), bool) if steps.mask is None else checked(_masks, spec, steps.mask)
    if all(own is not None for own in (*action, mask)):
        discrete, continuous = from_env(conversions, action)
        checked(values.require_legal, spec, discrete, mask)
    if found:
        raise min(found, key=lambda error: error.row)
    builder, cells = (
        TrajectoryBuilder(TrajectorySchema(spec, count, 1, 0, 0), count, padded=True),
        (slice(count), 0),
    )
    builder.set_observations(cells, obs, mask)
    builder.set_actions(cells, discrete, continuous, 0.0)
    builder.set_outcomes(cells, reward, steps.terminated, False, steps.terminated | ~steps.truncated)
    return builder.finish(count)


def _rewards(given: np.ndarray) -> np.ndarray:
    rewards = values.numbers(given, (), "reward")
    if not (fit := np.abs(rewards.astype(np.float64)) < np.finfo(np.float32).max).all():
        raise values.Mismatch(int(fit.argmin()), f"the reward is {rewards[fit.argmin()]:g}")
    return rewards


def _masks(spec: EnvSpec, given: np.ndarray) -> np.ndarray:
    masks = values.numbers(given.reshape(len(given), -1), (spec.logits,), "action mask")
    if not (fit := np.isin(masks, (0, 1)).all(axis=1)).all():
        raise values.Mismatch(int(fit.argmin()), "the action mask has a value other than 0 and 1")
    return masks.astype(bool)
