"""`mqrl play`, in which a person plays against a version in the terminal."""

import contextlib
import sys
from collections import Counter
from typing import Annotated, Any

import numpy as np
from typer import Option

from mqrl.api.terminal import number, say
from mqrl.cli import options as o
from mqrl.cli.output import print_result
from mqrl.envs.make import make_batch
from mqrl.envs.multiagent import AgentObs, MultiAgentBatch
from mqrl.envs.openspiel import OpenSpielEnv
from mqrl.errors import BadInput
from mqrl.evaluator.on_request import with_simulations
from mqrl.evaluator.scoring import Scorer
from mqrl.fleet.location import RunLocation
from mqrl.multiagent.episode import MultiAgentEpisode
from mqrl.multiagent.matches import MatchResult, Player
from mqrl.run.record import Record, open_run, require_same_spaces
from mqrl.run.stored.champions import champions
from mqrl.run.stored.code import ready_to_play
from mqrl.run.stored.versions import load_version
from mqrl.run.worker import temporary_slot

MAX_LINE = 1000
_PIECES = "xo+*#@%&"


@o.grouped
def play(
    version: Annotated[
        str | None, Option("--version", metavar="V", help="By default the champion, or else the latest.")
    ] = None,
    seat: Annotated[
        str, Option("--seat", metavar="N", help="Yours: 1 moves first. Or an agent's name.")
    ] = "1",
    simulations: o.Simulations = None,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Play a game against the champion. Type a move's number or name, or quit."""
    location = RunLocation.of(*where)
    objects, record = open_run(location.store, location.run)
    record = ready_to_play(objects, record)
    record, yours = with_simulations(record, simulations), _find_agent(record, seat)
    found, tensors = load_version(objects, version or ("champion" if champions(objects) else "latest"))
    show = say if as_json else print_result
    with (
        temporary_slot(location.live_broker(objects, record), record.config, "play") as slot,
        contextlib.closing(make_batch(record.config, 1, slot)) as envs,
    ):
        seed = int(np.random.default_rng().integers(2**30))
        envs.reset(seed)
        require_same_spaces(record, envs.spec)
        assert isinstance(envs, MultiAgentBatch)
        show(f"You are {list(record.spec.agents)[yours]}, against version {found} of {objects.run!r}.")
        game = _Game(MultiAgentEpisode(envs.copies[0], envs.copies[0].reset()), yours, show)
        ended = game.play(Scorer(record, envs, lambda: None).version(tensors))
    result = MatchResult(game.episode, (yours,))
    outcome = {1: "win", 0.5: "draw", 0: "loss"}[result.points] if ended else "quit"
    text = {"win": "You win", "draw": "It is a draw", "loss": "You lose", "quit": "You left the game"}[
        outcome
    ]
    document = {"run": objects.run, "version": found, "outcome": outcome, "return": result.our_return}
    print_result(f"{text}, with a return of {number(result.our_return)}.", document, as_json=as_json)


def _find_agent(record: Record, seat: str) -> int:
    """Returns the index of the agent that `--seat` names, if a person can play it."""
    names, seat = list(record.spec.agents), seat.strip()
    if not names:
        raise BadInput(
            f"mqrl play needs an environment with several agents, and {record.config.env.target} has one."
        )
    numbers = {str(n + 1): n for n in range(len(names))} | {name: n for n, name in enumerate(names)}
    if seat not in numbers:
        raise BadInput(f"--seat is 1 to {len(names)}, or a name such as {names[0]!r}, not {seat[:40]!r}.")
    if (action := record.spec.agents[names[numbers[seat]]].action).tree["kind"] != "discrete":
        raise BadInput(f"A person can play only one Discrete action, and that seat has {action!s:.200}.")
    return numbers[seat]


class _Game:
    """One episode, in which a person plays one agent and a version plays the others."""

    def __init__(self, episode: MultiAgentEpisode, yours: int, show: Any) -> None:
        self.episode, self._yours, self._show = episode, yours, show
        self._names, self._specs = zip(*episode.env.spec.agents.items(), strict=True)
        self._openspiel: Any = episode.env if isinstance(episode.env, OpenSpielEnv) else None

    def play(self, opponent: Player) -> bool:
        """Plays the episode, and returns False if the person left before its end."""
        episode = self.episode
        while episode.to_move:
            others = [agent for agent in episode.to_move if agent != self._yours]
            moves = opponent.moves([(episode, agent) for agent in others]) if others else []
            actions = dict(zip(others, moves, strict=True))
            if self._yours in episode.to_move and (seen := episode.agents[self._yours].obs):
                self._show(f"\n{self._view(seen)}")
                if (move := self._ask(seen)) is None:
                    return False
                actions[self._yours] = move
            for agent in others if not self._hides_moves else ():
                self._show(f"{self._names[agent]} plays {self._label(agent, actions[agent])}.")
            episode.step(actions)
        if self._openspiel:
            self._show(f"\n{str(self._openspiel.state).rstrip()}")
        return True

    @property
    def _hides_moves(self) -> bool:
        kind = self._openspiel and self._openspiel.game.get_type()
        return bool(kind) and kind.information != kind.Information.PERFECT_INFORMATION

    def _ask(self, seen: AgentObs) -> int | None:
        """Asks until the person types a legal move, and returns it, or None if they quit."""
        spec = self._specs[self._yours]
        first = int(spec.action.leaves[0].low[0])
        legal = (
            first + (np.arange(spec.logits) if seen.mask is None else np.flatnonzero(seen.mask))
        ).tolist()
        names = {self._name(self._yours, move): move for move in legal} | {str(m): m for m in legal}
        # Case counts only where it must: in chess, bxc3 is a pawn's move and Bxc3 a bishop's.
        alike = Counter(name.lower() for name in names)
        loose = {name.lower(): move for name, move in names.items() if alike[name.lower()] == 1}
        while True:
            self._show(f"Your move: {', '.join(self._label(self._yours, move) for move in legal)}")
            try:
                line = _read_line()
            except KeyboardInterrupt:
                return None
            typed = line.strip()
            if (move := names.get(typed, loose.get(typed.lower()))) is not None:
                return int(move)
            if not line or typed.lower() in ("q", "quit", "exit"):
                return None
            self._show(f"{typed[:40]!r} is not a legal move.")

    def _name(self, agent: int, move: Any) -> str:
        return str(self._openspiel.state.action_to_string(agent, int(move)) if self._openspiel else move)

    def _label(self, agent: int, move: Any) -> str:
        return f"{move} ({name})" if (name := self._name(agent, move)) != str(move) else name

    def _view(self, seen: AgentObs) -> str:
        """Returns the state of the game as text, as far as the person may see it."""
        if self._openspiel and not self._hides_moves:
            return str(self._openspiel.state).rstrip()
        if self._openspiel and self._openspiel.game.get_type().provides_observation_string:
            return str(self._openspiel.state.observation_string(self._yours)).rstrip()
        return "\n".join(map(_board_text, seen.leaves))


def _read_line() -> str:
    """Reads a line, which is empty at the end of input.

    The rest of a long line is skipped, or it could pass for a move.
    """
    line = rest = sys.stdin.buffer.readline(MAX_LINE) if sys.stdin else b""
    while len(rest) == MAX_LINE and not rest.endswith(b"\n"):
        rest = sys.stdin.buffer.readline(MAX_LINE)
    return line.decode("utf-8-sig", "replace")


def _board_text(obs: np.ndarray) -> str:
    """Draws a board with a plane for each kind of piece, as PettingZoo's have. Anything else is listed."""
    if obs.ndim != 3 or obs.shape[2] > len(_PIECES) or obs.size > 4000 or not np.isin(obs, (0, 1)).all():
        return np.array2string(obs, precision=3, threshold=200)
    cells = np.where(obs.any(axis=2), np.array(list(_PIECES))[obs.argmax(axis=2)], ".")
    return "\n".join(" ".join(row) for row in cells)
