"""Tries whether an environment's steps can be relabelled with other goals, and names what is in the way."""

import contextlib
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np

from mqrl.checks.findings import Finding, failed, ok, warning
from mqrl.checks.random_play import random_play
from mqrl.envs.batch import EnvBatch
from mqrl.envs.goals import (
    ACHIEVED,
    DESIRED,
    IGNORES_GOAL,
    Disagreement,
    Obstacle,
    goal_layer,
    has_goals,
    layers_of,
)
from mqrl.envs.gymnasium import PythonBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.vector import NO_COPIES, VectorBatch

if TYPE_CHECKING:
    from mqrl.envs.relabelling import Relabeller

LEAST_STEPS = 20  # from which a play can show that the goal makes no difference
MOST_NUMBERS = 256  # in a part of the observation that is searched for the goal


class Goals(NamedTuple):
    """The verdict on an environment whose observations have goals."""

    obstacle: str | None = None
    sure: bool = True  # otherwise `algo.hindsight = true` overrules the obstacle
    time_limit: int = 0  # in steps, if the play met one
    findings: tuple[Finding, ...] = ()

    def for_the_run(self) -> dict[str, Any]:
        """Returns what a new run's choices follow from."""
        return {"obstacle": self.obstacle, "sure": self.sure, "time_limit": self.time_limit}


def look_for_goals(envs: EnvBatch | MultiAgentBatch) -> Goals | None:
    """Returns what can be told without a step, or None if the observations have no goals."""
    if not isinstance(envs, PythonBatch | VectorBatch):
        return None
    try:
        if isinstance(env := envs.first_copy, gym.vector.VectorEnv):
            if has_goals(env.single_observation_space):
                raise Obstacle(NO_COPIES)
        elif any(has_goals(getattr(layer, "observation_space", None)) for layer in layers_of(env)):
            goal_layer(env)
            return Goals()
    except Obstacle as error:
        return _stopped_by(error)
    return None


def try_goals(envs: Any, most: int, seconds: float) -> Goals:
    """Plays at random with relabelling on, for at most so many steps and seconds."""
    envs.relabel(lambda *_: None)
    copy: Relabeller = envs.first_copy
    play, deadline, seen = random_play(envs, 0), time.monotonic() + seconds, list[dict[str, Any]]()
    with contextlib.suppress(Exception):  # a simulator may fail now and then, which the first play reports
        while len(seen) <= most and (len(seen) < 3 or time.monotonic() < deadline):
            next(play)
            seen.append(copy.unfollowed)
        with copy.pretending():
            next(play)
    copy.flush()
    if copy.obstacles:
        return _stopped_by(min(copy.obstacles, key=lambda error: not isinstance(error, Disagreement)))
    if len(seen) > LEAST_STEPS and not copy.miss:
        return _stopped_by(Obstacle(IGNORES_GOAL))._replace(sure=False)
    findings = [ok("goals", f"compute_reward agrees with step(), so hindsight can relabel; {_ends(copy)}")]
    if key := _holder_of_goal(seen):
        text = f"observation[{key!r}] holds the goal too, and hindsight changes only {DESIRED}."
        findings.append(warning("goals", f"{text} Leave it out, or add it in an ObservationWrapper."))
    return Goals(time_limit=copy.time_limit, findings=tuple(findings))


def _stopped_by(error: Obstacle) -> Goals:
    report = failed if isinstance(error, Disagreement) else warning
    return Goals(str(error), findings=(report("goals", f"There can be no hindsight, as {error}."),))


def _ends(copy: "Relabeller") -> str:
    if copy.knows_ends:
        return "compute_terminated says where episodes end"
    if copy.ends.goes_on is not None:
        return f"episodes {'go on' if copy.ends.goes_on else 'end'} at their goal"
    return f"episodes {'end' if copy.ends.is_reached(0) else 'go on'} at their goal, until one is seen not to"


def _holder_of_goal(seen: list[dict[str, Any]]) -> str | None:
    """Returns another key of these observations under which the goal, or the way to it, can be found."""
    columns = {}
    for key in seen[0] if seen and isinstance(seen[0], Mapping) else ():
        with contextlib.suppress(KeyError, TypeError, ValueError):  # text, or parts within parts
            if np.size(seen[0][key]) <= MOST_NUMBERS:
                columns[key] = np.array([np.ravel(obs[key]) for obs in seen], np.float64).T
    if not {ACHIEVED, DESIRED} <= columns.keys():
        return None
    achieved, desired = columns.pop(ACHIEVED), columns.pop(DESIRED)
    # Zeros and ones turn up anywhere, and the way to a goal of 0 is just what was achieved.
    for sought in (
        (desired, desired - achieved, achieved - desired) if np.setdiff1d(desired, [0, 1]).size else ()
    ):
        for key, own in columns.items():
            if all(np.isclose(own, row, atol=1e-6).all(axis=1).any() for row in sought):
                return key
    return None
