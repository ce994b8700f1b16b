"""Turns a state of an OpenSpiel game into an observation. `mqrl.load` uses it, so it imports little."""

from typing import Any

import numpy as np

from mqrl.envs.multiagent import AgentObs
from mqrl.errors import BadInput


class Observer:
    """A player's view of a state: the game's own tensor, and one more plane or number for the player."""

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
        """Writes the view from the last `look` into a flat row."""
        row[: self.tensor.size], row[self.tensor.size :] = self.tensor, player


def observe_state(state: Any, observer: Observer | None = None) -> AgentObs:
    """Returns the observation and the legal moves of the player who is to move."""
    if (player := state.current_player()) < 0:
        raise BadInput("No player is to move in this state.")
    observer = observer or Observer(state.get_game())
    obs, mask = np.empty(observer.shape, np.float32), np.zeros(state.num_distinct_actions(), bool)
    observer.look(state, player)
    observer.write(obs.reshape(-1), player)
    mask[state.legal_actions()] = True
    return AgentObs([obs], mask)
