"""Gives copies new keyword arguments between two of their episodes."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from mqrl.config.tables import Table

METHOD = "set_kwargs"  # by which an environment takes new arguments in place of being rebuilt

# From a copy's number and its old and new arguments to the environment that has the new ones.
Renew = Callable[[int, Table, Table], Any]


class Arguments:
    """The arguments that each copy of a batch has, and those that it is to have from its next episode on."""

    def __init__(self, kwargs: Table, count: int, renew: Renew = lambda *_: None) -> None:
        self.wanted = kwargs
        self.behind: set[int] = set()  # the copies whose present episode has other arguments
        self.seeds = [0] * count  # each copy's last one
        self._held, self._renew, self._is_news = [kwargs] * count, renew, False

    def change(self, kwargs: Table) -> None:
        """Asks for these arguments, and for scores that start afresh."""
        self.wanted, self._is_news = kwargs, True
        self.behind.clear()
        self.behind.update(n for n, held in enumerate(self._held) if held != kwargs)

    def take_news(self) -> bool:
        """Returns whether `change` was called since the last call."""
        is_news, self._is_news = self._is_news, False
        return is_news

    def renew(self, n: int) -> Any:
        """Gives copy n the wanted arguments, and returns its environment, which needs a seeded reset."""
        env = self._renew(n, self._held[n], self.wanted)
        self._held[n], self.seeds[n] = self.wanted, next_seed(self.seeds[n])
        self.behind.discard(n)
        return env


def next_seed(seed: int) -> int:
    """Returns the seed for a copy that starts again, so that a lockstep run still repeats."""
    return int(np.random.default_rng(seed).integers(2**29))


def set_in_place(env: Any, old: Table, new: Table, factory_defaults: Table) -> bool:
    """Calls the environment's `set_kwargs`. Returns False if it has none, or none that can make this change.

    An argument that is no longer given is passed with the factory's default, or the environment would keep
    its earlier value.
    """
    if hasattr(env, "has_wrapper_attr"):
        method = env.get_wrapper_attr(METHOD) if env.has_wrapper_attr(METHOD) else None
    else:
        method = getattr(env, METHOD, None) or getattr(getattr(env, "unwrapped", None), METHOD, None)
    if not callable(method):
        return False
    parameters = inspect.signature(method).parameters
    changed = {
        key for key in {*old, *new} if key not in old or key not in new or not _same(old[key], new[key])
    }
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    known = {key: value for key, value in factory_defaults.items() if key in parameters or key in old} | new
    given = {key: value for key, value in known.items() if takes_all or key in parameters}
    # `gym.make` keeps that one for its own wrapper.
    if changed - given.keys() or ("max_episode_steps" in changed and "max_episode_steps" not in parameters):
        return False
    try:
        inspect.signature(method).bind(**given)
    except TypeError:  # it needs one that is not given, and whose default is not known
        return False
    method(**given)
    return True


def defaults_of(factory: Any) -> Table:
    """Returns the default of each of a function's or a class's arguments that has one."""
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):  # written in C
        return {}
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _same(old: Any, new: Any) -> bool:
    try:
        return old is new or bool(np.all(old == new))
    except ValueError:  # arrays of two shapes
        return False
