import logging
from collections import defaultdict

import numpy as np
import pyspiel
import pytest

from mqrl.errors import BadInput
from mqrl.run.stored.champions import champions, promote, read_league
from mqrl.run.stored.versions import load_version
from tests.support.games import DQN, PPO, game_record, game_run, make_champion, watch_games

pytestmark = pytest.mark.usefixtures("champions_seen_at_once")

LOWEST, HIGHEST = -100 * np.arange(9), 100 * np.arange(9)


def habit(moves, seat):
    """Which of min and max that seat's moves always were, among the free squares."""
    return {
        rule
        for rule in (min, max)
        if all(moves[t] == rule(set(range(9)) - set(moves[:t])) for t in range(seat, len(moves), 2))
    }


def first_players_return(moves):
    state = pyspiel.load_game("tic_tac_toe").new_initial_state()
    for move in moves:
        state.apply_action(move)
    return state.returns()[0]


def test_a_game_has_one_opponent_seats_alternate_and_each_result_is_reported_against_the_right_one():
    run = game_run(PPO | {"collector.segment_steps": 3, "policy_map.capacity": 1})
    make_champion(run, 10, LOWEST)
    make_champion(run, 20, HIGHEST)
    games = watch_games(run)
    outcomes = np.concatenate([run.collect()["outcomes"] for _ in range(80)])

    assert set(outcomes[:, 0]) == {10, 20}
    played = defaultdict(int)
    for (copy, moves), (opponent, points) in zip(games, outcomes, strict=True):
        learner = (copy + played[copy]) % 2
        played[copy] += 1
        assert {10: min, 20: max}[opponent] in habit(moves, 1 - learner)
        assert 2 * points - 1 == first_players_return(moves) * (1 - 2 * learner)


def test_only_the_learners_moves_are_sent_and_its_last_one_gets_the_loss_that_came_a_turn_later():
    run = game_run(PPO | {"collector.envs": 1, "collector.segment_steps": 3})
    make_champion(run, 10, LOWEST)
    games = watch_games(run)
    segments = [segment for _ in range(60) if "0/valid" in (segment := run.collect())]
    choice, reward, ended = (
        np.concatenate([s[f"0/{name}"] for s in segments]).ravel()
        for name in ("choice", "reward", "terminated")
    )

    own = [moves[n % 2 :: 2] for n, (_, moves) in enumerate(games)]
    results = [first_players_return(moves) * (1 - 2 * (n % 2)) for n, (_, moves) in enumerate(games)]
    assert choice[: sum(map(len, own))].tolist() == [move for moves in own for move in moves]
    assert reward[ended].tolist() == results
    assert -1 in results
    assert not reward[~ended].any()


def test_with_no_champion_yet_it_plays_itself_and_reports_no_outcome():
    segment = game_run(PPO).collect()
    assert len(segment["episodes"]) > 5
    assert len(segment["outcomes"]) == 0


@pytest.mark.parametrize(("sampling", "odds"), [("uniform", [0.3, 0.3, 0.4]), ("hard", [0.006, 0.594, 0.4])])
def test_the_champion_has_its_share_and_the_rest_of_the_pool_is_drawn_as_set(sampling, odds):
    settings = {"selfplay.pool_size": 3, "selfplay.champion_share": 0.4, "selfplay.sampling": sampling}
    run = game_run(PPO | settings)
    for number in (1, 2, 3, 4):
        make_champion(run, number)
    run.update(run.collect() | {"outcomes": np.array([(2, 1.0), (3, 0.0), (99, 1.0)] * 500)})
    run.restart()

    orders = run.trainer.weights()["acting"]
    assert orders["orders.opponents"].tolist() == [2, 3, 4]
    np.testing.assert_allclose(orders["orders.odds"], odds, atol=1e-3)
    assert run.trainer.status_fields()["league"]["scores"] == pytest.approx({"2": 1, "3": 0}, abs=1e-3)


def test_ratings_add_up_along_the_line_and_an_old_champion_can_return():
    run = game_run(PPO)
    make_champion(run, 5, LOWEST)
    parts = {part: run.objects.read(champions(run.objects)[0], part) for part in ("acting", "rest")}
    promote(run.objects, 9, parts, 100)
    promote(run.objects, 12, parts, 35.5)
    promote(run.objects, 9, parts)

    league = read_league(run.objects, {"scores": {"12": 0.6}})
    assert [tuple(entry.values()) for entry in league["pool"]] == [
        (5, 0, None),
        (12, 135.5, 0.6),
        (9, 135.5, None),
    ]
    assert league["champion"] == load_version(run.objects, " Champion")[0] == 9


def test_a_damaged_champion_is_named_once_and_play_goes_on(caplog):
    run = game_run(PPO)
    make_champion(run, 7)
    run.objects.store.put(run.objects.key(champions(run.objects)[0], "acting"), b"rot")
    with caplog.at_level(logging.WARNING):
        assert all(len(run.collect()["episodes"]) for _ in range(3))
    assert caplog.text.count("Champion 7 is damaged") == 1


@pytest.mark.parametrize(
    ("target", "settings", "complaint"),
    [
        ("CartPole-v1", {}, "selfplay.enabled needs an environment with several agents"),
        ("mpe2.simple_spread_v4:parallel_env", {}, "two agents that share one policy. This run has 3 agents"),
        ("OpenSpiel/tic_tac_toe", {"policies.p.agents": "*", "policies.p.separate": True}, "2 policies"),
        ("OpenSpiel/tic_tac_toe", {"staleness.lockstep": True}, "cannot keep staleness.lockstep"),
        (
            "OpenSpiel/tic_tac_toe",
            {"stop.target_return": 1, "eval.enabled": False},
            "self-play, a target",
        ),
        ("OpenSpiel/tic_tak_toe", {}, "Did you mean 'tic_tac_toe'"),
        ("OpenSpiel/connect_four", {"env.kwargs.colums": 5}, "Did you mean 'columns'"),
        ("OpenSpiel/connect_four", {"env.kwargs.columns": "many"}, "OpenSpiel cannot make connect_four"),
        ("OpenSpiel/nfg_game", {}, "OpenSpiel cannot make nfg_game"),
        ("OpenSpiel/crossword", {}, "OpenSpiel cannot observe crossword"),
    ],
)
def test_a_run_that_cannot_play_itself_is_refused_with_the_reason(target, settings, complaint):
    with pytest.raises(BadInput, match=complaint):
        game_record(target, PPO | settings)


@pytest.mark.parametrize("target", ["OpenSpiel/kuhn_poker", "openspiel/Matrix-RPS", "OpenSpiel/pig"])
def test_games_with_chance_hidden_cards_or_simultaneous_moves_train_with_ppo(target):
    run = game_run(PPO, target)
    make_champion(run, 1)
    assert np.isfinite(float(run.update(run.collect())["policy_loss"]))


@pytest.mark.parametrize("settings", [PPO | {"network.memory": "gru"}, DQN, DQN | {"algo.name": "rainbow"}])
def test_a_memory_or_a_replay_algorithm_trains_against_a_champion_also_after_a_restart(settings):
    run = game_run(settings)
    make_champion(run, 1)
    first = run.trainer.weights()["acting"]["policy.bias"].copy()
    for _ in range(3):
        run.update(run.collect())
        run.restart()
    assert set(run.trainer.status_fields()["league"]["scores"]) == {"1"}
    assert np.isfinite(bias := run.trainer.weights()["acting"]["policy.bias"]).all()
    assert not np.array_equal(bias, first)
