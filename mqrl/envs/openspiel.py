"""Adapts OpenSpiel's games to `MultiAgentEnv`. A target names one as `OpenSpiel/NAME`."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from mqrl.envs.describe import IN_INFO, describe
from mqrl.envs.ids import needs_extra
from mqrl.envs.multiagent import MultiAgentStep
from mqrl.envs.observer import Observer, observe_state
from mqrl.errors import BadInput, nearest

PREFIX = "openspiel/"


def names_a_game(target: str) -> bool:
    return target.lower().startswith(PREFIX)


def is_game(made: object) -> bool:
    """Whether the object is one of OpenSpiel's games. This does not import OpenSpiel."""
    spiel = sys.modules.get("pyspiel")
    return spiel is not None and isinstance(made, spiel.Game)


def load_game(target: str, kwargs: dict[str, Any]) -> Any:
    """Returns the game that the target names, with these parameters, or raises BadInput."""
    try:
        import pyspiel
    except ImportError:
        raise needs_extra(target, "games") from None
    name = target[len(PREFIX) :].strip().lower().replace("-", "_")
    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if name not in kinds:
        raise BadInput(f"OpenSpiel has no game {name!r}. {nearest(name, kinds)}")
    known = kinds[name].parameter_specification
    if unknown := kwargs.keys() - known.keys():
        raise BadInput(f"{name} takes no argument {min(unknown)!r}. {nearest(min(unknown), known)}")
    typed = {k: float(v) if isinstance(known[k], float) and type(v) is int else v for k, v in kwargs.items()}
    try:
        with _muted():
            return pyspiel.load_game(name, typed)
    except (RuntimeError, TypeError, LookupError, ValueError) as error:
        raise BadInput(f"OpenSpiel cannot make {name}: {error!s:.300}") from None


class OpenSpielEnv:
    """Plays a game in turns, even one with simultaneous moves. Chance moves are drawn from its own seed."""

    def __init__(self, game: Any) -> None:
        import pyspiel

        kind = game.get_type()
        if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
            raise BadInput(f"The game {kind.short_name} is a mean-field game, which mqrl cannot play.")
        about = {"name": kind.short_name, "unsearchable": _why_unsearchable(game)}
        at_once = kind.dynamics == pyspiel.GameType.Dynamics.SIMULTANEOUS
        self.game = game = pyspiel.convert_to_turn_based(game) if at_once else game
        try:
            with _muted():
                self.observer, self.metadata = Observer(game), dict[str, Any]()
        except pyspiel.SpielError as error:
            raise BadInput(f"OpenSpiel cannot observe {kind.short_name}: {error!s:.300}") from None
        shape, self._rng = self.observer.shape, np.random.default_rng()
        limit = 1.0 if len(shape) == 3 else np.inf  # a network takes it for an image only if it has bounds
        own = describe(
            spaces.Box(-limit, limit, shape), spaces.Discrete(game.num_distinct_actions()), IN_INFO
        )
        about |= {"max_moves": game.max_game_length(), "max_return": game.max_utility()}
        agents = {f"player_{n}": own for n in range(game.num_players())}
        self.spec = replace(own, agents=agents, turn_based=True, game=about)

    def reset(self, seed: int | None = None) -> MultiAgentStep:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.state, self._returns = self.game.new_initial_state(), [0.0] * self.game.num_players()
        return self._next_turn()

    def step(self, actions: Mapping[int, Any]) -> MultiAgentStep:
        self.state.apply_action(int(*actions.values()))
        return self._next_turn()

    def render(self) -> Any:
        return str(self.state)

    def close(self) -> None:
        pass

    def _next_turn(self) -> MultiAgentStep:
        """Plays any chance moves, and returns who moves next and each player's change in return."""
        state = self.state
        while state.is_chance_node():
            outcomes, odds = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(int(self._rng.choice(outcomes, p=np.divide(odds, sum(odds)))))
        before, self._returns = self._returns, state.returns()
        rewards = {n: now - then for n, (now, then) in enumerate(zip(self._returns, before, strict=True))}
        if state.is_terminal():
            return MultiAgentStep({}, rewards, dict.fromkeys(rewards))
        return MultiAgentStep({state.current_player(): observe_state(state, self.observer)}, rewards, {})


def _why_unsearchable(game: Any) -> str | None:
    """Says why a two-player tree search cannot play the game, or returns None if it can."""
    kind = game.get_type()
    faults = {
        f"has {game.num_players()} players" if game.num_players() > 1 else "has one player": (
            game.num_players() != 2
        ),
        "has simultaneous moves": kind.dynamics != kind.Dynamics.SEQUENTIAL,
        "has hidden information": kind.information != kind.Information.PERFECT_INFORMATION,
        "has chance": kind.chance_mode != kind.ChanceMode.DETERMINISTIC,
        "is not zero-sum": kind.utility != kind.Utility.ZERO_SUM,
    }
    return next((fault for fault, found in faults.items() if found), None)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Silences stderr meanwhile, since OpenSpiel's C++ prints each error before it raises it."""
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)
