"""Decides whether a new run relabels its steps, from its settings and what the probe found of goals."""

import logging
from typing import Any

from mqrl.algorithms.interface import Fitted
from mqrl.config.algo import ReplaySettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput

log = logging.getLogger(__name__)

KEY = "algo.hindsight"
HAS_GOALS = "the environment has goals"
LEAST_GAMMA = 0.9
_NEEDS = (
    f"{KEY} needs a Python environment of one agent, with achieved_goal and desired_goal in a Dict "
    "observation, and the method compute_reward(achieved_goal, desired_goal, info)."
)


def can_relabel(found: dict[str, Any] | None) -> bool:
    """Whether the probe found goals, and nothing in the way of relabelling them."""
    return bool(found and found.get("goals") and not found["goals"]["obstacle"])


def is_open(config: Config) -> bool:
    """Whether the run could have hindsight, and nobody has said if it does."""
    return isinstance(config.algo, ReplaySettings) and config.algo.hindsight is None


def fitted_hindsight(config: Config, found: dict[str, Any] | None) -> dict[str, Fitted]:
    """Returns the choices for an environment with goals. Refuses hindsight that is asked for in vain."""
    goals = found.get("goals") if found else None
    if refusal := _refusal(config, goals):
        raise BadInput(refusal)
    if not (goals and isinstance(config.algo, ReplaySettings)):
        return {}
    if config.offline and not config.start.archive:
        why = "an offline run has only its demonstrations, which are not relabelled"
        if config.hindsight:
            raise BadInput(f"{KEY} is true, but {why}.")
        return {KEY: Fitted(False, why)}
    fitted = {KEY: Fitted(not goals["obstacle"], goals["obstacle"] or HAS_GOALS)}
    if config.hindsight or (is_open(config) and not goals["obstacle"]):
        fitted["algo.n_steps"] = Fitted(1, "the actions that follow a relabelled step had another goal")
        gamma = round(max(1 - 1 / goals["time_limit"], LEAST_GAMMA), 3) if goals["time_limit"] else 1
        if gamma < config.algo.gamma and not config.curriculum.stages:  # whose episodes may grow
            fitted["algo.gamma"] = Fitted(
                gamma, f"an episode has {goals['time_limit']} steps to reach its goal"
            )
    return fitted


def confirm(config: Config, found: dict[str, Any]) -> None:
    """Refuses an environment that a run with hindsight can no longer relabel, and logs the probe's doubts."""
    if refusal := _refusal(config, found.get("goals")):
        raise BadInput(f"{refusal} To do without hindsight, pick another --run.")
    for finding in found["findings"] if config.hindsight and can_relabel(found) else ():
        if (finding["name"], finding["status"]) == ("goals", "warning"):
            log.warning("%s", finding["text"])


def _refusal(config: Config, goals: dict[str, Any] | None) -> str | None:
    if not config.hindsight:
        return None
    if not goals:
        return _NEEDS
    return f"{KEY} is true, but {goals['obstacle']}." if goals["obstacle"] and goals["sure"] else None
