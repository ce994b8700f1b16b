"""OpenSpiel's games, as tables. A target names one as `OpenSpiel/NAME`."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from mqrl.envs.describe import describe
from mqrl.envs.ids import needs_extra
from mqrl.envs.table import News, Sight
from mqrl.errors import BadInput, nearest
from mqrl.wire.spaces import MASK_KEY

PREFIX = "openspiel/"


def names_a_game(target: str) -> bool:
    return target.lower().startswith(PREFIX)


def is_game(made: object) -> bool:
    spiel = sys.modules.get("pyspiel")
    return spiel is not None and isinstance(made, spiel.Game)


def load_game(target: str, kwargs: dict[str, Any]) -> Any:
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
    except (pyspiel.SpielError, TypeError) as error:
        raise BadInput(f"OpenSpiel cannot make {name}: {error!s:.300}") from None


class Observer:
    """A player's view of a state: the game's own tensor, and one more plane or number with its seat."""

    def __init__(self, game: Any) -> None:
        import pyspiel
        from open_spiel.python.observation import make_observation

        kind = game.get_type()
        if not (kind.provides_observation_tensor or kind.provides_information_state_tensor):
            raise BadInput(f"The game {kind.short_name} gives no observation tensor to learn from.")
        recalls = not kind.provides_observation_tensor
        self._view = make_observation(
            game, pyspiel.IIGObservationType(perfect_recall=True) if recalls else None
        )
        self.tensor: np.ndarray = self._view.tensor  # flat, and overwritten by each `look`
        self.look = self._view.set_from
        own = [] if recalls else game.observation_tensor_shape()
        is_board = len(own) == 3 and np.prod(own) == self.tensor.size
        self.shape = (own[0] + 1, *own[1:]) if is_board else (self.tensor.size + 1,)
        self.size = int(np.prod(self.shape))

    def write(self, row: np.ndarray, player: int) -> None:
        """What was last looked at, into a flat row."""
        row[: self.tensor.size], row[self.tensor.size :] = self.tensor, player


class GameTable:
    def __init__(self, game: Any) -> None:
        import pyspiel

        kind = game.get_type()
        if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
            raise BadInput(f"The game {kind.short_name} is a mean-field game, which mqrl cannot play.")
        about = {"name": kind.short_name, "unsearchable": _why_unsearchable(game)}
        at_once = kind.dynamics == pyspiel.GameType.Dynamics.SIMULTANEOUS
        self.game = game = pyspiel.convert_to_turn_based(game) if at_once else game
        self.observer, self.metadata = Observer(game), dict[str, Any]()
        shape, self._rng = self.observer.shape, np.random.default_rng()
        limit = 1.0 if len(shape) == 3 else np.inf  # bounds are what make it a board, and not a table
        own = describe(
            spaces.Box(-limit, limit, shape), spaces.Discrete(game.num_distinct_actions()), {MASK_KEY: None}
        )
        about |= {"max_moves": game.max_game_length(), "max_return": game.max_utility()}
        agents = {f"player_{n}": own for n in range(game.num_players())}
        self.spec = replace(own, agents=agents, turn_based=True, game=about)

    def reset(self, seed: int | None = None) -> News:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.state, self._returns = self.game.new_initial_state(), [0.0] * self.game.num_players()
        return self._next_turn()

    def step(self, actions: Mapping[int, Any]) -> News:
        self.state.apply_action(int(*actions.values()))
        return self._next_turn()

    def render(self) -> Any:
        return str(self.state)

    def close(self) -> None:
        pass

    def _next_turn(self) -> News:
        state = self.state
        while state.is_chance_node():
            outcomes, odds = zip(*state.chance_outcomes(), strict=True)
            state.apply_action(int(self._rng.choice(outcomes, p=np.divide(odds, sum(odds)))))
        before, self._returns = self._returns, state.returns()
        rewards = {n: now - then for n, (now, then) in enumerate(zip(self._returns, before, strict=True))}
        if state.is_terminal():
            return News({}, rewards, dict.fromkeys(rewards))
        return News({state.current_player(): sight_of(state, self.observer)}, rewards, {})


def sight_of(state: Any, observer: Observer | None = None) -> Sight:
    """Of the player who is to move."""
    if (player := state.current_player()) < 0:
        raise BadInput("No player is to move in this state.")
    observer = observer or Observer(state.get_game())
    obs, mask = np.empty(observer.shape, np.float32), np.zeros(state.num_distinct_actions(), bool)
    observer.look(state, player)
    observer.write(obs.reshape(-1), player)
    mask[state.legal_actions()] = True
    return Sight([obs], mask)


def _why_unsearchable(game: Any) -> str | None:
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
    """OpenSpiel's C++ prints each error before it raises it."""
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)
