"""PUCT tree search (Silver et al. 2018, "AlphaZero") in many games at once.

Each simulation takes one path in every game, so the leaves reach the network as one batch. Positions whose
result is certain are marked as they are found, and not searched again (Winands et al. 2008, "MCTS-Solver").
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mqrl.acting.forward import Forward
from mqrl.algorithms.alphazero import AlphaZeroSettings
from mqrl.envs.openspiel import OpenSpielEnv
from mqrl.wire.tensors import Tensors

CACHED_POSITIONS, CACHED_NUMBERS = 1 << 17, 1 << 23
UNTRIED_PENALTY = 0.2  # a move that has not been tried is taken to be this much worse than its position
_NO_MOVE = -2.0  # a certain value below all others, for the unused places in a node


class Search:
    """Searches positions of one game with a network, whose outputs it caches by position."""

    def __init__(
        self, env: OpenSpielEnv, forward: Forward, settings: AlphaZeroSettings, rng: np.random.Generator
    ) -> None:
        self._forward, self._settings, self._rng = forward, settings, rng
        self._observer, self._moves = env.observer, env.spec.logits
        self._max_return = env.game.max_utility()
        # The same positions come up in the next move's search, and in the openings of all games.
        self._rows: dict[tuple[int, int], int] = {}
        self._cache_size = min(CACHED_POSITIONS, CACHED_NUMBERS // self._moves)
        self._outputs = np.zeros((0, self._moves + 1), np.float32)

    def load(self, acting: Tensors) -> None:
        self._forward.load(acting)
        self._rows.clear()

    def run(
        self, states: Sequence[Any], simulations: int, *, noise: bool, on_progress: Callable[[], None]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each move's share of the visits [G, moves], and the value for the player to move [G].

        With `noise`, Dirichlet noise is mixed into the roots' priors.
        """
        s, games = self._settings, len(states)
        tree, roots = _Forest(games * (simulations + 1)), np.arange(games)
        self._expand(tree, roots, list(states))
        if noise and s.noise_share:
            legal = tree.certain[roots] != _NO_MOVE
            drawn = (self._rng.gamma(s.noise_alpha, size=legal.shape) + 1e-30) * legal
            tree.prior[roots] += s.noise_share * (drawn / drawn.sum(1, keepdims=True) - tree.prior[roots])
        for simulation in range(1, simulations + 1):
            if not len(open_roots := roots[~tree.solved[roots]]):
                break
            self._simulate(tree, open_roots, simulation * games)
            on_progress()
        return tree.results(roots, self._moves)

    def _simulate(self, tree: "_Forest", roots: np.ndarray, first_node: int) -> None:
        """Follows one path from each root, expands or proves its leaf, and backs the value up."""
        node, edge = tree.descend(roots, self._settings.exploration)
        value = tree.certain[node, edge] * tree.sign[node]  # for the first player; NaN if the position is new
        new = np.flatnonzero(np.isnan(value))
        moves = zip(node[new].tolist(), tree.move[node[new], edge[new]].tolist(), strict=True)
        states = [tree.states[parent].child(move) for parent, move in moves]
        over = np.array([state.is_terminal() for state in states], bool)
        if len(ends := new[over]):
            value[ends] = [state.returns()[0] / self._max_return for state in states if state.is_terminal()]
            tree.prove(node[ends], edge[ends], value[ends])
        if len(new := new[~over]):
            leaves = first_node + roots[new]
            tree.child[node[new], edge[new]] = leaves
            tree.parent[leaves], tree.edge[leaves] = node[new], edge[new]
            self._expand(tree, leaves, [state for state in states if not state.is_terminal()])
            value[new] = tree.value[leaves] * tree.sign[leaves]
        tree.back_up(node, edge, value)

    def _expand(self, tree: "_Forest", nodes: np.ndarray, states: list[Any]) -> None:
        """Fills in new nodes: their legal moves, and the network's priors and value."""
        players, legal = [state.current_player() for state in states], [s.legal_actions() for s in states]
        out = self._evaluate(states, players)
        counts = np.array([len(moves) for moves in legal])
        tree.widen(counts.max())
        used = np.arange(tree.move.shape[1]) < counts[:, None]
        moves = np.zeros(used.shape, np.int32)
        moves[used] = [move for own in legal for move in own]
        logits = np.where(used, np.take_along_axis(out, moves, axis=1), -np.inf)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        tree.move[nodes], tree.prior[nodes] = moves, odds / odds.sum(axis=1, keepdims=True)
        tree.certain[nodes] = np.where(used, np.nan, _NO_MOVE)
        tree.sign[nodes], tree.value[nodes] = 1 - 2 * np.array(players), np.tanh(out[:, -1])
        tree.states.update(zip(nodes.tolist(), states, strict=True))

    def _evaluate(self, states: list[Any], players: list[int]) -> np.ndarray:
        """Returns the network's logits and value [N, moves + 1], from the cache where it can."""
        observer, known = self._observer, self._rows
        if len(known) + len(states) > len(self._outputs):
            known.clear()
            self._outputs = np.zeros((max(self._cache_size, len(states)), self._moves + 1), np.float32)
        first, rows, obs = len(known), [], np.empty((len(states), observer.size), np.float32)
        for state, player in zip(states, players, strict=True):
            observer.look(state, player)
            key = (hash(observer.tensor.tobytes()), player)
            if (row := known.get(key)) is None:
                row = known[key] = len(known)
                observer.write(obs[row - first], player)
            rows.append(row)
        if count := len(known) - first:
            batch = [obs[:count].reshape(count, *observer.shape)]
            self._outputs[first : len(known)] = self._forward(batch, np.zeros((count, 0), np.float32))[0]
        return self._outputs[rows]


class _Forest:
    """The trees of all games. A node is a row, with a column for each legal move.

    Values are those of the player who moves at the node. `certain` holds a move's proven value, or NaN.
    """

    def __init__(self, nodes: int) -> None:
        self.states: dict[int, Any] = {}
        self.parent, self.edge = np.full((2, nodes), -1)
        self.sign, self.value = np.zeros((2, nodes), np.float32)  # the sign is 1 where the first player moves
        self.solved = np.zeros(nodes, bool)
        self.move, self.child = np.zeros((2, nodes, 0), np.int32)
        self.prior, self.visits, self.total, self.certain = np.zeros((4, nodes, 0), np.float32)

    def widen(self, moves: int) -> None:
        """Makes room for so many legal moves in a node.

        Columns are added only on need, since games such as chess have thousands of moves, and few of them
        legal.
        """
        if (more := moves - self.move.shape[1]) > 0:
            for name in ("move", "child", "prior", "visits", "total", "certain"):
                filler = _NO_MOVE if name == "certain" else 0
                setattr(self, name, np.pad(getattr(self, name), ((0, 0), (0, more)), constant_values=filler))

    def descend(self, roots: np.ndarray, exploration: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the node and edge at which each root's best path meets an untried or a proven move."""
        nodes, edges, going = roots.copy(), np.zeros_like(roots), np.arange(len(roots))
        while len(going):
            node = nodes[going]
            visits, certain = self.visits[node], self.certain[node]
            bonus = exploration * np.sqrt(visits.sum(axis=1, keepdims=True) + 1) * self.prior[node]
            score = self._q(node, visits, certain) + bonus / (visits + 1)
            edges[going] = edge = np.where(certain <= -1, -np.inf, score).argmax(axis=1)
            child = self.child[node, edge]
            deeper = (child > 0) & ~self.solved[child]
            going = going[deeper]
            nodes[going] = child[deeper]
        return nodes, edges

    def back_up(self, node: np.ndarray, edge: np.ndarray, value: np.ndarray) -> None:
        """Adds a visit and the first player's value to each edge from these up to the roots."""
        while len(node):
            self.visits[node, edge] += 1
            self.total[node, edge] += value * self.sign[node]
            node, edge, value = self._up(node, value)

    def prove(self, node: np.ndarray, edge: np.ndarray, value: np.ndarray) -> None:
        """Records the certain values of moves, and passes up what that solves.

        A position is solved once one move wins, or the results of all are certain.
        """
        while len(node):
            self.certain[node, edge] = value * self.sign[node]
            best = np.nanmax(self.certain[node], axis=1)
            solved = (best >= 1) | ~np.isnan(self.certain[node]).any(axis=1)
            self.solved[node[solved]] = True
            node, edge, value = self._up(node[solved], (best * self.sign[node])[solved])

    def results(self, roots: np.ndarray, moves: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each root's visit shares and its best move's value. Moves proven worse get no share."""
        visits, certain = self.visits[roots], self.certain[roots]
        best = np.nan_to_num(certain, nan=_NO_MOVE).max(axis=1, keepdims=True)
        worth_playing = np.where(self.solved[roots, None], certain == best, ~(certain <= -1))
        weight = (visits + 1e-3 * self.prior[roots] + 1e-12) * worth_playing
        shares, (game, edge) = np.zeros((len(roots), moves), np.float32), np.nonzero(worth_playing)
        shares[game, self.move[game, edge]] = (weight / weight.sum(axis=1, keepdims=True))[game, edge]
        return shares, self._q(roots, visits, certain)[roots, weight.argmax(axis=1)].clip(-1, 1)

    def _q(self, node: np.ndarray, visits: np.ndarray, certain: np.ndarray) -> np.ndarray:
        """Returns each move's value: the proven one, else the mean of its visits, else a guess."""
        untried = self.value[node, None] - UNTRIED_PENALTY
        mean = np.where(visits > 0, self.total[node] / np.maximum(visits, 1), untried)
        return np.where(np.isnan(certain), mean, certain)

    def _up(self, node: np.ndarray, value: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the parents of the nodes that are no roots, with the edges from them and the values."""
        inner = self.parent[node] >= 0
        return self.parent[node[inner]], self.edge[node[inner]], value[inner]


def choose_moves(
    shares: np.ndarray, played: Sequence[int], settings: AlphaZeroSettings, rng: np.random.Generator
) -> list[int]:
    """Returns a move for each game, given its visit shares and how many moves it has had.

    Early in a game, the move is drawn by the visits at a temperature. After `opening_moves`, it is the most
    visited.
    """
    with np.errstate(divide="ignore"):
        scores = np.log(shares)
    heat = settings.move_temperature * (np.array(played) < settings.opening_moves)
    moves: list[int] = (scores + heat[:, None] * rng.gumbel(size=shares.shape)).argmax(axis=1).tolist()
    return moves
