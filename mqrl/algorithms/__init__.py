"""The registry of algorithms. Each built-in one is a folder here, and `interface` says what it provides.

Nothing is imported until an algorithm is asked for, since the commands' help lists the names.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mqrl.algorithms.interface import Algorithm
    from mqrl.config.settings import Config

AUTO = "auto"  # in place of a name, leaves the choice to mqrl
DEFAULT = "ppo"  # what it chooses unless it has a reason for another
BUILT_IN = {
    "ppo": "ppo:Ppo",
    "impala": "impala:Impala",
    "a3c": "a3c:A3c",
    "ars": "ars:Ars",
    "dqn": "dqn:Dqn",
    "rainbow": "dqn:Rainbow",
    "ddpg": "ddpg:Ddpg",
    "td3": "ddpg:Td3",
    "sac": "sac:Sac",
    "maddpg": "maddpg:Maddpg",
    "alphazero": "alphazero:AlphaZero",
}


def built_in(name: str) -> "type[Algorithm]":
    folder, _, attribute = BUILT_IN[name].partition(":")
    algorithm: type[Algorithm] = getattr(importlib.import_module(f"{__name__}.{folder}"), attribute)
    return algorithm


def algorithm_of(config: "Config") -> "Algorithm":
    """Returns the algorithm that a config names, be it built in or the user's."""
    if config.algo.name in BUILT_IN:
        return built_in(config.algo.name)(config)
    from mqrl.algorithms.plugins import users_algorithm

    return users_algorithm(config)


def names_where(fits: "Callable[[type[Algorithm]], object]") -> str:
    """Lists the built-in algorithms that pass a test, for a message that offers alternatives."""
    return ", ".join(name for name in BUILT_IN if fits(built_in(name)))
