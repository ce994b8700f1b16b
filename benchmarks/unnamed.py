"""Gymnasium's tasks as factories, for which mqrl has no preset: `unnamed.py:Hopper_v4` makes Hopper-v4."""

import re
from collections.abc import Callable

import gymnasium as gym


def factory_name(env_id: str) -> str:
    return env_id.replace("/", "__").replace("-", "_")


def __getattr__(name: str) -> Callable[[], gym.Env]:
    if not re.fullmatch(r"\w+_v\d+", name):
        raise AttributeError(name)

    def make() -> gym.Env:
        if name.startswith("MinAtar__") and "MinAtar/Breakout-v1" not in gym.registry:
            from minatar.gym import register_envs

            register_envs()
        return gym.make(name.replace("__", "/").replace("_", "-"))

    return make
