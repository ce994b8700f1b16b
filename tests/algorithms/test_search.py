import functools
import math

import numpy as np
import pyspiel
import pytest

from mqrl.algorithms.alphazero import AlphaZeroSettings
from mqrl.algorithms.alphazero.search import UNTRIED_PENALTY, Search, choose_moves
from mqrl.envs.observer import observe_state
from mqrl.envs.openspiel import OpenSpielEnv

SETTINGS = AlphaZeroSettings()


class Arbitrary:
    """A fixed random linear network, which notes the size of each batch."""

    def __init__(self, env, scale):
        size = (env.observer.size, env.spec.logits + 1)
        self.weights, self.batches = scale * np.random.default_rng(0).standard_normal(size), []

    def load(self, acting):
        self.weights = -self.weights

    def __call__(self, obs, state):
        self.batches.append(len(state))
        return (obs[0].reshape(len(state), -1) @ self.weights).astype(np.float32), state


def searcher(name, scale=0.1, settings=SETTINGS):
    env = OpenSpielEnv(pyspiel.load_game(name))
    network = Arbitrary(env, scale)
    search = Search(env, network, settings, np.random.default_rng(0))
    run = functools.partial(search.run, noise=False, on_progress=lambda: None)
    return env.game, network, run, search


def after(game, *moves):
    state = game.new_initial_state()
    for move in moves:
        state.apply_action(move)
    return state


def random_positions(game, count, length):
    rng, states = np.random.default_rng(1), []
    while len(states) < count:
        state = game.new_initial_state()
        while len(state.history()) < length and not state.is_terminal():
            state.apply_action(rng.choice(state.legal_actions()))
        states += [] if state.is_terminal() else [state]
    return states


class Node:
    """PUCT the slow and obvious way, for positions far from a game's end."""

    def __init__(self, state, network):
        out = network([observe_state(state).leaves[0][None]], np.zeros((1, 0)))[0][0]
        odds = {move: math.exp(out[move]) for move in state.legal_actions()}
        self.state, self.network, self.value = state, network, math.tanh(out[-1])
        self.prior = {move: own / sum(odds.values()) for move, own in odds.items()}
        self.children, self.values = {}, {move: [] for move in odds}

    def simulate(self):
        """Returns the first player's value."""
        reach = SETTINGS.exploration * math.sqrt(sum(map(len, self.values.values())) + 1)

        def score(move):
            seen = self.values[move]
            return (np.mean(seen) if seen else self.value - UNTRIED_PENALTY) + reach * self.prior[move] / (
                1 + len(seen)
            )

        move = max(self.prior, key=score)
        if move in self.children:
            value = self.children[move].simulate()
        else:
            child = self.children[move] = Node(self.state.child(move), self.network)
            value = child.value * (1 - 2 * child.state.current_player())
        self.values[move].append(value * (1 - 2 * self.state.current_player()))
        return value


def minimax(state):
    if state.is_terminal():
        return state.returns()[0]
    return (min if state.current_player() else max)(minimax(state.child(m)) for m in state.legal_actions())


@pytest.mark.parametrize(
    ("name", "length"),
    [("connect_four(x_in_row=6)", 3), ("dots_and_boxes(num_rows=3,num_cols=3)", 12), ("chess", 2)],
)
def test_many_games_at_once_give_the_visits_and_values_of_a_plain_search_of_each(name, length):
    game, network, run, _ = searcher(name, 0.02 if name == "chess" else 0.1)
    states = random_positions(game, 4, length)
    shares, values = run(states, 25)

    for state, own, value in zip(states, shares, values, strict=True):
        root, visits = Node(state, network), np.zeros(len(own))
        for _ in range(25):
            root.simulate()
        visits[list(root.values)] = [len(seen) for seen in root.values.values()]
        np.testing.assert_allclose(own, visits / 25, atol=1e-3)
        assert value == pytest.approx(np.mean(root.values[own.argmax()]), abs=1e-4)


@pytest.mark.parametrize(("name", "length"), [("tic_tac_toe", 4), ("dots_and_boxes", 7)])
def test_with_enough_simulations_it_finds_the_true_value_and_a_move_that_keeps_it(name, length):
    game, _, run, _ = searcher(name)
    states = random_positions(game, 20, length)
    shares, values = run(states, 600)

    for state, own, value in zip(states, shares, values, strict=True):
        assert value == pytest.approx(minimax(state) * (1 - 2 * state.current_player()), abs=0.1)
        assert minimax(state.child(own.argmax())) == minimax(state)
    assert len(set(values)) > 1


def test_it_takes_a_win_and_blocks_one():
    game, _, run, _ = searcher("connect_four", 0.0)
    shares, values = run([after(game, 0, 1, 0, 1, 0, 2), after(game, 4, 1, 4, 2, 4)], 100)
    assert shares.argmax(axis=1).tolist() == [0, 4]
    assert (shares[0, 0], values[0]) == (1, 1)


def test_leaves_reach_the_network_in_batches_and_a_known_position_does_not_until_the_weights_change():
    game, network, run, search = searcher("connect_four")
    states = random_positions(game, 32, 6)
    first, _ = run(states, 10)
    assert len(network.batches) == 11
    assert np.mean(network.batches) > 28

    np.testing.assert_array_equal(run(states, 10)[0], first)
    assert len(network.batches) == 11
    search.load({})
    assert not np.array_equal(run(states, 10)[0], first)


def test_root_noise_makes_equal_positions_differ_and_never_reaches_an_illegal_move():
    game, _, run, _ = searcher("tic_tac_toe")
    states = [after(game, 4)] * 16
    assert len(np.unique(run(states, 20)[0], axis=0)) == 1
    noisy = run(states, 20, noise=True)[0]
    assert len(np.unique(noisy, axis=0)) > 8
    assert not noisy[:, 4].any()


@pytest.mark.parametrize(("heat", "played", "odds"), [(1, 9, 0.75), (0.5, 0, 0.9), (0, 0, 1), (1, 10, 1)])
def test_opening_moves_are_drawn_by_visits_at_the_temperature_and_later_ones_are_the_most_visited(
    heat, played, odds
):
    settings = AlphaZeroSettings(move_temperature=heat, opening_moves=10)
    moves = choose_moves(
        np.tile([0.25, 0, 0.75], (4000, 1)), [played] * 4000, settings, np.random.default_rng(0)
    )
    np.testing.assert_allclose(np.bincount(moves) / 4000, [1 - odds, 0, odds], atol=0.02)
